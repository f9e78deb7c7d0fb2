"""One model on an OpenAI-compatible server: its identity, its prompt and its completions."""

import hashlib
import json
import logging
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from tulkur.errors import RemoteError, TulkurError
from tulkur.translation.remote.cache import AnswerCache
from tulkur.translation.remote.client import HttpStatusError, RemoteClient
from tulkur.translation.remote.endpoint import Endpoint
from tulkur.translation.remote.prompts import PromptTemplate
from tulkur.translation.remote.settings import RemoteSettings

log = logging.getLogger(__name__)
RESERVED_PARAMETERS = {"model", "messages", "prompt", "stream"}
# A server sends these for one text (too long, filtered, unparsable) as well as for every request.
TEXT_ERROR_STATUSES = {
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.CONTENT_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_CONTENT,
    HTTPStatus.INTERNAL_SERVER_ERROR,
}
PROBE_PROMPT = "Hello."
PROBE_MAX_TOKENS = 16


class Completion(NamedTuple):
    text: str
    is_cut_off: bool = False
    has_reasoning: bool = False
    """Whether the server returned reasoning in a separate field."""


class Sampling(NamedTuple):
    """Request fields, under their names in the API."""

    max_tokens: int
    temperature: float
    seed: int | None


class _ContentPart(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_ContentPart] | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(BaseModel):
    message: _Message = _Message()
    text: str | None = None
    finish_reason: str | None = None


class _CompletionResponse(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class _WeightSizes(BaseModel):
    n_params: Any = None
    size: Any = None


class _ListedModel(BaseModel):
    """The fields that identify a model. `created` is left out: it changes with each request."""

    id: str
    root: Any = None  # vLLM: the path of the weights
    meta: _WeightSizes | None = None  # llama.cpp


class _ModelList(BaseModel):
    data: list[_ListedModel]


class RemoteModel:
    """The constructor asks the server for its models.

    Attributes:
        name: The model's name in requests.
        digest: A SHA-256 of the address, the server's description of the model, and every option
            that changes its answers.
    """

    def __init__(self, address: str, settings: RemoteSettings) -> None:
        self.settings = settings
        self.endpoint = Endpoint.from_address(address)
        self.template = PromptTemplate(settings.remote_prompt)
        self.parameters = _parse_parameters(settings.remote_parameters)
        self.client = RemoteClient(self.endpoint, settings)
        listed_models = self._list_models()
        self.name = settings.remote_model or self._select_only_model(listed_models)
        matches = [model for model in listed_models if model.id == self.name]
        if listed_models and not matches:
            names = self._quote_names(listed_models)
            log.warning("%s does not list %r, but only %s", self.endpoint.url, self.name, names)
        # llama.cpp answers to any name with the model that it has loaded.
        descriptions = sorted(model.model_dump_json() for model in matches or listed_models)
        self.digest = _hash_json(
            [
                [self.endpoint.url, self.name, descriptions],
                [self.template.source, settings.remote_api, self.parameters],
            ]
        )

    async def complete(
        self, prompt: str, sampling: Sampling, cache: AnswerCache | None
    ) -> Completion:
        """Return the answer to `prompt` from `cache`, or else from the server, and store it.

        If the server rejects this prompt but accepts another, the answer is empty.
        """
        key = _hash_json([self.digest, prompt, sampling])
        if cache and (stored := cache.get(key)):
            return Completion(*json.loads(stored))
        try:
            completion = await self._request_completion(prompt, sampling)
        except HttpStatusError as error:
            if error.status_code not in TEXT_ERROR_STATUSES:
                raise
            probe_sampling = sampling._replace(max_tokens=PROBE_MAX_TOKENS)
            await self._request_completion(PROBE_PROMPT, probe_sampling)
            # The response may quote the text, which must stay out of a server's log.
            log.warning("%s rejected a sentence with HTTP %d", self.endpoint.url, error.status_code)
            return Completion("")
        if cache:
            cache.put(key, json.dumps(completion))
        return completion

    async def _request_completion(self, prompt: str, sampling: Sampling) -> Completion:
        body: dict[str, Any] = {"model": self.name, **sampling._asdict(), **self.parameters}
        if self.settings.remote_api == "chat":
            path = "chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            path = "completions"
            body["prompt"] = prompt
        body = {name: value for name, value in body.items() if value is not None}
        response = await self.client.request_json(path, body)
        choice = self._validate_response(_CompletionResponse, response, path).choices[0]
        if choice.finish_reason == "content_filter":
            return Completion("")
        content = choice.text or choice.message.content or ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return Completion(
            text.encode(errors="replace").decode(),  # JSON can spell a lone surrogate
            is_cut_off=choice.finish_reason in ("length", "abort"),
            has_reasoning=bool(choice.message.reasoning or choice.message.reasoning_content),
        )

    def _list_models(self) -> list[_ListedModel]:
        """Return the server's models. With `remote_model`, the server need not list any."""
        future = self.client.submit(self.client.request_json("models"))
        try:
            return self._validate_response(_ModelList, future.result(), "models").data
        except HttpStatusError as error:
            if self.settings.remote_model and error.status_code in (
                HTTPStatus.FORBIDDEN,
                HTTPStatus.NOT_FOUND,
                HTTPStatus.METHOD_NOT_ALLOWED,
                HTTPStatus.NOT_IMPLEMENTED,
            ):
                return []
            raise
        finally:
            future.cancel()

    def _select_only_model(self, models: list[_ListedModel]) -> str:
        if len(models) != 1:
            raise TulkurError(
                f"{self.endpoint.url} lists {len(models)} models ({self._quote_names(models)}); "
                "name one with --remote-model"
            )
        return models[0].id

    def _quote_names(self, models: list[_ListedModel]) -> str:
        return self.endpoint.quote(", ".join(model.id for model in models))

    def _validate_response[Schema: BaseModel](
        self, schema: type[Schema], response: Any, path: str
    ) -> Schema:
        try:
            return schema.model_validate(response)
        except ValidationError:
            raise RemoteError(
                f"{self.endpoint.url}/{path} did not answer in the format of the OpenAI API: "
                f"{self.endpoint.quote(json.dumps(response))}"
            ) from None


def _parse_parameters(text: str | None) -> dict[str, Any]:
    try:
        parameters = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise TulkurError(f"--remote-parameters is not valid JSON: {error}") from None
    if not isinstance(parameters, dict):
        raise TulkurError('--remote-parameters must be a JSON object, such as {"top_p": 0.9}')
    for name in sorted(RESERVED_PARAMETERS & parameters.keys()):
        raise TulkurError(f"--remote-parameters cannot set the field {name!r}")
    return parameters


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
