"""Files, corpora, subwords, sentences and protected spans."""
