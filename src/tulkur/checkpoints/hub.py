"""Models by their Hugging Face name, with an optional `@revision`."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from tulkur.checkpoints.converters.huggingface import list_weight_files
from tulkur.checkpoints.converters.sentence_transformers import read_modules
from tulkur.checkpoints.parsing import read_json
from tulkur.errors import TulkurError

SMALL_FILES = ["*.json", "*.spm", "spiece.model", "sentencepiece.bpe.model", "merges.txt"]
SMALL_FILES += ["*_vocabulary.txt", "sentencepiece.model"]
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
CTRANSLATE2_WEIGHTS = "model.bin"
ENCODER_FILES = ["*.json", "*vocab.txt", "*merges.txt", "*sentencepiece.bpe.model"]


def find_cached_model(name: str) -> Path | None:
    """Return the directory of a complete earlier download, without using the network."""
    repository, _, revision = name.partition("@")
    config_path = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    if not isinstance(config_path, str):
        return None
    directory = Path(config_path).parent
    weight_paths = list_weight_files(directory) or list(directory.glob(CTRANSLATE2_WEIGHTS))
    has_weights = weight_paths and all(path.is_file() for path in weight_paths)
    tokenizer_patterns = ("*.spm", "*.model", "tokenizer.json", "merges.txt")
    has_tokenizer = any(any(directory.glob(pattern)) for pattern in tokenizer_patterns)
    return directory if has_weights and has_tokenizer else None


def download_model(name: str, model_types: list[str]) -> Path:
    """Download the small files, and then the weights if the type is among `model_types`."""
    directory = _download_files(name, SMALL_FILES)
    if any(directory.glob("*_vocabulary.*")):  # CTranslate2's list of tokens
        return _download_files(name, [CTRANSLATE2_WEIGHTS, "*.model"])
    if read_json(directory / "config.json", dict).get("model_type") in model_types:
        _fetch_weights(name)
    return directory


def fetch_encoder(name: str, model_types: list[str]) -> Path:
    """Return an encoder's directory, and download the files that the cache lacks.

    The weights of its modules are fetched only if its type is among `model_types`.
    """
    directory = _fetch_files(name, ENCODER_FILES)
    modules = read_modules(directory)
    config_path = directory / modules[0].path / "config.json"
    if config_path.is_file() and read_json(config_path, dict).get("model_type") in model_types:
        for module in modules:
            if module.has_weights:
                _fetch_weights(name, module.path)
    return directory


def _fetch_weights(name: str, subdirectory: str = "") -> None:
    """Fetch the weights in `subdirectory`, in the first format that the repository has."""
    for filename_pattern in WEIGHT_PATTERNS:
        pattern = Path(subdirectory, filename_pattern).as_posix()
        if any(_fetch_files(name, [pattern]).glob(pattern)):
            return


def _fetch_files(name: str, patterns: list[str]) -> Path:
    """Like `_download_files`, but use no network if the cache has every file that matches."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    repository, _, revision = name.partition("@")
    with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
        # Without the cached list of files, a partial download would pass for a complete one.
        get_cached_repo_tree(repository, revision=revision or None)
        directory = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, local_files_only=True
        )
        return Path(directory)
    return _download_files(name, patterns)


def _download_files(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        directory = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns
        )
    except Exception as error:  # the hub's client has no one base class for its failures
        reason = " ".join(str(error).split("\n")[:2])
        raise TulkurError(
            f"it is no file or directory here, and Hugging Face did not supply it ({reason}). "
            "Check the name and the connection, or download the model and name its directory."
        ) from error
    return Path(directory)
