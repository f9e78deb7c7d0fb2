"""Loads the models that a server holds, and selects one for a request's languages."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from tulkur.correction.async_corrector import AsyncCorrector
from tulkur.correction.config import CONFIG_FILENAME
from tulkur.correction.corrector import Corrector
from tulkur.errors import TulkurError
from tulkur.server.detection import start_loading_identifier
from tulkur.server.settings import Argument, ServerSettings, parse_argument
from tulkur.text.language_tokens import get_token_language
from tulkur.text.languages import Language
from tulkur.translation.async_translator import AsyncTranslator
from tulkur.translation.remote.settings import is_remote_address
from tulkur.translation.results import Translation
from tulkur.translation.settings import RuntimeSettings, TagEncoderSettings
from tulkur.translation.translator import Translator

log = logging.getLogger(__name__)
UNDETERMINED = "und"
LOOKUP_CACHE_SIZE = 1024
MAX_DESCRIBED_DIRECTIONS = 100  # NLLB has 40,000


@dataclass(eq=False)
class Direction:
    """One language pair of a model. A multilingual model's directions share its `engine`."""

    model_name: str
    source: Language
    target: Language
    engine: AsyncTranslator
    is_implied: bool = False
    """The model has several directions, and this one was not selected when it was loaded."""
    post_edits: Path | None = None

    @cached_property
    def translator(self) -> Translator:
        """Built on first use, since a multilingual model has thousands of directions."""
        translator = self.engine.translator
        if self.is_implied:
            source = None if self.source == UNDETERMINED else self.source
            translator = translator.with_languages(source, self.target)
        if self.post_edits:
            translator.use_memory(post_edits=self.post_edits)
        return translator

    @cached_property
    def reads_any_language(self) -> bool:
        """Whether the source is unknown, or a group of languages such as `mul`."""
        return _is_language_group(self.source)

    async def translate(
        self, lines: Sequence[str], terms: Mapping[str, str] | None = None, **options: Any
    ) -> list[list[Translation]]:
        """Return each line's translations. `terms` extend the glossary for this call."""
        if "translator" not in vars(self):  # the cached property has not been built
            await asyncio.to_thread(getattr, self, "translator")
        translator = self.translator
        if terms:
            translator = await asyncio.to_thread(translator.with_terms, terms)
        return await self.engine.translate(lines, translator=translator, **options)


