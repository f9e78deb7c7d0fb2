"""The quality of a translation from a pretrained encoder, for `estimate` and `filter`."""
