"""Utilities for unbounded iterables."""

import pytest

from tulkur import TulkurError
from tulkur.utils.iterators import ordered_map


def test_ordered_map_yields_earlier_results_before_an_input_error():
    def generate_items():
        yield from range(5)
        raise TulkurError("bad line")

    results = []
    with pytest.raises(TulkurError, match="bad line"):
        results.extend(ordered_map(str, generate_items(), 3))
    assert results == list("01234")
