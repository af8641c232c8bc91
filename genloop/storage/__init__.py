"""Files that appear whole, and the disk cache."""
