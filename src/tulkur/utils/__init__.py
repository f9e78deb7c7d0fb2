"""Infrastructure: file I/O, run directories, manifests and iterators."""
