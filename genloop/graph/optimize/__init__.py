"""Passes that make a normalized graph faster, or give it further inputs. Each matches exactly or changes nothing."""
