"""`export`: a model in another toolkit's format."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from tulkur.checkpoints.converters.ctranslate2 import write_ctranslate2
from tulkur.checkpoints.converters.huggingface_export import write_huggingface
from tulkur.checkpoints.converters.marian import write_marian
from tulkur.checkpoints.model import Model
from tulkur.checkpoints.model_files import list_model_files
from tulkur.checkpoints.registry import load_model
from tulkur.errors import TulkurError
from tulkur.utils.files import atomic_write
from tulkur.utils.lines import PathLike, check_output_paths

log = logging.getLogger(__name__)
WRITERS = {
    "huggingface": write_huggingface,
    "marian": write_marian,
    "ctranslate2": write_ctranslate2,
}


def export(
    model: PathLike | Model,
    out: PathLike,
    format: Literal["huggingface", "marian", "ctranslate2"],
    *,
    vocabs: Sequence[Path] = (),
    overwrite: bool = False,
) -> Path:
    """Write `model` to the directory `out`. Nothing is written unless the whole model can be."""
    if format not in WRITERS:
        raise TulkurError(f"there is no format {format}; choose {', '.join(WRITERS)}")
    directory = Path(out)
    input_paths = list(vocabs)
    if not isinstance(model, Model):
        model_path = Path(model).expanduser().resolve()
        if directory.resolve() == (model_path.parent if model_path.is_file() else model_path):
            raise TulkurError("-m and --out are the same directory; export into a new one")
        input_paths += list_model_files([model])
        model = load_model(model, vocabs)
    if directory.is_file():
        raise TulkurError(f"{directory} is a file; --out names a directory")
    directory.parent.mkdir(parents=True, exist_ok=True)
    staging_parent = directory if directory.exists() else directory.parent
    with TemporaryDirectory(prefix=".partial-", dir=staging_parent) as staging_directory:
        WRITERS[format](model, Path(staging_directory))
        outputs = {
            directory / path.name: path for path in sorted(Path(staging_directory).iterdir())
        }
        check_output_paths(outputs, input_paths)
        if not overwrite and (existing_paths := [path for path in outputs if path.exists()]):
            raise TulkurError(
                f"{existing_paths[0]} exists. Choose another --out, or add --overwrite."
            )
        directory.mkdir(exist_ok=True)
        with ExitStack() as stack:  # no file is replaced before all are ready
            for path, staged_path in outputs.items():
                staged_path.replace(stack.enter_context(atomic_write(path)))
    if model.source_prefix and not model.config.framing.source_tag:
        log.warning("Put %r before each source sentence there.", model.source_prefix)
    return directory
