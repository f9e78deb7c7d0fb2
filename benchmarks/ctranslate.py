"""CTranslate2 as a baseline: conversion of the benchmark models, and text translation."""

import json
from functools import cache
from pathlib import Path

import ctranslate2
import numpy as np
import yaml
from common import MARIAN_MODEL, T5, T5_PREFIX
from ctranslate2.converters import MarianConverter, TransformersConverter

from tulkur.checkpoints.registry import load_model

BART = "facebook/bart-base"
BASE_VOCAB_SIZE = 58_000
# Each tensor dimension of the small Marian model, and its size in the base model.
BASE_DIMENSIONS = {1: 1, 128: 512, 256: 2048, 8000: BASE_VOCAB_SIZE}
BASE_OPTIONS = {"dim-emb": 512, "transformer-heads": 8, "enc-depth": 6, "dec-depth": 6}


def get_base_word(token_id):
    """Return a word of the base model. It has letters, because a line of numbers is only copied."""
    return str(token_id).translate(str.maketrans("0123456789", "abcdefghij"))


def write_marian_model(directory, arrays, options, tokens):
    """Write a model for CTranslate2's converter: NUL-terminated options, and a .yml vocabulary."""
    directory.mkdir(parents=True)
    arrays["special:model.yml"] = np.frombuffer(yaml.dump(options).encode() + b"\0", np.int8)
    np.savez(directory / "model.npz", **arrays)
    entries = (
        f"{json.dumps(token, ensure_ascii=False)}: {token_id}\n"
        for token_id, token in enumerate(tokens)
    )
    (directory / "vocab.yml").write_text("".join(entries), "utf-8")


def read_small_marian_model():
    """Return the arrays and options of the model at MARIAN_MODEL."""
    arrays = dict(np.load(MARIAN_MODEL / "model.npz"))
    options = yaml.safe_load(arrays.pop("special:model.yml").tobytes().rstrip(b"\0"))
    return arrays, options


def create_random_base_model(directory):
    """Write a Marian model of OPUS-MT's size to `directory`, unless it exists, and return that.

    The weights are random, and the vocabulary is that of `get_base_word`.
    """
    if directory.exists():
        return directory
    small_arrays, options = read_small_marian_model()
    generator = np.random.default_rng(0)
    arrays = {}
    for name, small_array in small_arrays.items():
        if "_l1_" in name:
            base_names = [name.replace("_l1_", f"_l{layer}_") for layer in range(1, 7)]
        elif name in ("Wemb", "decoder_ff_logit_out_b"):
            base_names = [name]
        else:
            continue
        shape = [BASE_DIMENSIONS[size] for size in small_array.shape]
        mean = 1.0 if "scale" in name else 0.0
        for base_name in base_names:
            arrays[base_name] = mean + 0.04 * generator.standard_normal(shape, np.float32)
    tokens = ["</s>", "<unk>", *map(get_base_word, range(2, BASE_VOCAB_SIZE))]
    write_marian_model(directory, arrays, options | BASE_OPTIONS, tokens)
    return directory


def get_transformers_path(model_name, work_directory):
    """Return the hub name of "bart", or the directory of "nllb"."""
    return BART if model_name == "bart" else str(work_directory / model_name)


def convert_model(model_name, work_directory: Path):
    """Convert a model of `decoding.py` to CTranslate2's int8 format, and return its directory."""
    output_directory = work_directory / f"{model_name}-ctranslate2"
    if output_directory.exists():
        return output_directory
    if model_name == "t5":
        converter = TransformersConverter(T5)
    elif model_name in ("bart", "nllb"):
        converter = TransformersConverter(get_transformers_path(model_name, work_directory))
    else:
        if model_name == "base":
            marian_directory = create_random_base_model(work_directory / "base")
        else:
            marian_directory = work_directory / "marian-copy"
            tokens = load_model(MARIAN_MODEL).source.tokens
            write_marian_model(marian_directory, *read_small_marian_model(), tokens)
        vocabulary_paths = [str(marian_directory / "vocab.yml")] * 2
        converter = MarianConverter(str(marian_directory / "model.npz"), vocabulary_paths)
    converter.convert(str(output_directory), quantization="int8")
    return output_directory


