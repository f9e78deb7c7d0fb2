"""Marian's protocol: a WebSocket that answers each message of lines with their translations."""

import asyncio

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from tulkur.errors import TulkurError
from tulkur.server.service import Service, call_by_size, format_error_message, validate_request
from tulkur.server.translations import RequestGlossary
from tulkur.translation.results import Translation

CLOSE_CODES_BY_HTTP_STATUS = {403: 1008, 413: 1009, 429: 1013, 503: 1012}
MAX_CLOSE_REASON_BYTES = 120
MAX_PENDING_MESSAGES = 1000


class SocketQuery(BaseModel):
    """The query of the WebSocket's URL. Its glossary applies to every message."""

    glossary: RequestGlossary = None


async def handle_websocket(service: Service, socket: WebSocket) -> None:
    """Answer messages in order. The protocol has no errors, so an error closes the socket."""
    query = socket.query_params
    pending_messages = asyncio.Queue[str]()
    pending_characters = 0

    async def receive_messages() -> None:
        nonlocal pending_characters
        while (message := await socket.receive())["type"] == "websocket.receive":
            text = message.get("text") or (message.get("bytes") or b"").decode()
            if (
                pending_characters > service.settings.max_queue
                or pending_messages.qsize() > MAX_PENDING_MESSAGES
            ):
                raise HTTPException(429, "too many messages are unanswered")
            pending_characters += len(text)
            pending_messages.put_nowait(text)

    async def answer_messages() -> None:
        nonlocal pending_characters
        service.check_api_key(socket, query)
        direction = service.models.get_direction(query.get("source"), query.get("target"))
        terms = validate_request(SocketQuery, dict(query)).glossary
        while True:
            text = await pending_messages.get()
            with service.reserve_capacity([text]):
                lines = await call_by_size(len(text), _split_lines, text)
                n_best_lists = await direction.translate(lines, terms)
                response = await call_by_size(len(lines), _join_best_texts, n_best_lists)
            await socket.send_text(response)
            pending_characters -= len(text)

    await socket.accept()
    tasks = [asyncio.create_task(answer_messages()), asyncio.create_task(receive_messages())]
    try:
        finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finished_tasks.pop().result()
    except HTTPException as error:
        await socket.close(CLOSE_CODES_BY_HTTP_STATUS[error.status_code], error.detail)
    except (TulkurError, UnicodeError) as error:
        reason = format_error_message(error).encode()[:MAX_CLOSE_REASON_BYTES]
        await socket.close(1007, reason.decode(errors="ignore"))
    except WebSocketDisconnect:
        pass
    finally:
        for task in tasks:
            task.cancel()


def _split_lines(text: str) -> list[str]:
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")]


def _join_best_texts(n_best_lists: list[list[Translation]]) -> str:
    return "".join(f"{translations[0].text}\n" for translations in n_best_lists)
