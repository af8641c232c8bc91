"""Files of prompts, on one machine or on Ray."""
