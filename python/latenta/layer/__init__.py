"""A whole attention layer, and the batches that it takes."""
