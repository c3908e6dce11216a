"""Native, Triton and plain PyTorch, and the choice among them."""
