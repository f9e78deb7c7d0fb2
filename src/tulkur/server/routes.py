"""The HTTP and WebSocket endpoints.

`RequestGuardMiddleware` calls POST-only endpoints directly, so middleware and dependencies that are
added to the FastAPI app do not run for them. FastAPI runs the other endpoints on a thread unless
they are `async`.
"""

import asyncio
from importlib import resources

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from tulkur.server import deepl, files, languagetool, libretranslate, marian, nematus
from tulkur.server.api_docs import render_api_docs
from tulkur.server.openapi import describe_operation
from tulkur.server.service import (
    Service,
    build_json_response,
    validate_request,
)
from tulkur.server.tool_routes import add_deepl_routes, add_opus_cat_routes
from tulkur.translation.checks import FLAG_DESCRIPTIONS

MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
REFUSED_ENDPOINTS = {
    "/v2/words": languagetool.ACCOUNTS_UNSUPPORTED,
    "/v2/words/add": languagetool.ACCOUNTS_UNSUPPORTED,
    "/v2/words/delete": languagetool.ACCOUNTS_UNSUPPORTED,
    "/v2/users/me": languagetool.ACCOUNTS_UNSUPPORTED,
    "/v2/admin/refreshUser": languagetool.ACCOUNTS_UNSUPPORTED,
}


def add_routes(app: FastAPI, service: Service) -> None:
    """Register the endpoints of all protocols, of monitoring and of the web page on `app`."""
    _add_translation_routes(app, service)
    _add_file_routes(app, service)
    add_deepl_routes(app, service)
    add_opus_cat_routes(app, service)
    _add_correction_routes(app, service)
    _add_monitoring_routes(app, service)
    _add_page_routes(app)

    async def refuse_request(request: Request) -> Response:
        raise HTTPException(403, REFUSED_ENDPOINTS[request.scope["route"].path])

    for path in REFUSED_ENDPOINTS:
        app.add_api_route(path, refuse_request, methods=["GET", "POST"], include_in_schema=False)


def _add_translation_routes(app: FastAPI, service: Service) -> None:
    schema = describe_operation(
        "/translate", libretranslate.TranslateRequest, nematus.SegmentsRequest
    )

    @app.post("/translate", openapi_extra=schema)
    async def translate_text(request: Request) -> Response:
        """As LibreTranslate, which answers with translatedText; with segments, as Nematus.

        A WebSocket at this path is Marian's: it answers lines of text with their translations.
        """
        fields = await service.read_fields(request)
        if "segments" in fields:
            segments = validate_request(nematus.SegmentsRequest, fields)
            return build_json_response(await nematus.translate_segments(service, segments))
        texts = validate_request(libretranslate.TranslateRequest, fields)
        return build_json_response(await libretranslate.translate_texts(service, texts))

    @app.websocket("/translate")
    @app.websocket("/translate/")
    async def handle_websocket(socket: WebSocket) -> None:
        await marian.handle_websocket(service, socket)

    @app.post("/detect", openapi_extra=describe_operation("/detect", libretranslate.DetectRequest))
    async def detect_language(request: Request) -> Response:
        """As LibreTranslate: a list with the text's language, and a confidence up to 100."""
        texts = validate_request(libretranslate.DetectRequest, await service.read_fields(request))
        return build_json_response(await libretranslate.detect_texts(service, texts))

    operation = describe_operation("/suggest", libretranslate.SuggestRequest)

    @app.post("/suggest", openapi_extra=operation)
    async def add_suggestion(request: Request) -> Response:
        """As LibreTranslate. The pair joins the memory at once. Requires --post-edits."""
        if service.settings.post_edits is None:
            raise HTTPException(403, "suggestions are disabled; see --post-edits")
        pair = validate_request(libretranslate.SuggestRequest, await service.read_fields(request))
        await libretranslate.add_suggestion(service, pair)
        return build_json_response({"success": True})

    @app.get("/languages", openapi_extra=describe_operation("/languages"))
    def list_translation_languages() -> Response:
        """As LibreTranslate: each language's code, name and targets."""
        return build_json_response(libretranslate.list_languages(service.models))

    @app.get("/frontend/settings")
    def get_frontend_settings() -> Response:
        """As LibreTranslate: the character limit, the default languages and the features."""
        settings = libretranslate.describe_frontend_settings(service, files.list_suffixes())
        return build_json_response(settings)

    @app.get("/flags")
    async def list_flags() -> Response:
        """The meaning of each flag that a translation can have."""
        return build_json_response(FLAG_DESCRIPTIONS)

    @app.get("/status")
    async def get_status() -> Response:
        """As Nematus: the translation models' names."""
        directions = service.models.directions
        names_by_engine = {direction.engine: direction.model_name for direction in directions}
        names = list(names_by_engine.values())
        return build_json_response(
            {"status": "ok", "models": names, "version": app.version, "service": "tulkur"}
        )


