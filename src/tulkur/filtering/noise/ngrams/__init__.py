"""A count-based model of the words of each side of a corpus."""
