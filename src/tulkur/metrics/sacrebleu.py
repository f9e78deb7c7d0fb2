"""sacreBLEU's scorers. Only this module and `sacrebleu_counts` call their private methods."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from tulkur.utils.lazy_imports import defer_imports

# These serve its test set downloader and its command line, and are half of its import time.
with defer_imports("colorama", "lxml.etree", "portalocker"):
    from sacrebleu.metrics import BLEU, CHRF, TER

MIN_SCRIPT_FRACTION = 0.1  # of the non-space characters; English with Chinese names has less
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
# Thai, Lao, Tibetan, Myanmar, Khmer and kana, which sacreBLEU's zh tokenizer does not split.
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3041-\u30fa\uff66-\uff9f]")


def choose_bleu_tokenizer(references: Iterable[str]) -> Literal["13a", "zh", "char"]:
    """Return the name of the sacreBLEU tokenizer that fits the script of `references`."""
    text = "".join(references)
    _, han_count = _HAN.subn("", text)
    _, other_count = _OTHER_UNSPACED.subn("", text)
    unspaced_count = han_count + other_count
    if unspaced_count <= MIN_SCRIPT_FRACTION * (len(text) - text.count(" ")):
        return "13a"
    return "char" if other_count > MIN_SCRIPT_FRACTION * unspaced_count else "zh"


def create_bleu_scorer(tokenizer_name: str, lowercase: bool, reference_count: int) -> Any:
    """Return a `sacrebleu.BLEU` whose signature is complete."""
    scorer = BLEU(tokenize=tokenizer_name, lowercase=lowercase, force=True)
    scorer.num_refs = reference_count
    return scorer


def create_chrf_scorer(word_order: int, lowercase: bool, reference_count: int) -> Any:
    """Return a `sacrebleu.CHRF` whose signature is complete."""
    scorer = CHRF(word_order=word_order, lowercase=lowercase)
    scorer.num_refs = reference_count
    return scorer


def create_ter_scorer(splits_cjk: bool, reference_count: int) -> Any:
    """Return a `sacrebleu.TER` whose signature is complete. Like Tercom, it ignores case."""
    scorer = TER(normalized=splits_cjk, asian_support=splits_cjk)
    scorer.num_refs = reference_count
    return scorer


def compute_sentence_statistics(
    scorer: Any, hypotheses: list[str], references: list[list[str]]
) -> list[list[Any]]:
    """Return the statistics [sentences, statistics] by sacreBLEU's own counting."""
    return scorer._extract_corpus_statistics(hypotheses, references)


def sum_sentence_statistics(
    scorer: Any, hypotheses: list[str], references: list[list[str]]
) -> list[int]:
    """Return the summed statistics by sacreBLEU's own counting, which needs no NumPy."""
    statistics = compute_sentence_statistics(scorer, hypotheses, references)
    return list(map(sum, zip(*statistics, strict=True)))


def compute_sacrebleu_score(scorer: Any, totals: Iterable[float]) -> Any:
    """Return sacreBLEU's score object for statistics that are summed over the sentences."""
    to_number = float if isinstance(scorer, TER) else int  # TER has a mean reference length
    return scorer._compute_score_from_stats(list(map(to_number, totals)))