def _add_file_routes(app: FastAPI, service: Service) -> None:
    operation = describe_operation(files.UPLOAD_PATH, files.FileRequest)

    @app.post(files.UPLOAD_PATH, openapi_extra=operation)
    async def translate_file(request: Request) -> Response:
        """As LibreTranslate: the URL of the translated file, with the counts of its units."""
        if not service.settings.max_file_bytes:
            raise HTTPException(403, "file translation is disabled; see --max-file-mb")
        upload = validate_request(
            files.FileRequest, await service.read_fields(request, max_files=1)
        )
        result = await files.translate_upload(service, upload, files.get_base_url(request))
        return build_json_response(result)

    download_path = f"{files.DOWNLOAD_PATH}/{{filename}}"

    @app.get(download_path, openapi_extra=describe_operation(download_path))
    def download_file(filename: str) -> Response:
        """As LibreTranslate: a translated file, for ten minutes. Its secret URL needs no key."""
        return files.build_download_response(service, filename)


def _add_correction_routes(app: FastAPI, service: Service) -> None:
    """LanguageTool accepts both GET and POST at every path."""

    @app.post("/v2/check", openapi_extra=describe_operation("/v2/check", languagetool.CheckRequest))
    @app.get("/v2/check", include_in_schema=False)
    async def check_text(request: Request) -> Response:
        """As LanguageTool: matches, each with an offset, a length and a replacement."""
        fields = await service.read_fields(request)
        check = await asyncio.to_thread(validate_request, languagetool.CheckRequest, fields)
        return build_json_response(await languagetool.check_text(service, check))

    @app.get("/v2/languages", openapi_extra=describe_operation("/v2/languages"))
    @app.post("/v2/languages", include_in_schema=False)
    async def list_v2_languages(request: Request) -> Response:
        """As LanguageTool: the languages that have a corrector.

        As DeepL, with its Authorization header, auth_key or type: the source or target languages.
        """
        models = service.models
        fields = await service.read_fields(request, requires_key=False)
        if not deepl.is_deepl_request(request, fields):
            return build_json_response(await asyncio.to_thread(languagetool.list_languages, models))
        service.check_api_key(request, fields)
        query = validate_request(deepl.LanguagesRequest, fields)
        return build_json_response(await asyncio.to_thread(deepl.list_v2_languages, models, query))

    @app.get("/v2/maxtextlength")
    @app.post("/v2/maxtextlength", include_in_schema=False)
    async def get_max_text_length(request: Request) -> Response:
        """As LanguageTool: the value of --max-characters, as plain text."""
        return PlainTextResponse(str(service.settings.max_characters))

    @app.get("/v2/info")
    @app.post("/v2/info", include_in_schema=False)
    async def get_software_info(request: Request) -> Response:
        """As LanguageTool: the server's name and version."""
        return build_json_response({"software": languagetool.SOFTWARE})

    @app.get("/v2/configinfo")
    @app.post("/v2/configinfo", include_in_schema=False)
    async def get_configuration(request: Request) -> Response:
        """As LanguageTool: the rules for the field language, and the maximum text length."""
        fields = await service.read_fields(request, requires_key=False)
        query = validate_request(languagetool.ConfigurationRequest, fields)
        return build_json_response(languagetool.describe_configuration(service, query))


def _add_monitoring_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health")
    @app.get("/v2/healthcheck", include_in_schema=False)
    async def get_health() -> Response:
        """200 while requests are accepted, and 503 during shutdown."""
        if service.is_closing:
            return build_json_response({"status": "closing"}, 503)
        return build_json_response({"status": "ok"})

    @app.get("/metrics")
    def get_metrics() -> Response:
        """For Prometheus: requests and their times, the queue, and the process."""
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)


def _add_page_routes(app: FastAPI) -> None:
    page_files = {
        file.name: file for file in resources.files("tulkur.server").joinpath("page").iterdir()
    }

    @app.get("/docs", include_in_schema=False)
    def get_api_docs(request: Request) -> Response:
        return HTMLResponse(render_api_docs(app.openapi(), files.get_base_url(request)))

    @app.get("/spec", include_in_schema=False)
    def get_openapi() -> Response:
        """LibreTranslate's path for /openapi.json."""
        return build_json_response(app.openapi())

    @app.get("/", include_in_schema=False)
    @app.get("/page/{filename}", include_in_schema=False)
    async def get_page_file(request: Request) -> Response:
        filename = request.path_params.get("filename", "index.html")
        media_type = MEDIA_TYPES.get(filename.rpartition(".")[2])
        if filename not in page_files or not media_type:
            raise HTTPException(404)
        return Response(page_files[filename].read_bytes(), 200, PAGE_HEADERS, media_type)
