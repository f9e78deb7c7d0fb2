"""Writers of Marian binaries, OpenNMT-py checkpoints and Argos packages, with random weights."""

import io
import json
import struct
import zipfile
from argparse import Namespace
from functools import cache
from unittest.mock import patch

import numpy as np
import sentencepiece
from factories import make_toy_pairs

from tulkur.checkpoints.shortlist import MAGIC

MARIAN_TYPE_IDS = {"int8": 0x101, "float16": 0x402, "float32": 0x404}
INTGEMM_DTYPES = {0x4101: np.int8, 0x4102: np.int16, 0x10001: np.int8}
OPENNMT_SPECIAL_TOKENS = ["<unk>", "<blank>", "<s>", "</s>"]
WIDTH = 32
HEAD_COUNT = 2


def quantize_for_intgemm(name, values, type_id):
    """Return a matrix's bytes as marian-conv writes them, and the values that they stand for."""
    dtype = INTGEMM_DTYPES[type_id]
    multiplier = np.float32(127 / np.abs(values).max() if dtype == np.int8 else 1024)
    integers = np.rint(values * multiplier).astype(dtype)
    stored = integers if "Wemb" in name else integers.T
    return stored.tobytes() + multiplier.tobytes(), (integers / multiplier).astype(np.float32)


def serialize_marian_binary(arrays, intgemm_type=None, with_alphas=False):
    """Return the content of a `.bin`, and the arrays of an `.npz` with the same values."""
    items = []
    equivalent_arrays = dict(arrays)
    for name, values in arrays.items():
        # Only Bergamot's fork quantizes the embeddings.
        is_matrix = "_W" in name[-3:] or ("Wemb" in name and intgemm_type != 0x10001)
        if intgemm_type and is_matrix:
            data, equivalent_arrays[name] = quantize_for_intgemm(name, values, intgemm_type)
            items.append((name, intgemm_type, values.shape, data))
            if with_alphas:
                items.append((f"{name}_QuantMultA", 0x404, (1, 1), np.float32(9).tobytes()))
        else:
            items.append((name, MARIAN_TYPE_IDS[values.dtype.name], values.shape, values.tobytes()))
    headers = names = shapes = payload = b""
    for name, type_id, shape, data in items:
        padded_data = data + bytes(-len(data) % 256)
        headers += struct.pack("<4Q", len(name) + 1, type_id, len(shape), len(padded_data))
        names += name.encode() + b"\0"
        shapes += struct.pack(f"<{len(shape)}i", *shape)
        payload += padded_data
    head = struct.pack("<2Q", 1, len(items)) + headers + names + shapes
    padding_size = 256 - (len(head) + 8) % 256
    return head + struct.pack("<Q", padding_size) + bytes(padding_size) + payload, equivalent_arrays


def serialize_shortlist(rows, first=2):
    """Return a binary shortlist with the target ids `rows[source_id]`."""
    offsets = np.cumsum([0, *map(len, rows)], dtype="<u8")
    ids = np.array([token for row in rows for token in row], "<u4")
    header = struct.pack("<5Q", 0, first, 50, len(offsets), len(ids))
    return MAGIC + header + offsets.tobytes() + ids.tobytes()


@cache
def train_sentencepiece():
    """Return a small model with SentencePiece's default ids: <unk>, <s> and </s>."""
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for pair in make_toy_pairs(100) for line in pair),
        model_writer=output,
        vocab_size=60,
        num_threads=1,
        minloglevel=2,
    )
    return output.getvalue()


def list_sentencepiece_pieces():
    processor = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece())
    return processor.id_to_piece(list(range(3, len(processor))))


