"""The operations that networks call, and their PyTorch, CPU int8 and Triton backends."""
