"""Resumable pipelines of several jobs: `build` and `distill`."""
