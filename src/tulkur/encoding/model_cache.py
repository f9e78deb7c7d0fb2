"""Loading a text encoder for inference, through the disk cache of packed int8 weights."""

from pathlib import Path
from typing import override

import safetensors.numpy
import tokenizers

from tulkur.checkpoints.encoder_model import EmbeddingConfig, EncoderModel
from tulkur.checkpoints.encoder_registry import load_located_encoder, load_located_masked_lm
from tulkur.checkpoints.importers import get_encoder_importers
from tulkur.checkpoints.parsing import ConfigFile, read_json, read_safetensors
from tulkur.checkpoints.registry import load_located_model, report_load_errors
from tulkur.checkpoints.tagger_model import split_tagger
from tulkur.checkpoints.weight_cache import ModelSource
from tulkur.networks.encoder import EncoderConfig
from tulkur.ops.cpu.prepacked import Int8Tensors
from tulkur.text.edit_tags import EditTag

DESCRIPTION_FILENAME = "encoder.json"
TOKENIZER_FILENAME = "tokenizer.json"
PROJECTIONS_FILENAME = "projections.safetensors"
HEAD_FILENAME = "head.safetensors"


class _Description(ConfigFile):
    config: EncoderConfig
    embedding: EmbeddingConfig
    family: str
    digest: str
    tags: tuple[EditTag, ...]


class EncoderSource(ModelSource[EncoderModel]):
    """The files of a text encoder, and its conversion to and from a cache entry."""

    EXTRA_SOURCE_PATTERNS = (
        "text/*tokenizer.py",
        "encoding/model_cache.py",
        "encoding/quantization.py",
    )

    @override
    def load_model(self) -> EncoderModel:
        return load_located_encoder(self.name, self.path)

    @override
    def pack_weights(self, model: EncoderModel) -> Int8Tensors | None:
        from tulkur.encoding.quantization import quantize_encoder

        importers = get_encoder_importers().values()
        if not all(importer.__module__.startswith("tulkur.") for importer in importers):
            return None  # the key does not cover a plugin's code
        return quantize_encoder(model).tensors

    @override
    def serialize_description(self, model: EncoderModel) -> dict[str, bytes]:
        description = _Description(
            config=model.config,
            embedding=model.embedding,
            family=model.family,
            digest=model.digest,
            tags=model.tags,
        )
        return {
            DESCRIPTION_FILENAME: description.model_dump_json().encode(),
            TOKENIZER_FILENAME: model.tokenizer.to_str().encode(),
            PROJECTIONS_FILENAME: safetensors.numpy.save(model.projection_weights),
            HEAD_FILENAME: safetensors.numpy.save(model.head_weights),
        }

    @override
    def read_description(self, directory: Path) -> EncoderModel:
        description = read_json(directory / DESCRIPTION_FILENAME, _Description)
        return EncoderModel(
            config=description.config,
            weights={},
            tokenizer=tokenizers.Tokenizer.from_file(str(directory / TOKENIZER_FILENAME)),
            embedding=description.embedding,
            projection_weights=read_safetensors(directory / PROJECTIONS_FILENAME),
            family=description.family,
            digest=description.digest,
            head_weights=read_safetensors(directory / HEAD_FILENAME),
            tags=description.tags,
        )


class TaggerSource(EncoderSource):
    """The files of an edit tagger."""

    @override
    def load_model(self) -> EncoderModel:
        model = load_located_model(self.name, self.path, ())
        with report_load_errors(self.name):
            return split_tagger(model)


class MaskedLmSource(EncoderSource):
    """The files of a text encoder, read with the head that predicts masked tokens."""

    @override
    def load_model(self) -> EncoderModel:
        return load_located_masked_lm(self.name, self.path)
