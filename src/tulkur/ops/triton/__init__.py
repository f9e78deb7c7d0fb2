"""The ops as Triton kernels, with passes replayed as CUDA graphs."""
