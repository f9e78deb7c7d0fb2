"""Token and sentence vectors from a pretrained text encoder."""
