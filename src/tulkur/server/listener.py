"""The listening socket, and the division of its connections among worker processes."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable
from functools import lru_cache

from tulkur.errors import TulkurError
from tulkur.server.settings import ServerSettings

log = logging.getLogger(__name__)
BACKLOG = 2048  # as in uvicorn
BALANCING_DELAY_SECONDS = 0.002
ACCEPT_RETRY_SECONDS = 0.1


@lru_cache(64)
def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or a localhost name, without a DNS lookup."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def open_listener(settings: ServerSettings) -> socket.socket:
    """Return a socket that listens on the host and port of `settings`."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address = (settings.host, settings.port)
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise TulkurError(f"cannot listen ({error}); choose another --port or --host") from None
    # Connections inherit this. Without uvloop, as on Windows, asyncio does not set it for a socket
    # from `create_server`, and each response would wait for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket, settings: ServerSettings) -> str:
    """Return the server's URL, with the port that `listener` was given."""
    host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
    return f"http://{host}:{listener.getsockname()[1]}"


def announce_server(url: str, settings: ServerSettings) -> None:
    """Log that the server is ready, with a warning if other machines can use it without a key."""
    if not is_loopback(settings.host) and not settings.api_key:
        log.warning("Anyone who can reach %s may use it; --api-key prevents that.", url)
    log.info("Serving on %s", url)


async def accept_connections(
    listener: socket.socket,
    create_protocol: Callable[[], asyncio.Protocol],
    has_excess_connections: Callable[[], bool],
) -> None:
    """Accept from a shared `listener` until cancelled, pausing while other workers have fewer.

    Otherwise the first worker to wake would take a client's whole pool of persistent connections.
    """
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(create_protocol, connection)
        except ConnectionError:
            continue
        except OSError:  # such as too many open files
            await asyncio.sleep(ACCEPT_RETRY_SECONDS)
        if has_excess_connections():
            await asyncio.sleep(BALANCING_DELAY_SECONDS)
