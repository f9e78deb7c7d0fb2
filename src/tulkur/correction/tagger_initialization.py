"""The initial model of an edit tagger: a pretrained encoder, and the tags that its data needs."""

import random
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tulkur.checkpoints.encoder_registry import is_text_encoder, load_encoder_model
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.registry import is_tagger_directory, load_model
from tulkur.checkpoints.tagger_model import check_tagger_support, create_tagger
from tulkur.correction.plain_text import TokenPair
from tulkur.correction.prepare import DataFiles
from tulkur.correction.settings import CorrectorTrainingSettings
from tulkur.errors import TulkurError
from tulkur.networks.base import NetworkConfig
from tulkur.text.edit_tags import KEEP, UNKNOWN, EditTag
from tulkur.text.noise import ErrorGenerator
from tulkur.text.tag_conversion import compute_tags
from tulkur.training.parameters import find_frozen_names
from tulkur.utils.lines import read_lines

UNSUPPORTED_OPTIONS = ("language_model", "lora_rank", "source_prefix", "beam")
MAX_TAG_COUNT = 1200
MIN_TAG_OCCURRENCES = 5
MAX_SAMPLED_PAIRS = 200_000  # of the annotated data
SYNTHETIC_PAIR_COUNT = 20_000


class TaggerOrigin(NamedTuple):
    """What a run needs to know of the encoder or the tagger that `init` names."""

    config: NetworkConfig
    encoder_digest: str | None  # None if `init` is already a tagger


def load_tagger_origin(settings: CorrectorTrainingSettings) -> TaggerOrigin | None:
    """Describe `init`, or return None if it is neither a text encoder nor an edit tagger.

    Raises:
        TulkurError: If it cannot be trained as a tagger with these `settings`.
    """
    name = settings.init
    if name and is_tagger_directory(Path(name)):
        origin = TaggerOrigin(load_model(name).config, None)
    elif name and is_text_encoder(name):
        encoder = load_encoder_model(name)
        check_tagger_support(encoder)
        origin = TaggerOrigin(encoder.config, encoder.digest)
    else:
        return None
    for option in UNSUPPORTED_OPTIONS:
        if getattr(settings, option):
            raise TulkurError(
                f"--init {name} trains an edit tagger, which does not support "
                f"--{option.replace('_', '-')}"
            )
    find_frozen_names(origin.config, settings.freeze)
    return origin


def create_initial_tagger(encoder_name: str, files: DataFiles, corpus_count: int) -> Model:
    """Return a tagger for the errors in `corpus_count` annotated corpora, or for the noise."""
    pairs: Iterable[TokenPair]
    if corpus_count:
        pairs = islice(files.iter_annotated_pairs(corpus_count), MAX_SAMPLED_PAIRS)
    else:
        add_errors = ErrorGenerator.load(files.noise)
        generator = random.Random(0)
        step = 1 + sum(1 for _ in read_lines(files.training_text)) // SYNTHETIC_PAIR_COUNT
        sentences = map(str.split, islice(read_lines(files.training_text), 0, None, step))
        pairs = (TokenPair(add_errors(tokens, generator).split(), tokens) for tokens in sentences)
    return create_tagger(load_encoder_model(encoder_name), count_frequent_tags(pairs))


def count_frequent_tags(pairs: Iterable[TokenPair]) -> dict[EditTag, int]:
    """Return the counts of the frequent tags in `pairs`. `UNKNOWN` counts all the others."""
    counts = Counter(tag for pair in pairs for tag in compute_tags(*pair))
    frequent_counts = {KEEP: counts[KEEP]} | {
        tag: count
        for tag, count in counts.most_common(MAX_TAG_COUNT)
        if count >= MIN_TAG_OCCURRENCES
    }
    return frequent_counts | {UNKNOWN: counts.total() - sum(frequent_counts.values())}
