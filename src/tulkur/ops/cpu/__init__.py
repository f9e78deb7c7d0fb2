"""The CPU backends, built on Numba kernels.

Int8 inference: `tracing` records a network's kernel calls on a `tape`, which `session` replays.
Training: `training` puts fused kernels between PyTorch's matrix multiplications.
"""