class ModelRegistry:
    """Loads the served models, and finds the one for a requested language or language pair."""

    def __init__(self, arguments: Sequence[str], settings: ServerSettings) -> None:
        self.settings = settings
        self.directions: list[Direction] = []
        self._indices_by_pair: dict[tuple[Language, Language], int] = {}
        self.correctors: dict[Language, AsyncCorrector] = {}
        self.find_direction = lru_cache(LOOKUP_CACHE_SIZE)(self._find_direction)
        self._running_options = {
            name: getattr(settings, name) for name in RuntimeSettings.model_fields
        }
        parsed_arguments = list(map(parse_argument, arguments or [""]))
        if not any(is_remote_address(argument.value) for argument in parsed_arguments):
            settings.reject_remote_options()
        for argument in parsed_arguments:
            if argument.value and Path(argument.value, CONFIG_FILENAME).exists():
                self._load_corrector(argument.value)
            else:
                self._load_translator(argument)
        self._check_undetermined_languages()
        self._load_glossaries()
        self._load_memories()
        start_loading_identifier()

    @cached_property
    def translation_languages(self) -> list[Language]:
        """The distinct sources and targets of all directions."""
        pairs = ((direction.source, direction.target) for direction in self.directions)
        return list(dict.fromkeys(language for pair in pairs for language in pair))

    def get_direction(self, source: str | None, target: str | None) -> Direction:
        """Return the closest direction, or the first of equals. None matches any language.

        Raises:
            TulkurError: If no model translates from `source` to `target`.
        """
        if direction := self.find_direction(source, target):
            return direction
        raise TulkurError(
            f"no model translates {source or 'any language'} to {target or 'any language'}; "
            f"the server has {self._describe_directions()}"
        )

    def list_sources(self, target: str) -> list[Language]:
        """Return the source of each direction that serves `target`."""
        rank_target = cache(partial(_rank_target, language=Language(target)))
        return [
            direction.source
            for direction in self.directions
            if rank_target(direction.target) is not None
        ]

    def get_corrector(self, language: str) -> AsyncCorrector:
        """Return the corrector closest to `language`, or raise `TulkurError` if there is none."""
        if not (matches := Language(language).select_matches(self.correctors)):
            available = ", ".join(self.correctors) or "none"
            raise TulkurError(f"no corrector for language {language}; the server has {available}")
        return self.correctors[Language(matches[0])]

    def _find_direction(self, source: str | None, target: str | None) -> Direction | None:
        source_ranks = self._rank_languages(_rank_source, source)
        target_ranks = self._rank_languages(_rank_target, target)
        ranked_indices = [
            (target_ranks[model_target], source_ranks[model_source], index)
            for model_source, model_target in product(source_ranks, target_ranks)
            if (index := self._indices_by_pair.get((model_source, model_target))) is not None
        ]
        if not ranked_indices:
            return None
        *_, best_index = min(ranked_indices)
        return self.directions[best_index]

    def _rank_languages(
        self, compute_rank: Callable[[Language, Language], int | None], code: str | None
    ) -> dict[Language, int]:
        """Return the rank of each served language that matches `code`. None matches all."""
        if not code:
            return dict.fromkeys(self.translation_languages, 0)
        language = Language(code)
        return {
            served_language: rank
            for served_language in self.translation_languages
            if (rank := compute_rank(served_language, language)) is not None
        }

    def _describe_directions(self) -> str:
        if len(self.directions) > MAX_DESCRIBED_DIRECTIONS:
            return f"directions between {', '.join(sorted(self.translation_languages))}"
        targets_by_source: dict[str, list[str]] = {}
        for direction in self.directions:
            targets_by_source.setdefault(direction.source, []).append(direction.target)
        descriptions = (
            f"{source} to {', '.join(targets)}" for source, targets in targets_by_source.items()
        )
        return "; ".join(descriptions) or "no translation model"

    def _load_corrector(self, path: str) -> None:
        options: dict[str, Any] = self._running_options | {"source_prefix": None}
        corrector = Corrector(path, **options)
        language = Language(corrector.language)
        if language in self.correctors:
            raise TulkurError(f"two correctors have the same language, {language}")
        self.correctors[language] = AsyncCorrector(corrector)
        corrector.correct("This warm it up.")

    def _load_translator(self, argument: Argument) -> None:
        requested_target = argument.target or self.settings.target_language
        beam_option = self.settings.model_dump(include={"beam"}, exclude_unset=True)
        options: Mapping[str, Any] = self._running_options | beam_option
        if is_remote_address(argument.value):
            options = self.settings.get_remote_options()
        if self.settings.encoder:
            options = {
                **options,
                **self.settings.model_dump(include={*TagEncoderSettings.model_fields}),
            }
        translator = Translator(
            argument.value or (),
            glossary_encoding=self.settings.glossary_encoding,
            source_language=argument.source or self.settings.source_language,
            target_language=requested_target,
            **options,
        )
        name = Path(translator.remote_model.name if translator.is_remote else argument.value).name
        engine = AsyncTranslator(translator)
        create_direction = partial(
            Direction, name, engine=engine, post_edits=self.settings.post_edits
        )
        directions = []
        if translator.prompt.is_complete:
            source, target = (Language(code or UNDETERMINED) for code in translator.languages)
            directions.append(create_direction(source, target))
        if not translator.prompt.is_complete or not (requested_target or translator.prompt.prefix):
            for source, target in _list_language_pairs(translator):
                directions.append(create_direction(source, target, is_implied=True))
        first_translator = directions[0].translator  # this also checks --post-edits
        if not translator.is_remote and translator.engine.model.config.input_stream_count == 1:
            # This compiles kernels and loads dictionaries.
            first_translator.translate("Some <b>Ärger</b> first.", warn=False)
        for direction in directions:
            self._add_direction(direction)

    def _add_direction(self, direction: Direction) -> None:
        """Add `direction`. For one pair, a dedicated model replaces a multilingual one."""
        pair = (direction.source, direction.target)
        index = self._indices_by_pair.setdefault(pair, len(self.directions))
        if index == len(self.directions):
            self.directions.append(direction)
        elif not direction.is_implied:
            if not self.directions[index].is_implied:
                raise TulkurError(
                    f"two models are for {direction.source}:{direction.target}; "
                    "give each as en:de=MODEL"
                )
            self.directions[index] = direction

    def _check_undetermined_languages(self) -> None:
        directions_by_engine = {direction.engine: direction for direction in self.directions}
        for direction in directions_by_engine.values():
            if UNDETERMINED in (direction.source, direction.target):
                name = direction.model_name
                remedy = f"{name} does not name its languages; give it as en:de=MODEL"
                if len(directions_by_engine) > 1:
                    raise TulkurError(remedy)
                log.warning("%s. Until then it answers for any.", remedy)

    def _load_glossaries(self) -> None:
        directions_with_glossary: list[Direction] = []
        for argument in map(parse_argument, self.settings.glossary):
            path = argument.value
            direction = self._get_file_direction(argument, "--glossary")
            if direction in directions_with_glossary:
                raise TulkurError(f"{path} is a second glossary for its languages; join the two")
            direction.translator.use_glossary(path)
            directions_with_glossary.append(direction)

    def _load_memories(self) -> None:
        """A file that names no languages has those of the previous file."""
        settings = self.settings
        corpora_by_direction: dict[Direction, list[str | list[str]]] = {}
        direction = None
        for corpus in settings.memory or ():
            names = [corpus] if isinstance(corpus, str) else corpus
            arguments = list(map(parse_argument, names))
            if direction is None or arguments[0].source:
                direction = self._get_file_direction(arguments[0], "--memory")
            paths = [argument.value for argument in arguments]
            # `use_memory` pairs the two sides of a corpus in a flat list, as the command gives.
            corpora_by_direction.setdefault(direction, []).append(
                paths[0] if isinstance(corpus, str) else paths
            )
        for direction, corpora in corpora_by_direction.items():
            direction.translator.use_memory(corpora, settings.post_edits, settings.memory_encoding)

    def _get_file_direction(self, argument: Argument, flag: str) -> Direction:
        """Return the direction that a value of `flag` names, or else the server's only one."""
        if not argument.source and len(self.directions) != 1:
            raise TulkurError(f"name the languages of {flag}, as in en:de={argument.value}")
        return self.get_direction(argument.source, argument.target)


