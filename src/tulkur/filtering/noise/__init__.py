"""The `filter` job, which removes noisy pairs from a parallel corpus."""
