"""The word aligner."""
