"""Answers files of prompts, on one machine or on Ray.

reading.py makes rows of the input, fields.py interprets each one, rows.py or ray.py answers them, and results.py writes
the output and resumes it.
"""
