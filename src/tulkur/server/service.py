"""What all protocols share: request parsing, the API key, admission control and metrics."""

import asyncio
import hmac
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Request, Response
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message

from tulkur.errors import RemoteError, TulkurError
from tulkur.server.counters import CounterArray, ServerMetrics
from tulkur.server.file_store import FileStore
from tulkur.server.registry import ModelRegistry
from tulkur.server.settings import MAX_LANGUAGE_CODE_LENGTH, MIN_REQUEST_COST, ServerSettings
from tulkur.settings import describe_validation_error
from tulkur.text.languages import Language

log = logging.getLogger(__name__)
MAX_FIELD_COUNT = 100
MAX_INLINE_SIZE = 4096  # bytes, characters or items that the event loop processes at once
MAX_ERROR_LENGTH = 1000
API_KEY_FIELDS = ("api_key", "apiKey", "auth_key", "tokenCode")
DEEPL_PATH_PREFIXES = ("/v2/", "/v3/")
OPUS_CAT_PATH_PREFIX = "/MtRestService/"
REQUEST_FIELDS_BY_FLAG = {"--from": "source", "--to": "target", "--encoding": "encoding"}

LanguageCode = Annotated[str, Field(min_length=1, max_length=MAX_LANGUAGE_CODE_LENGTH)]


@dataclass
class Upload:
    """A file in a multipart request. The client chooses `filename`, so it is never opened."""

    filename: str
    data: bytes


class Service:
    """The state that all requests share: models, settings, queue size and metrics."""

    def __init__(
        self,
        models: ModelRegistry,
        settings: ServerSettings,
        counters: CounterArray,
        worker_index: int = 0,
        file_store: FileStore | None = None,
    ) -> None:
        """`counters` has an entry for each worker process, and this one has `worker_index`."""
        self.models = models
        self.settings = settings
        self.counters = list(counters)
        self.worker_counters = counters[worker_index]
        self.metrics = ServerMetrics(self.counters, worker_index)
        self.file_store = file_store or FileStore()
        # Parsing a file can take long and cannot be cancelled, so it has a thread of its own.
        self.file_executor = ThreadPoolExecutor(1, "tulkur-file")
        self.is_closing = False

    @property
    def queued_characters(self) -> int:
        """The characters that count against --max-queue, in all workers."""
        return sum(worker.queued_characters for worker in self.counters)

    async def read_fields(
        self,
        request: Request,
        requires_key: bool = True,
        list_names: Collection[str] = (),
        max_files: int = 0,
    ) -> dict[str, Any]:
        """Return the fields of the query and of a JSON or form body, and check the API key.

        In a query or form, each field of `list_names` may repeat, and becomes a list. Each of up
        to `max_files` files becomes an `Upload`.
        """
        content_type = request.headers.get("content-type", "")
        body = await request.body()
        fields = await read_query(request, list_names)
        try:
            if body and ("json" in content_type or body.startswith(b"{")):
                fields |= await call_by_size(len(body), _parse_json, body)
            elif content_type.startswith("multipart/"):
                items = await self._parse_multipart(request, body, max_files)
                fields |= _group_fields(items, list_names)
            else:
                fields |= await call_by_size(len(body), _parse_form, body, list_names)
        except ValueError as error:
            raise TulkurError(f"the request is neither JSON nor a form in UTF-8: {error}") from None
        if requires_key:
            self.check_api_key(request, fields)
        return fields

    async def _parse_multipart(
        self, request: Request, body: bytes, max_files: int
    ) -> list[tuple[str, str | Upload]]:
        """Starlette parses on the event loop, so let other tasks run between slices of `body`."""
        offset = 0

        async def receive_slice() -> Message:
            nonlocal offset
            await asyncio.sleep(0)
            data = body[offset : offset + MAX_INLINE_SIZE]
            offset += len(data)
            return {"type": "http.request", "body": data, "more_body": offset < len(body)}

        items: list[tuple[str, str | Upload]] = []
        async with Request(request.scope, receive_slice).form(
            max_files=max_files, max_fields=MAX_FIELD_COUNT, max_part_size=self.settings.max_bytes
        ) as form:
            for name, value in form.multi_items():
                if isinstance(value, str):
                    items.append((name, value))
                else:
                    items.append((name, Upload(value.filename or "", await value.read())))
        return items

    def check_api_key(self, connection: HTTPConnection, fields: Mapping[str, Any]) -> None:
        """Raise HTTP 403 if a key is required, and neither `fields` nor a header has it."""
        if expected_key := self.settings.api_key:
            header = connection.headers.get("authorization", "")
            keys = [header.partition(" ")[2], *(fields.get(name) for name in API_KEY_FIELDS)]
            if not any(
                hmac.compare_digest(str(key).encode(), expected_key.encode()) for key in keys if key
            ):
                raise HTTPException(403, "the API key is missing or wrong")

    @contextmanager
    def reserve_capacity(self, texts: Sequence[str]) -> Iterator[None]:
        """Count `texts` against --max-queue until the block ends.

        Raises:
            HTTPException: 413 if they are too long, 429 if the queue is full, 503 during shutdown.
        """
        length = sum(map(len, texts)) + max(0, len(texts) - 1)
        limit = self.settings.max_characters
        if length > limit:
            reason = f"the text has {length:,} characters, and the limit is {limit:,}"
            raise HTTPException(413, reason)
        with self.reserve_queue(length):
            self.worker_counters.accepted_characters += length
            yield

    @contextmanager
    def reserve_queue(self, character_count: int) -> Iterator[None]:
        """Count `character_count` against --max-queue until the block ends.

        Raises:
            HTTPException: 429 if the queue is full, 503 during shutdown.
        """
        cost = max(character_count, MIN_REQUEST_COST)
        if self.is_closing:
            raise HTTPException(503, "the server is shutting down")
        queued_characters = self.queued_characters
        if queued_characters and queued_characters + cost > self.settings.max_queue:
            raise HTTPException(429, "the queue is full; try again", {"Retry-After": "1"})
        self.worker_counters.queued_characters += cost
        try:
            yield
        finally:
            self.worker_counters.queued_characters -= cost


