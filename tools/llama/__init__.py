"""What the tests and the benchmarks of the llama.cpp plug-in share."""
