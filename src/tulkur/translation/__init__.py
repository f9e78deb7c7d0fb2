"""Text in, text out: segments, batches and workers around the search."""
