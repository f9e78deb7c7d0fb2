"""Grammatical error correction: synthetic errors, training a corrector, and correcting text."""
