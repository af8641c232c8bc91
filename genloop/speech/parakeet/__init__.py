"""Parakeet and its NeMo relatives, which decode an encoder's frames by CTC or with a transducer.

recognizer.py  opens the stages, and has `transcribe`
encoder.py     samples to encoder frames
chunks.py      long audio as overlapping chunks, and where to join them
decoding.py    the greedy loops from frames to tokens
transducer.py  runs the prediction network and the joint
pieces.py      tokens to text
"""
