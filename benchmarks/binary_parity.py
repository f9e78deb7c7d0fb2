"""Marian binaries, CTranslate2 directories and Argos packages in float32, against their engines.

Each row gives the number of identical greedy outputs, and the largest error of a forced score per
token. Marian is `pymarian`, as in `marian.py`.
"""

import argparse
import json
import shutil
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import ctranslate2
import marian
import numpy as np
from common import MARIAN_MODEL, T5, T5_PREFIX, print_result, read_data_lines, write_lines
from sentencepiece import SentencePieceProcessor

import tulkur
from tulkur.checkpoints.converters.marian import OPTIONS
from tulkur.checkpoints.registry import load_model
from tulkur.search.settings import SearchSettings
from tulkur.utils.lines import open_bytes

BART = "facebook/bart-base"
MAX_LENGTH = 150
GREEDY = SearchSettings(beam=1, max_length=MAX_LENGTH, stop_loops=False)


def read_pairs(stem, line_count):
    """Return the first English-German pairs of a test set."""
    sides = (read_data_lines(f"{stem}.{language}")[:line_count] for language in ("en", "de"))
    return list(zip(*sides, strict=True))


def run_tulkur(path, pairs, prefix=""):
    """Return the model, its greedy ids, and each target's token scores. No text is masked."""
    translator = tulkur.Translator(
        path, precision="float32", shortlist="none", source_prefix=prefix, threads=1
    )
    model = translator.engine.model
    sources = [[*model.source.encode(prefix + source), model.source.eos_id] for source, _ in pairs]
    outputs = [hypotheses[0].ids for hypotheses in translator.engine.search(sources, GREEDY)]
    return model, outputs, list(translator.token_scores(pairs))


def report_agreement(name, outputs, expected_outputs, score_errors):
    """Print one row of results."""
    identical_count = sum(a == b for a, b in zip(outputs, expected_outputs, strict=True))
    print_result(
        name, lines=len(outputs), identical=identical_count, max_error_per_token=max(score_errors)
    )


def compare_with_marian(path, pairs, directory):
    """Compare a Marian `.bin`. Marian gets a quantized one's weights as floats, in an `.npz`."""
    model, output_ids, token_scores = run_tulkur(path, pairs)
    tulkur.export(load_model(path), directory, "marian")
    weights_path = directory / "model.npz"
    if "intgemm" not in path.name:
        weights_path = directory / "model.bin"
        with open_bytes(path) as file:
            weights_path.write_bytes(file.read())
    corpus_paths = [
        write_lines(directory / name, lines)
        for name, lines in zip(("sources", "targets"), zip(*pairs, strict=True), strict=True)
    ]

    def run_marian(command, *arguments):
        vocabularies = [directory / "source.spm", directory / "target.spm"]
        options = ["-m", weights_path, "-v", *vocabularies, "--cpu-threads", "1", "--quiet"]
        command_line = [marian.PYMARIAN, command, *options, "--mini-batch", "16", *arguments]
        return subprocess.check_output(command_line, text=True).splitlines()

    expected_texts = run_marian("decode", "-i", corpus_paths[0], "-b", "1", "--quiet-translation")
    expected_scores = map(float, run_marian("score", "-t", *corpus_paths))
    errors = [
        abs(sum(scores) - expected) / len(scores)
        for scores, expected in zip(token_scores, expected_scores, strict=True)
    ]
    report_agreement(path.name, list(map(model.target.decode, output_ids)), expected_texts, errors)


def compare_with_ctranslate2(name, path, directory, pairs, split_source, split_target, prefix=""):
    """Compare the model at `path` with CTranslate2 on `directory` and the pieces of `split_*`."""
    model, output_ids, token_scores = run_tulkur(path, pairs, prefix)
    peer = ctranslate2.Translator(str(directory), compute_type="float32", intra_threads=1)
    sources = [split_source(prefix + source) for source, _ in pairs]
    results = peer.translate_batch(
        sources, beam_size=1, max_decoding_length=MAX_LENGTH, max_batch_size=32
    )
    targets = [split_target(target) for _, target in pairs]
    errors = [
        abs(score - expected)
        for scores, result in zip(
            token_scores, peer.score_batch(sources, targets, max_batch_size=8), strict=True
        )
        for score, expected in zip(scores, result.log_probs, strict=True)
    ]
    _, pieces = model.list_embedding_tokens()
    outputs = [[pieces[token_id] for token_id in ids] for ids in output_ids]
    report_agreement(name, outputs, [result.hypotheses[0] for result in results], errors)


def compare_argos_package(pairs, directory):
    """Package the Marian model in int8, as Argos's OPUS-MT packages are made."""
    package = directory / "package"
    package.mkdir()
    shutil.copy(MARIAN_MODEL / "vocab.spm", package / "sentencepiece.model")
    (package / "metadata.json").write_text(json.dumps({"from_code": "en", "to_code": "de"}))
    processor = SentencePieceProcessor(str(package / "sentencepiece.model"))
    pieces = (piece.replace("'", "''") for piece in processor.id_to_piece([*range(len(processor))]))
    lines = (f"'{piece}': {index}" for index, piece in enumerate(pieces))
    vocabulary_path = write_lines(directory / "vocab.yml", lines)
    with np.load(MARIAN_MODEL / "model.npz") as saved:
        arrays = dict(saved)
    # The converter fails on options that end with more than one NUL byte.
    arrays[OPTIONS] = np.append(np.trim_zeros(arrays[OPTIONS], "b"), np.int8(0))
    np.savez(directory / "model.npz", **arrays)
    converter = ctranslate2.converters.MarianConverter(directory / "model.npz", [vocabulary_path])
    converter.convert(str(package / "model"), quantization="int8")
    archive = Path(shutil.make_archive(directory / "en_de", "zip", directory, package.name))
    archive = archive.rename(archive.with_suffix(".argosmodel"))
    split_text = partial(processor.encode, out_type=str)
    name = "Marian model as an int8 Argos package"
    compare_with_ctranslate2(name, archive, package / "model", pairs, split_text, split_text)


def compare_converted_model(name, quantization, prefix, pairs, directory):
    """Convert a Hugging Face model with CTranslate2's converter, and compare."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    converter = ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"])
    converter.convert(str(directory), quantization=quantization, force=True)

    def split_source(text):
        return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))

    label = f"{name} converted to {quantization}"
    compare_with_ctranslate2(
        label, directory, directory, pairs, split_source, tokenizer.tokenize, prefix
    )


def main():
    """Run the comparisons that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100, help="lines for each model")
    parser.add_argument(
        "--marian", nargs="+", type=Path, default=[], help="compare only these Marian .bin files"
    )
    arguments = parser.parse_args()
    news_pairs = read_pairs("newstest/newstest2014", arguments.lines)
    comparisons = [partial(compare_with_marian, path, news_pairs) for path in arguments.marian] or [
        partial(compare_argos_package, read_pairs("multi30k/test2016", 10 * arguments.lines)),
        partial(compare_converted_model, T5, "float16", T5_PREFIX, news_pairs),
        partial(compare_converted_model, BART, "int8", "", news_pairs),
    ]
    for compare in comparisons:
        with TemporaryDirectory() as directory:
            compare(Path(directory))


if __name__ == "__main__":
    main()
