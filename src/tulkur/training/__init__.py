"""Training: datasets, objectives, optimizers, checkpoints and the training loop."""
