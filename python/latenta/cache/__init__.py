"""What is cached, and in which format."""
