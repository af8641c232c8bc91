"""Where computed positions are kept: keys and values, recurrent state, and an index of cached prefixes."""
