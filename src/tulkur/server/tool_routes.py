"""The endpoints of DeepL and OPUS-CAT, through which translation tools reach the server."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from tulkur.server import deepl, opus_cat
from tulkur.server.openapi import describe_operation
from tulkur.server.service import (
    OPUS_CAT_PATH_PREFIX,
    Service,
    build_json_response,
    call_by_size,
    read_query,
    validate_request,
)


def add_deepl_routes(app: FastAPI, service: Service) -> None:
    """Register DeepL's endpoints, except /v2/languages, which LanguageTool shares."""
    operation = describe_operation("/v2/translate", deepl.TranslateRequest)

    @app.post("/v2/translate", openapi_extra=operation)
    @app.get("/v2/translate", include_in_schema=False)
    async def translate_deepl_texts(request: Request) -> Response:
        """As DeepL: translations, with an entry for each text."""
        fields = await service.read_fields(request, list_names=deepl.LIST_FIELDS)
        size = len(await request.body())
        texts = await call_by_size(size, validate_request, deepl.TranslateRequest, fields)
        return build_json_response(await deepl.translate_request(service, texts))

    @app.get("/v3/languages", openapi_extra=describe_operation("/v3/languages"))
    async def list_v3_languages(request: Request) -> Response:
        """As DeepL: each language, and whether it is a source or a target."""
        query = validate_request(deepl.LanguagesRequest, await service.read_fields(request))
        languages = await asyncio.to_thread(deepl.list_v3_languages, service.models, query)
        return build_json_response(languages)

    @app.get("/v2/usage", openapi_extra=describe_operation("/v2/usage"))
    @app.post("/v2/usage", include_in_schema=False)
    async def get_usage(request: Request) -> Response:
        """As DeepL: the characters that the server has accepted since it started."""
        await service.read_fields(request)
        return build_json_response(deepl.describe_usage(service))

    @app.get("/v2/glossary-language-pairs", include_in_schema=False)
    async def list_glossary_languages(request: Request) -> Response:
        await service.read_fields(request)
        return build_json_response({"supported_languages": []})

    @app.get("/v2/glossaries", include_in_schema=False)
    @app.get("/v3/glossaries", include_in_schema=False)
    async def list_glossaries(request: Request) -> Response:
        await service.read_fields(request)
        return build_json_response({"glossaries": []})

    # DeepL's clients would report 403 as a wrong key.
    @app.post("/v2/glossaries", include_in_schema=False)
    @app.post("/v3/glossaries", include_in_schema=False)
    async def refuse_glossary(request: Request) -> Response:
        raise HTTPException(400, deepl.GLOSSARIES_UNSUPPORTED)

    @app.post("/v2/document", include_in_schema=False)
    async def refuse_document(request: Request) -> Response:
        raise HTTPException(400, "DeepL's document API is not supported; use /translate_file")


def add_opus_cat_routes(app: FastAPI, service: Service) -> None:
    """Register the endpoints of OPUS-CAT's engine. The middleware normalizes their case."""
    prefix = OPUS_CAT_PATH_PREFIX

    async def translate_input(request: Request) -> dict[str, Any]:
        query = validate_request(opus_cat.TranslateRequest, await service.read_fields(request))
        return await opus_cat.translate_input(service, query)

    operation = describe_operation(f"{prefix}TranslateJson", opus_cat.TranslateRequest)

    @app.get(f"{prefix}TranslateJson", openapi_extra=operation)
    @app.post(f"{prefix}TranslatePost", include_in_schema=False)
    async def translate_to_object(request: Request) -> Response:
        """As OPUS-CAT: the translation, with the alignment by which a plugin restores tags."""
        return build_json_response(await translate_input(request))

    @app.get(f"{prefix}Translate", include_in_schema=False)
    @app.get(f"{prefix}TranslateParagraphJson", include_in_schema=False)
    async def translate_to_string(request: Request) -> Response:
        return build_json_response((await translate_input(request))["translation"])

    @app.get(f"{prefix}TranslateStream", include_in_schema=False)
    async def translate_to_plain_text(request: Request) -> Response:
        text = (await translate_input(request))["translation"]
        return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})

    pairs_path = f"{prefix}ListSupportedLanguagePairs"

    @app.get(pairs_path, openapi_extra=describe_operation(pairs_path))
    async def list_language_pairs(request: Request) -> Response:
        """As OPUS-CAT: the language pairs."""
        await service.read_fields(request)
        pairs = await asyncio.to_thread(opus_cat.list_language_pairs, service.models)
        return build_json_response(pairs)

    @app.get(f"{prefix}GetLanguagePairModelTags", include_in_schema=False)
    async def list_model_tags(request: Request) -> Response:
        await service.read_fields(request)
        return build_json_response([])

    @app.get(f"{prefix}CheckModelStatus", include_in_schema=False)
    async def get_model_status(request: Request) -> Response:
        query = validate_request(opus_cat.ModelRequest, await service.read_fields(request))
        return build_json_response(opus_cat.describe_model_status(service.models, query))

    @app.post(f"{prefix}PreOrderBatch", include_in_schema=False)
    async def accept_prefetch_hint(request: Request) -> Response:
        """Trados announces its next segments, and asks for each one later. Nothing is cached."""
        service.check_api_key(request, await read_query(request))
        return Response()

    @app.post(f"{prefix}Customize", include_in_schema=False)
    async def refuse_fine_tuning(request: Request) -> Response:
        raise HTTPException(403, "the server does not fine-tune; use --memory, or tulkur build")
