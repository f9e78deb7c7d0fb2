"""Finding and reading the vocabularies of a Marian model."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from tulkur.checkpoints.converters.marian_files import (
    get_format_suffix,
    iter_decoder_settings,
    list_files,
    resolve_paths,
    select_by_direction,
)
from tulkur.checkpoints.parsing import ModelPath, read_json, read_sentencepiece, report_damage
from tulkur.text.tokenizer import (
    EOS_TOKEN,
    UNK_TOKEN,
    Tokenizer,
    WordLevelTokenizer,
    list_tokens_by_id,
)
from tulkur.utils.lines import read_lines

log = logging.getLogger(__name__)
NEMATUS_NAMES = {
    "eos": EOS_TOKEN,
    "<EOS>": EOS_TOKEN,
    "UNK": UNK_TOKEN,
    "<UNK>": UNK_TOKEN,
    "<GO>": "<s>",
}
_SETTINGS_NAME = re.compile(r"(\.npz|\.bin|decoder|progress|config|valid)\.yml$|^config\.")
SOURCE_LABELS = {"source", "src", "srcvocab"}
TARGET_LABELS = {"target", "trg", "tgt", "trgvocab", "tgtvocab"}
_SCORE_COLUMN = re.compile(r"\t-?[\d.e+-]+$")  # in the .vocab files of SentencePiece itself


def read_vocabularies(
    archive: Path, sizes: tuple[int, int], explicit_paths: Sequence[Path]
) -> tuple[Tokenizer, Tokenizer]:
    """Read the source and target vocabulary, whose embedding matrices have `sizes` rows."""
    paths = list(explicit_paths) or _find_vocabularies(archive)
    sides = zip((paths[0], paths[-1]), ("source", "target"), sizes, strict=True)
    source, target = (read_vocabulary(path, side, size) for path, side, size in sides)
    if source.subwords is None:
        log.warning("%s splits text at spaces only: segment the input as in training.", paths[0])
    return source, source if source == target and source.subwords == target.subwords else target


def _find_vocabularies(archive: Path) -> list[Path]:
    for settings_path, settings in iter_decoder_settings(archive):
        paths = resolve_paths(settings_path, settings.vocabs)
        if paths and all(path.is_file() for path in paths):
            return paths
    paths = select_by_direction(_list_candidates(archive.parent), archive)
    if not paths:
        raise ValueError(
            "it needs a .spm, .yml or .vocab vocabulary, and none lies beside it; name them with "
            "--vocabs"
        )
    return select_side_paths(paths)


def select_side_paths[P: ModelPath](paths: list[P]) -> list[P]:
    """Return the only vocabulary in `paths`, or the two whose names say source and target."""
    if len(paths) == 1:
        return paths
    source_paths = [path for path in paths if _has_label(path, SOURCE_LABELS)]
    target_paths = [path for path in paths if _has_label(path, TARGET_LABELS)]
    if len(source_paths) == len(target_paths) == 1:
        return source_paths + target_paths
    names = ", ".join(path.name for path in paths)
    raise ValueError(f"which of {names} is the source is unclear; name them with --vocabs")


def _list_candidates(directory: Path) -> list[Path]:
    """Return the files of the most specific vocabulary format in `directory`."""
    files = list_files(directory)
    yaml_paths = [
        path
        for path in files
        if path.suffix.lower() in (".yml", ".yaml") and not _SETTINGS_NAME.search(path.name)
    ]
    plain_paths = [path for path in files if path.suffix.lower() == ".vocab"]
    sentencepiece_paths = [path for path in files if get_format_suffix(path) == ".spm"]
    if named_paths := [path for path in yaml_paths if "vocab" in path.name]:
        return named_paths
    if plain_paths and (directory / "source.spm").is_file():  # OPUS-MT's layout
        return plain_paths
    return sentencepiece_paths or plain_paths or yaml_paths


def _has_label(path: ModelPath, labels: set[str]) -> bool:
    return not labels.isdisjoint(re.split(r"[._-]", path.name.lower()))


def read_vocabulary(path: Path, side: str, size: int) -> Tokenizer:
    """Read the vocabulary of an embedding matrix with `size` rows."""
    if get_format_suffix(path) == ".spm":
        vocabulary = read_sentencepiece(path)
        if vocabulary.size != size:
            raise ValueError(f"{path} has {vocabulary.size} pieces, but the model has {size}")
        return vocabulary
    if path.suffix.lower() == ".json":
        pieces = _read_json_pieces(path)
    elif path.suffix.lower() in (".yml", ".yaml"):
        pieces = _read_yaml_pieces(path)
    else:
        pieces = _read_plain_pieces(path)
    # OPUS-MT splits with source.spm and target.spm, and numbers the pieces in this file.
    for sentencepiece_path in (path.with_name(f"{side}.spm"), path.with_suffix(".spm")):
        if sentencepiece_path.is_file():
            if len(pieces) < size:
                log.warning("%s has only %d of the model's %d pieces.", path, len(pieces), size)
            return read_sentencepiece(sentencepiece_path, pieces[:size])
    return WordLevelTokenizer(pieces[:size])


def _read_json_pieces(path: Path) -> list[str]:
    ids = read_json(path, dict[str, int])
    return list_tokens_by_id(
        {NEMATUS_NAMES.get(word, word) if index < 3 else word: index for word, index in ids.items()}
    )


def _read_plain_pieces(path: Path) -> list[str]:
    """Read one piece a line. As in Marian, a repeated piece takes no id."""
    lines = [line.rstrip(" ") for line in read_lines(path)]
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        raise ValueError(f"{path}, line {lines.index('') + 1}, is empty; expected one piece a line")
    if all(map(_SCORE_COLUMN.search, lines)):
        lines = [line.rpartition("\t")[0] for line in lines]
    return list(dict.fromkeys(lines))


def _read_yaml_pieces(path: Path) -> list[str]:
    """Read line by line, since a YAML parser converts words such as `null` and `0x1`."""
    ids = {}
    long_word = ""
    for line_number, line in enumerate(read_lines(path), 1):
        if line.startswith("? "):  # YAML's form for a long key; its id is on the next line
            long_word = line[2:]
        elif line.strip() not in ("", "---"):
            word, _, index = line.rpartition(": ")
            word = word or long_word
            long_word = ""
            if not word or not index.strip().isdecimal():
                raise ValueError(f"{path}, line {line_number}, is not of the form 'word: id'")
            if word.startswith('"') and "\\" not in word:
                word = word[1:-1]
            elif word.startswith(('"', "'")):
                with report_damage(path, yaml.YAMLError):
                    word = str(yaml.safe_load(word))
            ids[word] = int(index)
    return list_tokens_by_id(ids)


def write_vocabulary(vocabulary: Tokenizer, directory: Path, side: str) -> str:
    """Write one side's vocabulary, and return the name of the file that Marian reads."""
    if vocabulary.subwords:
        (directory / f"{side}.spm").write_bytes(vocabulary.subwords)
    if vocabulary.pieces is None:
        return f"{side}.spm"
    quoted = (
        json.dumps(piece or f"<unused{n}>", ensure_ascii=False)
        for n, piece in enumerate(vocabulary.pieces)
    )
    (directory / f"vocab.{side}.yml").write_text(
        "".join(f"{p}: {n}\n" for n, p in enumerate(quoted)), "utf-8", newline="\n"
    )
    return f"vocab.{side}.yml"
