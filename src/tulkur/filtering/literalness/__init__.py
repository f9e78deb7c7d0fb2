"""The `prune` job, which selects the word-for-word pairs of a parallel corpus."""