def convert_opennmt_model(directory, source_tokens, target_tokens, quantization=None, **options):
    """Write an OpenNMT-py checkpoint, and convert it to `directory` with CTranslate2."""
    import torch
    from ctranslate2.converters import OpenNMTPyConverter

    generator = torch.Generator().manual_seed(0)
    variables = {}
    feature_width = options.pop("feature_width", 0)
    has_attention_bias = options.pop("add_qkvbias", True)
    max_distance = options.get("max_relative_positions", 0)
    head_width = WIDTH // HEAD_COUNT

    def draw(*shape):
        return torch.randn(*shape, generator=generator) * shape[-1] ** -0.5

    def add_linear(name, rows, columns=WIDTH, has_bias=True):
        variables[f"{name}.weight"] = draw(rows, columns)
        if has_bias:
            variables[f"{name}.bias"] = draw(rows)

    def add_norm(name):
        variables[f"{name}.weight"] = 1 + draw(WIDTH)
        variables[f"{name}.bias"] = draw(WIDTH)

    angles = torch.arange(200.0)[:, None] * 10000 ** (-torch.arange(0, WIDTH, 2) / WIDTH)
    interleaved_sinusoids = torch.stack([angles.sin(), angles.cos()], 2).view(-1, 1, WIDTH)
    for stack, tokens in (("encoder", source_tokens), ("decoder", target_tokens)):
        variables[f"{stack}.embeddings.make_embedding.emb_luts.0.weight"] = draw(len(tokens), WIDTH)
        variables[f"{stack}.embeddings.make_embedding.pe.pe"] = interleaved_sinusoids
        add_norm(f"{stack}.layer_norm")
        for index in range(2):
            is_encoder = stack == "encoder"
            layer = (
                f"encoder.transformer.{index}"
                if is_encoder
                else f"decoder.transformer_layers.{index}"
            )
            for attention in ["self_attn"] if is_encoder else ["self_attn", "context_attn"]:
                for name in ("linear_query", "linear_keys", "linear_values", "final_linear"):
                    is_shared = options.get("multiquery") and name.endswith("s")
                    rows = head_width if is_shared else WIDTH
                    add_linear(f"{layer}.{attention}.{name}", rows, has_bias=has_attention_bias)
            table_name = f"{layer}.self_attn.relative_positions_embeddings.weight"
            variables[table_name] = 3 * draw(2 * max_distance + 1, head_width)
            add_linear(f"{layer}.feed_forward.w_1", 48)
            add_linear(f"{layer}.feed_forward.w_2", WIDTH, 48)
            for name in ("layer_norm", "layer_norm_1", "layer_norm_2", "feed_forward.layer_norm"):
                add_norm(f"{layer}.{name}")
    vocabularies = {"src": source_tokens, "tgt": target_tokens}
    if feature_width:
        vocabularies["src_feats"] = {"tag": ["<unk>", "<blank>", "A", "B"]}
        tables = "encoder.embeddings.make_embedding.emb_luts"
        variables[f"{tables}.1.weight"] = draw(4, feature_width)
        if feature_width != WIDTH:
            variables[f"{tables}.0.weight"] = draw(len(source_tokens), WIDTH - feature_width)
    output_bias = draw(len(target_tokens))
    output_bias[1:3] = -30  # a trained model generates neither <blank> nor <s>
    output_bias[3] = 1
    options |= {"encoder_type": "transformer", "decoder_type": "transformer", "heads": HEAD_COUNT}
    checkpoint = {
        "opt": Namespace(enc_layers=2, dec_layers=2, position_encoding=not max_distance, **options),
        "model": variables,
        "generator": {"weight": draw(len(target_tokens), WIDTH), "bias": output_bias},
        "vocab": vocabularies,
    }
    converter = OpenNMTPyConverter("unused.pt")
    with patch("torch.load", return_value=checkpoint):
        converter.convert(str(directory), quantization=quantization, force=True)
    return directory


def write_argos_package(directory, quantization="int8", bpe=None, metadata=None, **options):
    """Write an unpacked package. `bpe` is the content of a `bpe.model`, and its pieces."""
    directory.mkdir()
    if bpe:
        codes, pieces = bpe
        (directory / "bpe.model").write_text(codes, "utf-8")
    else:
        pieces = list_sentencepiece_pieces()[::-1]
        (directory / "sentencepiece.model").write_bytes(train_sentencepiece())
    tokens = [*OPENNMT_SPECIAL_TOKENS, *pieces]
    convert_opennmt_model(directory / "model", tokens, tokens, quantization, **options)
    fields = {"package_version": "1.9", "from_code": "en", "to_code": "de"} | (metadata or {})
    (directory / "metadata.json").write_text(json.dumps(fields))
    return directory


def zip_package(directory, path, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(directory.rglob("*")):
            if file.is_file():
                archive.write(file, file.relative_to(directory.parent))
    return path
