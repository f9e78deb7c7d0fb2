"""Float32 against Marian's own outputs and against `transformers`."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import marian
import torch
from common import MARIAN_MODEL, T5, T5_PREFIX, print_result, read_data_lines, write_lines
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tulkur
from tulkur.utils.lines import read_lines

MARIAN_VARIANTS = (
    marian.PRE_NORM,
    "--transformer-preprocess n --transformer-postprocess da --transformer-ffn-activation relu",
    "--transformer-postprocess dar --transformer-ffn-activation gelu",
    "--tied-embeddings-all off",
    "--tied-embeddings-all off --tied-embeddings --dec-depth 1",
    "--tied-embeddings-all off --tied-embeddings-src --transformer-decoder-dim-ffn 48",
    "--transformer-train-position-embeddings",
)
SMALL_MARIAN_FLAGS = (
    "--dim-emb 32 --transformer-dim-ffn 64 --enc-depth 2 --dec-depth 2 --dim-vocabs 300 300"
    " --after-batches 60 --lr-warmup 10 --mini-batch-words 256 --max-length 300 -w 200"
)
TRANSFORMERS_BATCH_SIZE = 25


def compute_max_score_error(translator, sources, references, expected_scores):
    """Return the largest absolute error of a sentence's log-probability, per token."""
    token_scores = translator.token_scores(zip(sources, references, strict=True))
    return max(
        abs(sum(scores) - expected) / len(scores)
        for scores, expected in zip(token_scores, expected_scores, strict=True)
    )


def report_agreement(name, translator, sources, references, expected_texts, expected_scores):
    """Compare greedy translations and reference scores with those of another toolkit."""
    texts = translator.translate(sources, beam=1, split=False)
    pairs = zip(texts, expected_texts, strict=True)
    score_error = compute_max_score_error(translator, sources, references, expected_scores)
    print_result(
        name,
        lines=len(sources),
        identical=sum(actual == expected for actual, expected in pairs),
        max_error_per_token=score_error,
    )


def compare_with_marian():
    """Compare with the outputs that Marian stored beside its model."""
    expected_texts = read_lines(MARIAN_MODEL / "test2016.greedy.gz")
    expected_scores = map(float, read_lines(MARIAN_MODEL / "test2016.scores.gz"))
    sources = read_data_lines("multi30k/test2016.en")
    references = read_data_lines("multi30k/test2016.de")
    translator = tulkur.Translator(MARIAN_MODEL, precision="float32")
    report_agreement("Marian", translator, sources, references, expected_texts, expected_scores)


def compare_with_marian_variants():
    """Train a small model with Marian for each importable Transformer variant, and compare."""
    sources = read_data_lines("multi30k/val.en")[:200]
    references = read_data_lines("multi30k/val.de")[:200]
    for variant in MARIAN_VARIANTS:
        with TemporaryDirectory() as name:
            directory = Path(name)
            paths = (
                write_lines(directory / "source", sources),
                write_lines(directory / "target", references),
            )
            marian.train(paths, directory, 1, f"{SMALL_MARIAN_FLAGS} {variant}")
            expected_scores = marian.score(directory, paths)
            translator = tulkur.Translator(directory, precision="float32", stop_loops=False)
            score_error = compute_max_score_error(translator, sources, references, expected_scores)
            print_result(variant, max_error_per_token=score_error)


@torch.inference_mode()
def compare_with_transformers(model_name, line_count):
    """Compare with `transformers` on the first `line_count` lines of newstest2014."""
    sources = read_data_lines("newstest/newstest2014.en")[:line_count]
    references = read_data_lines("newstest/newstest2014.de")[:line_count]
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSeq2SeqLM.from_pretrained(model_name)
    expected_texts = []
    expected_scores = []
    for start in range(0, line_count, TRANSFORMERS_BATCH_SIZE):
        batch = slice(start, start + TRANSFORMERS_BATCH_SIZE)
        prompts = [T5_PREFIX + line for line in sources[batch]]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        generated_ids = model.generate(**inputs, max_new_tokens=3 * inputs.input_ids.shape[1])
        expected_texts += tokenizer.batch_decode(generated_ids, skip_special_tokens=True)
        targets = tokenizer(references[batch], padding=True, return_tensors="pt")
        logits = model(**inputs, labels=targets.input_ids).logits
        token_scores = logits.log_softmax(-1).gather(2, targets.input_ids[..., None])[..., 0]
        expected_scores += (token_scores * targets.attention_mask).sum(1).tolist()
    translator = tulkur.Translator(
        model_name, precision="float32", stop_loops=False, source_prefix=T5_PREFIX
    )
    report_agreement(model_name, translator, sources, references, expected_texts, expected_scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=300, help="lines to run in `transformers`")
    parser.add_argument("--t5", nargs="+", default=[T5], help="T5 models to compare")
    arguments = parser.parse_args()
    compare_with_marian()
    compare_with_marian_variants()
    for model_name in arguments.t5:
        compare_with_transformers(model_name, arguments.lines)
