"""Refuses the requests that a browser sends on behalf of another web site."""

import ipaddress

from starlette.exceptions import HTTPException
from starlette.types import Scope

from tulkur.server.listener import is_loopback
from tulkur.server.settings import ServerSettings

LINKABLE_PATHS = frozenset(["/", "/docs", "/openapi.json", "/spec", "/health"])
"""The paths that read no fields, and that another site may link to."""
WRITE_PATHS = frozenset(["/suggest"])


class OriginPolicy:
    """Checks the headers Host, Origin and Sec-Fetch-Site against the server's settings."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.is_on_loopback = is_loopback(settings.host)

    def check_request(self, scope: Scope) -> None:
        """Raise HTTP 403 if the request may come from a site that is not allowed."""
        settings = self.settings
        if settings.api_key:  # which a browser never adds by itself
            return
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1")
        origin = headers.get(b"origin", b"").decode("latin-1")
        is_write = scope["path"] in WRITE_PATHS
        # Any site can pass as the server by pointing its own host name there (DNS rebinding).
        if (self.is_on_loopback or (is_write and origin)) and not self._is_host_allowed(host):
            raise HTTPException(403, "this host name is not allowed; see --allow-host")

        allows_any_origin = "*" in settings.allow_origin and not is_write
        if allows_any_origin or origin in settings.allow_origin:
            return
        if origin:
            # Browsers let any page send forms and open WebSockets. Extensions have other schemes.
            is_web_origin = origin.startswith(("http", "null"))
            is_cross_origin = is_web_origin and origin.partition("://")[2] != host
        else:
            # A link, an image or a script makes a GET request without an Origin.
            is_other_site = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
            is_cross_origin = is_other_site and not _is_linkable(scope["path"])
        if is_cross_origin:
            raise HTTPException(403, "pages of this origin are not allowed; see --allow-origin")

    def _is_host_allowed(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        name = name.lower()
        if name in ("127.0.0.1", *self.settings.allow_host) or is_loopback(name):
            return True
        return not self.is_on_loopback and _is_ip_address(name)


def _is_linkable(path: str) -> bool:
    return path in LINKABLE_PATHS or path.startswith("/download_file/")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
