"""The options of the server."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

from cyclopts import Parameter
from pydantic import Field, PositiveInt

from tulkur.settings import MULTIPLE_VALUES, CorpusList, Name
from tulkur.translation.remote.settings import RemoteSettings
from tulkur.translation.settings import RuntimeSettings, TagEncoderSettings

BYTES_PER_MB = 1_000_000
MAX_BEAM_SIZE = 12
MAX_WORKER_COUNT = 256
MAX_LANGUAGE_CODE_LENGTH = 35
MIN_REQUEST_COST = 1000  # characters that even a short request counts against --max-queue
_ARGUMENT_WITH_LANGUAGES = re.compile(r"([\w@-]{2,20}):([\w@-]{2,20})=(.+)")


class Argument(NamedTuple):
    """A value of -m, --glossary or --memory: `value`, or `source:target=value`."""

    source: str | None
    target: str | None
    value: str


def parse_argument(text: str) -> Argument:
    """Split `text` into its optional languages and its value."""
    match = _ARGUMENT_WITH_LANGUAGES.fullmatch(text)
    return Argument(*match.groups()) if match else Argument(None, None, text)


class ServerSettings(RuntimeSettings, TagEncoderSettings, RemoteSettings):
    """Options of `tulkur serve`."""

    source_language: Annotated[str | None, Parameter(name="--from")] = None
    """Source language of each model that is not given as en:de=MODEL."""
    target_language: Annotated[str | None, Parameter(name="--to")] = None
    """Target language of each model that is not given as en:de=MODEL. Without -m, --from and
    --to select an OPUS-MT model."""
    glossary: list[Name] = []  # noqa: RUF012
    """Glossaries to enforce. With several language pairs, give each as en:de=terms.csv."""
    glossary_encoding: str | None = None
    """Encoding of each --glossary that is not UTF-8 and has no byte-order mark."""
    memory: CorpusList = None
    """Translation memory: a TMX, XLIFF, PO or table file, or two line-aligned files. Repeat it for
    more. With several language pairs, give each as en:de=memory.tmx."""
    memory_encoding: str | None = None
    """Encoding of each --memory that is not UTF-8 and has no byte-order mark."""
    post_edits: Path | None = None
    """JSON Lines file to which /suggest and the page append corrected translations, for all
    language pairs. They outrank --memory. Created if missing."""
    beam: Annotated[int, Field(ge=1, le=MAX_BEAM_SIZE)] = 4
    """Beam size for translation, unless a request sets its own. A distilled student defaults to
    1."""

    host: str = "127.0.0.1"
    """Address to listen on. 0.0.0.0 accepts connections from other machines."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """Port to listen on. 0 selects a free one."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKER_COUNT)] = 1
    """Number of server processes. They divide --threads among them, and share int8 weights."""
    api_key: Annotated[str | None, Field(min_length=1), Parameter(env_var="TULKUR_API_KEY")] = None
    """API key that every request with text must send. Set it through the environment variable to
    keep it out of process lists."""
    allow_origin: Annotated[list[str], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Web sites whose pages may call the server, such as https://example.org."""
    allow_host: Annotated[list[str], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Host names besides localhost that requests may use. Checked only without --api-key: on
    loopback, and for a page's post-edits."""
    max_characters: PositiveInt = 100_000
    """Maximum characters per request. Larger requests get HTTP 413."""
    max_file_mb: Annotated[float, Field(ge=0, le=100)] = 10
    """Maximum size of an uploaded file, in MB. 0 disables file translation."""
    max_queue: PositiveInt = 500_000
    """Maximum characters in progress, counting at least 1,000 per request. More get HTTP 429."""

    @property
    def max_bytes(self) -> int:
        """The maximum body size. JSON and forms may encode one character in twelve bytes."""
        return 12 * self.max_characters + 4096

    @property
    def max_file_bytes(self) -> int:
        """The maximum size of an uploaded file."""
        return round(self.max_file_mb * BYTES_PER_MB)