async def call_by_size[Result](
    size: int, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Call `function`, whose time is linear in `size`, on a thread unless `size` is small."""
    if size <= MAX_INLINE_SIZE:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


def _parse_json(body: bytes) -> dict[str, Any]:
    fields = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    return fields


async def read_query(request: Request, list_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the fields of the query string. Each field of `list_names` becomes a list."""
    query = request.scope["query_string"]
    try:
        return await call_by_size(len(query), _parse_form, query, list_names)
    except ValueError as error:
        raise TulkurError(f"the query is not a form in UTF-8: {error}") from None


def _parse_form(data: bytes, list_names: Collection[str]) -> dict[str, Any]:
    if not data:
        return {}
    items = parse_qsl(data.decode(), True, errors="strict", max_num_fields=MAX_FIELD_COUNT)
    return _group_fields(items, list_names)


def _group_fields(items: Sequence[tuple[str, Any]], list_names: Collection[str]) -> dict[str, Any]:
    fields = dict(items)
    for list_name in fields.keys() & list_names:
        fields[list_name] = [value for name, value in items if name == list_name]
    return fields


def refuse_fields(fields: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """Raise a `ValueError` for the first name in `reasons` that has a value in `fields`."""
    for name, reason in reasons.items():
        if fields.get(name):
            raise ValueError(f"{name}: {reason}")


def validate_request[Schema: BaseModel](schema: type[Schema], fields: Mapping[str, Any]) -> Schema:
    """Parse `fields` as `schema`, or raise a `TulkurError` that names the invalid fields."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise TulkurError(describe_validation_error(error)[:MAX_ERROR_LENGTH]) from None


def build_json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return `content` as a JSON response, bypassing FastAPI's slower serialization."""
    return Response(to_json(content), status, headers, "application/json")


def format_error_message(error: Exception) -> str:
    """Return the message of `error` for a client, with request fields in place of their flags."""
    if isinstance(error, RemoteError):  # its address and its response are for the operator only
        log.error("%s", error.message)
        return "the remote model failed; the server's log has the reason"
    if isinstance(error, TulkurError):
        return error.format_for_request(REQUEST_FIELDS_BY_FLAG)
    return str(error)


def build_error_response(error: Exception, path: str) -> Response:
    """Return `error` as the clients of `path` read it, with its own status or else with 400."""
    if not isinstance(error, HTTPException):
        error = HTTPException(
            502 if isinstance(error, RemoteError) else 400, format_error_message(error)
        )
    content: dict[str, str] | str = {"status": "error", "error": error.detail}
    if path.startswith(DEEPL_PATH_PREFIXES):
        content = {"status": "error", "error": error.detail, "message": error.detail}
    elif path.startswith(OPUS_CAT_PATH_PREFIX):
        # memoQ's plugin ignores the status, and would take an object for an empty translation.
        content = error.detail
    return build_json_response(content, error.status_code, error.headers)


def get_display_name(language: Language) -> str:
    """Return a name that tells variants apart: `German`, `Portuguese (BR)`."""
    variant = language.partition("-")[2] if language.is_valid else ""
    return f"{language.english_name} ({variant})" if variant else language.english_name