def _list_language_pairs(translator: Translator) -> list[tuple[Language, Language]]:
    """Return the pairs that the model's tasks and language tokens select, within --from, --to."""
    source, target = translator.languages
    prompt_format = translator.prompt.format
    tokens = prompt_format.language_tokens
    if prompt_format.tags_source:
        languages = [get_token_language(token, tokens) for token in tokens]
        all_pairs = product([source] if source else languages, [target] if target else languages)
        # The first direction is the default, and English is the likeliest source.
        return sorted(
            (pair for pair in all_pairs if len(set(pair)) > 1), key=lambda pair: pair[0] != "en"
        )
    task_pairs = [(task.source, task.target) for task in prompt_format.task_directions]
    pairs = [
        (model_source, model_target)
        for model_source, model_target in prompt_format.directions or task_pairs
        if (not source or model_source.has_same_base(source))
        and (not target or model_target.has_same_base(target))
    ]
    for token in () if prompt_format.directions else tokens:
        pairs.append((Language(source or UNDETERMINED), Language(token.strip("<>"))))
    return pairs


def _is_language_group(language: Language) -> bool:
    return language.is_valid and not language.is_individual


def _rank_source(source: Language, language: Language) -> int | None:
    """Return how well a model for `source` reads `language`: 0 is exact, None is not at all."""
    sources = list(map(Language, source.split("+")))  # OPUS-MT joins sources with +
    criteria = [
        language in sources,
        any(map(language.matches, sources)),
        any(map(language.has_same_base, sources)),
        _is_language_group(source),
    ]
    return criteria.index(True) if any(criteria) else None


def _rank_target(target: Language, language: Language) -> int | None:
    """Return how well a model for `target` writes `language`: 0 is exact, None is not at all."""
    criteria = [
        language == target,
        language.matches(target),
        language == language.base and language.has_same_base(target),
        target == UNDETERMINED,
    ]
    return criteria.index(True) if any(criteria) else None
