"""Images: reading them, cutting them into tiles, and encoding them as features.

pipeline.py  `Vision`, which leads from messages to inputs, and from inputs to features
messages.py  finds the images in messages, and checks their options
images.py    reads files and arrays as RGB
families/    each model family's tiles and image tokens, as its processor in transformers makes them
settings.py  what the folder's configs say about those
encoder.py   runs the vision stage, and caches its features
"""
