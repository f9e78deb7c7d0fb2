"""Plots the attention matrix and the search tree of one sentence."""

from pathlib import Path

from tulkur.errors import TulkurError
from tulkur.networks.inputs import split_streams
from tulkur.reports import charts
from tulkur.reports.decoding import draw_attention, draw_search
from tulkur.search.beam_search import SearchTrace
from tulkur.translation.translator import Translator


def _encode_pair(translator: Translator, source: str, target: str) -> tuple[list[int], list[int]]:
    if translator.is_language_model:
        raise TulkurError("a plot requires a translation model, got a language model")
    if not source.strip():
        raise TulkurError("a plot requires a source sentence, got empty text")
    return translator.encode_pair(source, target)


def plot_attention(
    translator: Translator, source: str, target: str | None, output_path: Path
) -> None:
    """Write a heat map of the cross-attention for `target`, or for the model's translation."""
    engine = translator.engine
    model = engine.model
    source_ids, target_ids = _encode_pair(translator, source, target or "")
    if target is None:
        (hypotheses,) = engine.search([source_ids], translator.decoding, [(0, 0)])
        target_ids = [*hypotheses[0].ids, model.target.eos_id]
    _, (attention,) = engine.score_targets([(source_ids, target_ids)], attention=True)
    source_tokens = [model.source.tokens[token_id] for token_id in split_streams(source_ids)[0]]
    target_tokens = [model.target.tokens[token_id] for token_id in target_ids]
    chart = draw_attention(source_tokens, target_tokens, attention.tolist())
    charts.save_chart(output_path, "Attention", *chart)


def plot_search(translator: Translator, source: str, output_path: Path) -> None:
    """Write the tree of all hypotheses that beam search kept, with the best one highlighted."""
    decoding = translator.decoding
    settings = decoding.replace(n_best=decoding.beam_size, draft=False, sample=False)
    source_ids, _ = _encode_pair(translator, source, "")
    trace: SearchTrace = []
    translator.engine.search([source_ids], settings, trace=trace)
    tokens = [*translator.engine.model.target.tokens, "<step>"]
    log_probs = {tuple(tokens[token_id] for token_id in ids): log_prob for ids, log_prob in trace}
    best_ids, _ = trace[-1]
    best_tokens = [tokens[token_id] for token_id in best_ids]
    charts.save_chart(output_path, "Search", *draw_search(log_probs, best_tokens))
