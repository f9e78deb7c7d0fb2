"""Writes Hugging Face directories with the shapes of published models, and random weights.

    python benchmarks/model_shapes.py OUTPUT_DIRECTORY

The tokenizer has the subwords of XLM-RoBERTa, which are also mBART's, and filler pieces up to the
size of the vocabulary. The outputs are meaningless, so a benchmark must force their length.
"""

import argparse
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2

from tulkur.checkpoints.converters.bart import SENTENCEPIECE_FILENAME, read_m2m100_tokenizer
from tulkur.text.json_tokenizer import convert_sentencepiece

SUBWORD_REPOSITORY = "FacebookAI/xlm-roberta-base"
NLLB_SUBWORD_COUNT = 256_000
NLLB_600M_CONFIG: dict[str, Any] = {
    "vocab_size": 256_206,
    "d_model": 1024,
    "encoder_layers": 12,
    "decoder_layers": 12,
    "encoder_attention_heads": 16,
    "decoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "decoder_ffn_dim": 4096,
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
    "max_position_embeddings": 1024,
    "activation_function": "relu",
    "scale_embedding": True,
    "tokenizer_class": "NllbTokenizer",
}


def read_subword_model() -> Any:
    """Download XLM-RoBERTa's SentencePiece model, and return its protocol buffer."""
    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    path = Path(hf_hub_download(SUBWORD_REPOSITORY, SENTENCEPIECE_FILENAME))
    proto.ParseFromString(path.read_bytes())
    return proto


def write_nllb_tokenizer(directory: Path) -> None:
    """Write a BPE tokenizer with NLLB's size, special tokens and language ids."""
    from transformers import NllbTokenizer

    proto = read_subword_model()
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    for index in range(len(proto.pieces), NLLB_SUBWORD_COUNT):
        proto.pieces.add(piece=f"▁filler{index}")
    for index, piece in enumerate(proto.pieces):
        piece.score = -index
    (directory / SENTENCEPIECE_FILENAME).write_bytes(proto.SerializeToString())
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "NllbTokenizer"}')
    tokenizer, _ = read_m2m100_tokenizer(directory)
    (directory / "tokenizer.json").write_bytes(convert_sentencepiece(tokenizer))
    NllbTokenizer.from_pretrained(directory).save_pretrained(directory)


def write_nllb_600m(directory: Path, seed: int = 0) -> Path:
    """Write a float32 model of NLLB-200-distilled-600M's shape, unless `directory` has one."""
    if (directory / "model.safetensors").is_file():
        return directory
    import torch
    from transformers import M2M100Config, M2M100ForConditionalGeneration

    directory.mkdir(parents=True, exist_ok=True)
    write_nllb_tokenizer(directory)
    torch.manual_seed(seed)
    M2M100ForConditionalGeneration(M2M100Config(**NLLB_600M_CONFIG)).save_pretrained(directory)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    write_nllb_600m(parser.parse_args().directory)
