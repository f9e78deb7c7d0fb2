"""File formats: parallel corpora, dictionaries and translatable documents."""
