"""Graph passes. Each matches exactly or leaves the graph alone, and returns whether it changed anything."""