class Peer:
    """A CTranslate2 translator with tokenization. Without `sentencepiece`, it splits at spaces."""

    target_prefix = ()

    def __init__(self, model_directory, sentencepiece, prefix, worker_count, thread_count):
        self.sentencepiece = sentencepiece
        self.prefix = prefix
        self.translator = ctranslate2.Translator(
            str(model_directory),
            compute_type="int8",
            inter_threads=worker_count,
            intra_threads=thread_count,
        )

    def tokenize(self, lines):
        """Return the tokens of each line, without special tokens."""
        if self.sentencepiece:
            return self.sentencepiece.encode(lines, out_type=str)
        return [line.split() for line in lines]

    def tokenize_sources(self, lines):
        """Return the encoder's tokens for each line. A Marian model adds its EOS itself."""
        sources = self.tokenize([self.prefix + line for line in lines])
        return [[*source, "</s>"] for source in sources] if self.prefix else sources

    def detokenize(self, tokens):
        """Return the text of one output."""
        tokens = [token for token in tokens if token != "<unk>"]
        return self.sentencepiece.decode(tokens) if self.sentencepiece else " ".join(tokens)

    def translate(self, lines, beam_size, batch_size, forced_length=None):
        """Return the best translation of each line."""
        sources = self.tokenize_sources(lines)
        prefix_length = len(self.target_prefix)  # CTranslate2 counts it in its lengths
        results = self.translator.translate_batch(
            sources,
            target_prefix=[list(self.target_prefix)] * len(lines) if prefix_length else None,
            beam_size=beam_size,
            max_batch_size=batch_size,
            min_decoding_length=prefix_length + (forced_length or 1),
            max_decoding_length=prefix_length + (forced_length or 3 * (max(map(len, sources)) + 1)),
        )
        return [self.detokenize(result.hypotheses[0][prefix_length:]) for result in results]

    def score(self, pairs, batch_size):
        """Return the log-probability of each pair's target."""
        source_lines, target_lines = map(list, zip(*pairs, strict=True))
        targets = [[*self.target_prefix, *tokens] for tokens in self.tokenize(target_lines)]
        results = self.translator.score_batch(
            self.tokenize_sources(source_lines), targets, max_batch_size=batch_size
        )
        return [sum(result.log_probs) for result in results]


class TransformersPeer(Peer):
    """A `Peer` with the tokenizer of `transformers`, and a forced first target token."""

    def __init__(self, model_directory, tokenizer, first_token, worker_count, thread_count):
        super().__init__(model_directory, None, "", worker_count, thread_count)
        self.tokenizer = tokenizer
        self.target_prefix = (first_token,)

    def tokenize(self, lines, add_special_tokens=False):
        """Return the tokens of each line."""
        id_lists = self.tokenizer(lines, add_special_tokens=add_special_tokens).input_ids
        return list(map(self.tokenizer.convert_ids_to_tokens, id_lists))

    def tokenize_sources(self, lines):
        """Return the encoder's tokens for each line."""
        return self.tokenize(lines, add_special_tokens=True)

    def detokenize(self, tokens):
        """Return the text of one output."""
        return self.tokenizer.convert_tokens_to_string(tokens)


@cache
def load_tokenizer(model_name, work_directory):
    """Return the tokenizer that the peer uses for a model, or None if it splits at spaces."""
    if model_name in ("bart", "nllb"):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(get_transformers_path(model_name, work_directory))
    if model_name == "base":
        return None
    return load_model(T5 if model_name == "t5" else MARIAN_MODEL).source.sentencepiece


def load_peer(model_name, work_directory, worker_count, thread_count):
    """Return the `Peer` for a model of `decoding.py`, and convert the model on first use."""
    directory = convert_model(model_name, work_directory)
    tokenizer = load_tokenizer(model_name, work_directory)
    if model_name in ("bart", "nllb"):
        first_token = "<s>" if model_name == "bart" else "deu_Latn"
        return TransformersPeer(directory, tokenizer, first_token, worker_count, thread_count)
    prefix = T5_PREFIX if model_name == "t5" else ""
    return Peer(directory, tokenizer, prefix, worker_count, thread_count)
