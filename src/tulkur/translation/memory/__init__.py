"""Translation memories: exact matches replace the search, and fuzzy matches steer it."""
