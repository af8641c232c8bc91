"""Measures genloop on the user's machine, beside a plain `session.run` loop: `python -m genloop.bench`."""
