"""JSON schemas: reading one, turning it into a grammar, and checking a finished value against it.

reading.py brings a schema into one form, and classes.py gets one from a Pydantic class. grammar.py and numbers.py
restate it for llguidance. validation.py checks the output. A "part" is one subschema, the root included.
"""
