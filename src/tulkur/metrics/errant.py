"""ERRANT (Bryant et al. 2017), computed by the `errant` package."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tulkur.errors import TulkurError
from tulkur.formats.m2 import AnnotatedSentence, format_m2

# The defaults of `errant_compare`, which select span-based correction.
COMPARE_OPTIONS = dict.fromkeys(("dt", "ds", "cse", "single", "multi", "filt", "verbose"), False)


@cache
def load_errant_annotator() -> Any:
    """Return ERRANT's annotator for English, or None if it or its spaCy model is not installed."""
    try:
        import errant

        return errant.load("en")
    except ImportError, OSError:
        return None


def count_errant_edits(
    gold_sentences: Sequence[AnnotatedSentence], hypotheses: Sequence[str], beta: float
) -> np.ndarray:
    """Return [sentences, 3]: the numbers of correct, proposed and gold edits."""
    annotator = load_errant_annotator()
    if not annotator:
        raise TulkurError(
            "errant needs: pip install 'tulkur[errant]' && python -m spacy download en_core_web_sm"
        )
    from errant.commands import compare_m2

    options = SimpleNamespace(beta=beta, **COMPARE_OPTIONS)

    def parse_block(block: str) -> Any:
        block = block.strip().replace("|||-NONE-|||REQ", "||||||REQ")
        return compare_m2.process_edits(compare_m2.simplify_edits(block), options)

    totals = Counter[str]()
    rows = []
    for index, (sentence, hypothesis) in enumerate(zip(gold_sentences, hypotheses, strict=True)):
        edits = []
        if hypothesis.split() != sentence.tokens:
            parsed_source = annotator.parse(" ".join(sentence.tokens))
            edits = annotator.annotate(parsed_source, annotator.parse(hypothesis))
        hypothesis_block = format_m2(
            sentence.tokens, ((edit.o_start, edit.o_end, edit.type, edit.c_str) for edit in edits)
        )
        counts, _ = compare_m2.evaluate_edits(
            parse_block(hypothesis_block), parse_block(sentence.text), totals, index, "", options
        )
        totals.update(counts)
        rows.append((counts["tp"], counts["tp"] + counts["fp"], counts["tp"] + counts["fn"]))
    return np.array(rows)
