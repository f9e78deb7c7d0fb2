"""The options of a remote model, and the check for options that need a local one."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tulkur.errors import TulkurError
from tulkur.settings import PositiveFinite, Settings

if TYPE_CHECKING:
    from tulkur.options import RemoteOptions

_ADDRESS = re.compile(r"https?://", re.IGNORECASE)


class RemoteSettings(Settings):
    """How a model is used whose name is the address of an OpenAI-compatible server."""

    HELP_GROUP = "Remote model"

    remote_model: str | None = None
    """Name of the model on the server, for a model given as http://HOST/v1. Default: the only
    model that the server lists."""
    remote_prompt: Path | None = None
    """File with a Jinja template for the prompt, which replaces the built-in one."""
    remote_api: Literal["chat", "completions"] = "chat"
    """Endpoint to use. completions sends the prompt without the model's chat template."""
    remote_parameters: str | None = None
    """JSON object with further fields for each request. A null value removes a field."""
    remote_concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Maximum number of requests in flight."""
    remote_timeout: PositiveFinite = 300.0
    """Maximum number of seconds for one request."""
    remote_retries: Annotated[int, Field(ge=0, le=1000)] = 8
    """Number of times to repeat a request after a timeout, a lost connection, or HTTP 429 or
    5xx."""

    def get_remote_options(self) -> RemoteOptions:
        """Return the explicitly set fields of this class, and none of a subclass."""
        names = self.model_fields_set & RemoteSettings.model_fields.keys()
        options: Any = {name: getattr(self, name) for name in names}
        return options

    def reject_remote_options(self) -> None:
        """Raise `TulkurError` if a remote option is set. Call it when no model is remote."""
        for name in list_changed_options(RemoteSettings(**self.get_remote_options())):
            raise TulkurError(
                f"{self.format_option(name)} requires a model that is a server's address, "
                "such as http://localhost:8000/v1"
            )


def is_remote_address(model: object) -> bool:
    """Return whether a model's name is an HTTP or HTTPS URL."""
    return isinstance(model, str) and bool(_ADDRESS.match(model))


def list_changed_options(settings: Settings) -> list[str]:
    """Return the names of the fields that differ from their defaults, sorted."""
    fields = type(settings).model_fields
    return sorted(
        name
        for name in settings.model_fields_set
        if getattr(settings, name) != fields[name].get_default(call_default_factory=True)
    )


def reject_local_options(settings: Settings, supported_names: Collection[str]) -> None:
    """Raise `TulkurError` if a field outside `supported_names` differs from its default."""
    for name in list_changed_options(settings):
        if name not in supported_names:
            raise build_local_model_error(settings.format_option(name))


def build_local_model_error(feature: str) -> TulkurError:
    """Return the error for a `feature` that needs a model's weights or probabilities."""
    return TulkurError(f"{feature} requires a local model; a remote model returns only text")
