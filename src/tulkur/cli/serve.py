"""The command `serve`."""

from typing import Annotated

from cyclopts import Parameter

from tulkur.cli.options import FLAT, MODEL_FLAG, get_explicit_options
from tulkur.errors import require_extra
from tulkur.server.settings import ServerSettings


def serve(
    *,
    model: Annotated[list[str] | None, MODEL_FLAG, Parameter(negative=())] = None,
    settings: Annotated[ServerSettings | None, FLAT] = None,
) -> None:
    """Serve a web page, and the protocols of DeepL, OPUS-CAT, LibreTranslate and LanguageTool.

    The protocols of Nematus and Marian are served too.

    Parameters
    ----------
    model
        Translation model or corrector to serve. Repeat it for more. en:de=MODEL sets a model's
        languages.
    """
    with require_extra("server", "tulkur serve"):
        from tulkur.server.supervisor import serve as run_server

    run_server(model or (), **get_explicit_options(settings))
