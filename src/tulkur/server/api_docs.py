"""Renders the OpenAPI description as a page. The usual viewers load scripts from other hosts."""

import json
import shlex
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tulkur.reports.render import render_template
from tulkur.server.openapi import (
    ERROR_DESCRIPTIONS,
    EXAMPLES,
    JSON_MEDIA_TYPE,
    MULTIPART_MEDIA_TYPE,
    Example,
)

type FieldTable = list[tuple[str, str]]  # name and description


class _Endpoint(NamedTuple):
    method: str
    path: str
    description: str
    field_tables: list[FieldTable]  # one for each accepted request schema
    command: str
    response: str
    error_codes: list[int]


def render_api_docs(openapi: dict[str, Any], base_url: str) -> str:
    """Return an HTML page with the endpoints of `openapi`, and examples that call `base_url`."""
    endpoints = []
    for path, operations in openapi["paths"].items():
        example = EXAMPLES.get(path, Example({}, None, ()))
        has_response = example.response is not None
        endpoints += [
            _Endpoint(
                method.upper(),
                path,
                operation["description"],
                _build_field_tables(operation),
                format_curl_command(base_url + path, example) if has_response else "",
                json.dumps(example.response, ensure_ascii=False) if has_response else "",
                list(example.error_codes),
            )
            for method, operation in operations.items()
        ]
    return render_template(
        "api_docs.html",
        title="Tulkur's HTTP interface",
        endpoints=endpoints,
        errors=ERROR_DESCRIPTIONS,
    )


def format_curl_command(url: str, example: Example) -> str:
    """Return the shell command that sends the request of `example` to `url`."""
    fields = example.fields
    arguments = [url]
    if example.media_type is None:
        arguments = [f"{url}?{urlencode(fields)}"]
    elif example.media_type == MULTIPART_MEDIA_TYPE:
        for name, value in fields.items():
            arguments += ["-F", f"{name}={value}"]
    elif fields:
        arguments += ["-H", f"Content-Type: {JSON_MEDIA_TYPE}", "-d", json.dumps(fields)]
    return shlex.join(["curl", *arguments])


def _build_field_tables(operation: dict[str, Any]) -> list[FieldTable]:
    if parameters := operation.get("parameters"):
        return [[(field["name"], _describe_field(field["schema"])) for field in parameters]]
    content = operation.get("requestBody", {}).get("content")
    if not content:
        return []
    return [
        [
            (f"{name} (required)" if name in schema["required"] else name, _describe_field(field))
            for name, field in schema["properties"].items()
        ]
        for schema in content[MULTIPART_MEDIA_TYPE]["schema"]["oneOf"]
    ]


def _describe_field(field: dict[str, Any]) -> str:
    type_names = (
        ", ".join(filter(None, schema.get("enum", ()))) or schema.get("type")
        for schema in field.get("anyOf", [field])
    )
    types = " or ".join(name for name in type_names if name and name != "null")
    return f"({types}) {field.get('description', '')}"
