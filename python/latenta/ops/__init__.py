"""A typed function for each operator."""
