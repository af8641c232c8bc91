"""From a folder, a file or a hub id to a graph that is ready to run."""
