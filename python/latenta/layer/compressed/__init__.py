"""The attention layer of DeepSeek-V4 and V4.1: a window of tokens, and compressed entries."""
