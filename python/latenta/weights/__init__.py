"""A layer's weights, and their forms."""
