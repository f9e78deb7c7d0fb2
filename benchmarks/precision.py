"""BLEU at beam 4 with the default int8 search, without its approximations, and in float32."""

import argparse

from common import MARIAN_MODEL, T5, print_result, read_data_lines

import tulkur
from tulkur.ops.cpu.cpu_features import GEMM_ISA

CONFIGURATIONS = {
    "default": {"precision": "int8"},
    "exact int8": {"precision": "int8", "beam_pruning": False, "shortlist": "none"},
    "float32": {"precision": "float32", "shortlist": "none"},
}


def compare_configurations(model, test_set, line_count):
    """Print each configuration's BLEU, and how many translations the approximations leave alone."""
    sources = read_data_lines(f"{test_set}.en")[:line_count]
    references = read_data_lines(f"{test_set}.de")[:line_count]
    translations = {}
    for name, options in CONFIGURATIONS.items():
        translator = tulkur.Translator(model, target_language="de", split=False, **options)
        translations[name] = translator.translate(sources, warn=False)
    bleu_scores = {
        name: tulkur.evaluate("bleu", texts, [references]).score
        for name, texts in translations.items()
    }
    unchanged_count = sum(
        map(str.__eq__, translations["default"], translations["exact int8"], strict=True)
    )
    print_result(
        f"{model}, {GEMM_ISA.name}", lines=len(sources), unchanged=unchanged_count, **bleu_scores
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[T5], help="English to German news models.")
    parser.add_argument("--lines", type=int, default=1000, help="Lines of newstest2014.")
    arguments = parser.parse_args()
    compare_configurations(MARIAN_MODEL, "multi30k/test2016", None)
    for news_model in arguments.models:
        compare_configurations(news_model, "newstest/newstest2014", arguments.lines)
