"""Beam search, sampling and forced scoring. This package sees only token ids and `Scorer`s.

`BeamState` holds the sentences and their results, and a `Scheduler` decides which of them run
next. A driver, `BeamSearch` or `TritonBeamSearch`, runs the model on the scheduled sentences.
"""
