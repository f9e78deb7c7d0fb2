"""The address of a server, and the API key that the environment assigns to it."""

import ipaddress
import os
from dataclasses import dataclass, field
from typing import Self

import httpx2

from tulkur.errors import TulkurError

KEY_VARIABLE = "TULKUR_REMOTE_API_KEY"
KEY_URL_VARIABLE = "TULKUR_REMOTE_API_URL"
OPENAI_URL = "https://api.openai.com/v1"
MAX_QUOTED_LENGTH = 300


@dataclass(frozen=True)
class Endpoint:
    """A base URL without credentials or a final slash, and the key for it, if there is one."""

    url: str
    api_key: str | None = field(repr=False)

    @classmethod
    def from_address(cls, address: str) -> Self:
        """Validate `address`, and read its key from the environment.

        Raises:
            TulkurError: If the address or the key is invalid. The message quotes neither.
        """
        url = _parse_url(address, "the address of the remote model")
        if url.userinfo or url.query or url.fragment:
            raise TulkurError(
                "the address of a remote model must have no user name, password, query or "
                f"fragment; set the API key in the environment variable {KEY_VARIABLE}"
            )
        base_url = str(url).rstrip("/").removesuffix("/completions").removesuffix("/chat")
        has_path = bool(url.path.strip("/"))
        return cls(base_url if has_path else f"{base_url}/v1", _find_api_key(url))

    def quote(self, text: str) -> str:
        """Return text from the server as a short literal for a message, without the API key."""
        if self.api_key:
            for spelling in (self.api_key, self.api_key.replace("/", "\\/")):
                text = text.replace(spelling, "[API key]")
        return repr(" ".join(text.split())[:MAX_QUOTED_LENGTH])

    def describe_authentication(self) -> str:
        """Return the advice for HTTP 401 or 403."""
        if self.api_key:
            return "The server did not accept the API key"
        return f"No API key was sent; set {KEY_VARIABLE}, and {KEY_URL_VARIABLE}={self.url}"


def _parse_url(text: str, description: str) -> httpx2.URL:
    error = TulkurError(f"{description} is not a URL such as http://localhost:8000/v1")
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL:
        raise error from None
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) <= 65535:
        raise error
    return url


def _find_api_key(url: httpx2.URL) -> str | None:
    """Return the key whose URL variable has the scheme, host and port of `url`.

    Without its URL variable, Tulkur's key is for loopback servers, and OpenAI's is for OpenAI.
    """
    for key_variable, url_variable, default_url in (
        (KEY_VARIABLE, KEY_URL_VARIABLE, str(url) if _is_loopback(url.host) else None),
        ("OPENAI_API_KEY", "OPENAI_BASE_URL", OPENAI_URL),
    ):
        key = os.environ.get(key_variable, "").strip()
        key_address = os.environ.get(url_variable) or default_url
        if not key or not key_address:
            continue
        key_url = _parse_url(key_address, url_variable)
        if (key_url.scheme, key_url.host, key_url.port) == (url.scheme, url.host, url.port):
            if not (key.isascii() and key.isprintable()):
                raise TulkurError(f"{key_variable} has a character that is not printable ASCII")
            return key
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
