"""Graph passes, each of which matches exactly or leaves the graph alone. `nodes` and `surgery` serve all passes."""
