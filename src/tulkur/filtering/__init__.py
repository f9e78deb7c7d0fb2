"""Selecting sentence pairs from a corpus: `filter` is in `noise`, and `prune` in `literalness`."""
