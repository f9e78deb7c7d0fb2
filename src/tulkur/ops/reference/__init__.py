"""Eager PyTorch implementations, against which the other backends are tested."""
