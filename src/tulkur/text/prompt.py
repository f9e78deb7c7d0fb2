"""The directions that a model translates, and the source prefixes that select them."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tulkur.errors import TulkurError
from tulkur.text.language_tokens import (
    find_language_token,
    get_token_language,
    list_codes,
    suggest_languages,
)
from tulkur.text.languages import Language
from tulkur.text.tokenizer import Tokenizer, parse_language_tag

log = logging.getLogger(__name__)
# In a BPE vocabulary trained on lines that all start with `>>fr<<`, the delimiters are among
# this many first merges.
MAX_DELIMITER_MERGE_RANK = 128
MAX_DESCRIBED_LANGUAGES = 40  # with more, an error suggests the closest ones
_LANGUAGE_TOKEN = re.compile(r"\s*+(>>[\w-]{1,32}<<)\s*")
_TRANSLATION_TASK = re.compile(r"\s*+translate ([^:]{1,40}?) to ([^:]{1,40}):\s*", re.IGNORECASE)
_TRANSLATION_TASK_NAME = re.compile(r"translation_(\w+?)_to_(\w+)")


class Direction(NamedTuple):
    source: Language
    target: Language
    prefix: str


def split_language_token(line: str) -> tuple[str, str]:
    """Return the `>>fr<<` token that starts `line`, or "", and the text after it."""
    match = _LANGUAGE_TOKEN.match(line)
    return (match[1], line[match.end() :]) if match else ("", line)


@dataclass(frozen=True)
class PromptFormat:
    """How a model is told what to translate: by a language token, by a task, or not at all."""

    vocabulary: Tokenizer
    default_prefix: str
    source_language: Language | None
    target_language: Language | None
    language_tokens: tuple[str, ...]
    requires_language_token: bool
    has_unlisted_language_tokens: bool
    """The model was trained with language tokens, but they were not recorded."""
    task_template: str | None
    """T5's prefix, with the fields `source` and `target` for English names."""
    task_prefixes: Mapping[str, str]
    """The prefixes in a T5 config, by names such as `translation_en_to_de`."""
    tags_source: bool = False
    """Whether a prefix is two language tokens, the target's and then the source's, as for NLLB."""
    directions: tuple[tuple[Language, Language], ...] = ()
    """The only (source, target) pairs that the model translates, if it records them."""

    @classmethod
    def from_metadata(
        cls,
        metadata: Mapping[str, Any],
        vocabulary: Tokenizer,
        default_prefix: str,
        tags_source: bool = False,
    ) -> Self:
        """Build the format of a model from its metadata and its source vocabulary."""
        origin = metadata.get("origin", "")
        tokens = tuple(metadata.get("language_tokens", vocabulary.language_tokens))
        has_unlisted_tokens = (
            origin.startswith("Tulkur")
            and "language_tokens" not in metadata
            and not tokens
            and _has_frequent_token_delimiters(vocabulary)
        )
        # A model that Tulkur fine-tuned without recording this may have seen no token.
        requires_token = metadata.get("requires_language_token", not origin.startswith("Tulkur"))
        task_source, task_target = _parse_task(default_prefix)
        return cls(
            vocabulary=vocabulary,
            default_prefix=default_prefix,
            source_language=_to_language(metadata.get("source_language")) or task_source,
            target_language=_to_language(metadata.get("target_language")) or task_target,
            language_tokens=tokens,
            requires_language_token=bool(tokens) and (requires_token or tags_source),
            has_unlisted_language_tokens=has_unlisted_tokens,
            task_template=metadata.get("task"),
            task_prefixes=metadata.get("task_prefixes", {}),
            tags_source=tags_source,
            directions=tuple(
                (Language(source), Language(target))
                for source, target in metadata.get("directions", ())
            ),
        )

    @property
    def needs_languages(self) -> bool:
        """Whether the model cannot translate until a direction is chosen."""
        has_choice = self.requires_language_token and not self.default_prefix
        return bool(self.task_template) or self.tags_source or has_choice

    @property
    def task_directions(self) -> list[Direction]:
        """The translation tasks among `task_prefixes`."""
        return [
            Direction(Language(match[1]), Language(match[2]), prefix)
            for name, prefix in self.task_prefixes.items()
            if (match := _TRANSLATION_TASK_NAME.fullmatch(name))
        ]

    def describe_directions(self) -> str:
        """Return the directions as text, such as `en to de, fr`, or "" if they are unknown."""
        targets_by_source: dict[str, list[str]] = {}
        source: str = self.source_language or "any language"
        if self.directions:
            for source, target in self.directions:
                targets_by_source.setdefault(source, []).append(target)
        elif self.tags_source:
            return f"between {list_codes(self.language_tokens)}"
        elif self.language_tokens:
            targets = {token[2:-2] for token in self.language_tokens}
            if self.target_language and not self.requires_language_token:
                targets.add(self.target_language)
            targets_by_source[source] = list(targets)
        elif self.target_language and not self.has_unlisted_language_tokens:
            targets_by_source[source] = [self.target_language]
        elif self.source_language:
            targets_by_source[source] = ["an unknown language"]
        for direction in () if self.directions else self.task_directions:
            targets_by_source.setdefault(direction.source, []).append(direction.target)
        return "; ".join(
            f"{source} to {', '.join(sorted(targets))}"
            for source, targets in targets_by_source.items()
        )

    def find_language_token(self, code: str) -> str | None:
        """Return the token that is spelled as `code`, or else the closest one for its language."""
        return find_language_token(code, self.language_tokens)

    def format_prefix(self, source_language: str, target_language: str) -> str:
        """Return the prefix that selects a direction, whether or not `directions` lists it.

        Raises:
            TulkurError: If the model needs a language token that it lacks.
        """
        if self.task_template:
            return self.format_task(Language(source_language), Language(target_language))
        if self.tags_source:
            target_token = self.require_language_token(target_language)
            return f"{target_token} {self.require_language_token(source_language)} "
        if self.requires_language_token or self.find_language_token(target_language):
            return f"{self.require_language_token(target_language)} "
        return self.default_prefix

    def require_language_token(self, code: str) -> str:
        """Return the token for `code`, or raise TulkurError with the model's similar languages."""
        if token := self.find_language_token(code):
            return token
        raise TulkurError(
            f"the model has no language {code}; {suggest_languages(code, self.language_tokens)}"
        )

    def resolve(
        self,
        source_language: str | None = None,
        target_language: str | None = None,
        source_prefix: str | None = None,
    ) -> Prompt:
        """Return the prompt for the requested languages.

        An explicit `source_prefix` is used as it is, and no language is checked. With
        `tags_source`, it follows the two language tokens, unless it starts with them.

        Raises:
            TulkurError: If the model is known not to translate in this direction.
        """
        # A whole tag, such as __de__ or <2de>, stands for its code.
        source_language = parse_language_tag(source_language or "") or source_language
        target_language = parse_language_tag(target_language or "") or target_language
        source = _to_language(source_language)
        target = _to_language(target_language)
        if self.tags_source:
            return self._resolve_tag_pair(source_language, target_language, source_prefix)
        if source_prefix is not None:
            return self._build_prompt(source, target, source_prefix, is_complete=True)
        if self.directions:
            return self._resolve_recorded_direction(source, target)
        if self.task_template:
            return self._resolve_task(source, target)
        if source and not _can_read(self.source_language, source):
            raise self._build_direction_error(source, target)
        if target_language and self.has_unlisted_language_tokens:
            return self._build_prompt(source, target, f">>{target_language}<< ", is_complete=True)
        if target_language and (token := self.find_language_token(target_language)):
            return self._build_prompt(source, target, f"{token} ", is_complete=True)
        if target and (self.requires_language_token or not self._writes_by_default(target)):
            raise self._build_direction_error(source, target)
        prefix = self.default_prefix
        if not prefix and self.requires_language_token and len(self.language_tokens) == 1:
            prefix = f"{self.language_tokens[0]} "
        is_complete = bool(prefix) or not self.requires_language_token
        return self._build_prompt(source, target, prefix, is_complete)

    def format_task(self, source: Language, target: Language) -> str:
        """Return T5's prefix for a direction, whether or not the model was trained on it."""
        assert self.task_template is not None
        return self.task_template.format(source=source.english_name, target=target.english_name)

    def _writes_by_default(self, target: Language) -> bool:
        """Return whether `target` may be the output language when no token is added."""
        default = self.target_language
        if default is None:
            return not self.language_tokens
        # A bare code such as `zh` does not say which script the training data used.
        has_script = default != default.base and target != target.base
        if default.has_same_base(target):
            return not has_script or default.script == target.script
        if default.macrolanguage == target:
            return True
        return not default.is_individual and not self.language_tokens

    def _resolve_tag_pair(
        self, source_code: str | None, target_code: str | None, source_prefix: str | None
    ) -> Prompt:
        """Take each language from `source_prefix`, or else the request, or else the model."""
        default_target, default_source, text = _split_token_pair(self.default_prefix)
        if source_prefix is not None:
            prefix_target, prefix_source, text = _split_token_pair(source_prefix)
            source_code = prefix_source or source_code
            target_code = prefix_target or target_code
        codes = [
            source_code or default_source or self.source_language,
            target_code or default_target or self.target_language,
        ]
        source_token, target_token = (code and self.require_language_token(code) for code in codes)
        source = self._choose_language(source_code, source_token)
        target = self._choose_language(target_code, target_token)
        if source_token and target_token:
            prefix = f"{target_token} {source_token} {text}"
            return Prompt(self, source, target, prefix, True, source_token)
        return Prompt(self, source, target, "", False, source_token or "")

    def _choose_language(self, requested_code: str | None, token: str | None) -> Language | None:
        """Return the requested language, which may have a region, or else that of `token`."""
        if not token:
            return None
        if requested_code and token != f">>{requested_code}<<":
            return Language(requested_code)
        return get_token_language(token, self.language_tokens)

    def _resolve_recorded_direction(
        self, source: Language | None, target: Language | None
    ) -> Prompt:
        candidates = [
            (model_source, model_target)
            for model_source, model_target in self.directions
            if source is None or _can_read(model_source, source)
        ]
        if target:
            target_tokens = [f">>{model_target}<<" for _, model_target in candidates]
            token = find_language_token(target, target_tokens)
            candidates = [pair for pair in candidates if f">>{pair[1]}<<" == token]
        if not candidates:
            raise self._build_direction_error(source, target)
        sources, targets = map(set, zip(*candidates, strict=True))
        prefixes = {self.format_prefix(*pair) for pair in candidates}
        source = source or (sources.pop() if len(sources) == 1 else None)
        if len(prefixes) > 1:
            return Prompt(self, source, target, "", is_complete=False)
        return Prompt(self, source, target or targets.pop(), prefixes.pop(), is_complete=True)

    def _resolve_task(self, source: Language | None, target: Language | None) -> Prompt:
        directions = self.task_directions
        if not directions:
            return self._resolve_unlisted_task(source, target)
        candidates = [
            direction
            for direction in directions
            if (source is None or source.has_same_base(direction.source))
            and (target is None or target.has_same_base(direction.target))
        ]
        if not candidates:
            raise self._build_direction_error(source, target)
        if len(candidates) == 1:
            (direction,) = candidates
            source = source or direction.source
            target = target or direction.target
            return self._build_prompt(source, target, direction.prefix, is_complete=True)
        return self._build_prompt(source, target, "", is_complete=False)

    def _resolve_unlisted_task(self, source: Language | None, target: Language | None) -> Prompt:
        if source is None or target is None:
            log.warning("T5 needs its task: give --from and --to, unless each line starts with it.")
            return self._build_prompt(source, target, self.default_prefix, is_complete=True)
        for language in (source, target):
            if not _can_spell(self.vocabulary, language):
                raise TulkurError(
                    f"the model cannot translate {source} to {target}: its vocabulary lacks the "
                    f"letters of {language.english_name}"
                )
        prefix = self.format_task(source, target)
        return self._build_prompt(source, target, prefix, is_complete=True)

    def _build_prompt(
        self, source: Language | None, target: Language | None, prefix: str, is_complete: bool
    ) -> Prompt:
        """Fill in each language that was not requested from `prefix`, or else from the model."""
        token, _ = split_language_token(prefix)
        if token:
            target = target or Language(token[2:-2])
        elif prefix != self.default_prefix:
            task_source, task_target = _parse_task(prefix)
            source = source or task_source
            target = target or task_target
        if is_complete and not self.has_unlisted_language_tokens:
            target = target or self.target_language
        return Prompt(self, source or self.source_language, target, prefix, is_complete)

    def _build_direction_error(
        self, source: Language | None, target: Language | None
    ) -> TulkurError:
        requested = [f"from {source}" if source else "", f"to {target}" if target else ""]
        message = (
            f"the model does not translate {' '.join(filter(None, requested))}; "
            f"it translates {self.describe_directions()}"
        )
        if target and len(self.language_tokens) > MAX_DESCRIBED_LANGUAGES and not self.directions:
            message = f"{message.partition(';')[0]}; "
            message += suggest_languages(target, self.language_tokens)
        if self.task_template and source and target:
            prefix = self.format_task(source, target)
            message += f". If it was fine-tuned for this direction, give --source-prefix {prefix!r}"
        return TulkurError(message)


@dataclass(frozen=True)
class Prompt:
    """The prefix and languages with which one translator uses a model."""

    format: PromptFormat
    source_language: Language | None
    target_language: Language | None
    prefix: str
    is_complete: bool
    """False if the model has several directions and none was chosen, so each line must choose."""
    source_token: str = ""
    """With `tags_source`, the source language's token, if that language is known."""

    def split_line(self, line: str, require_direction: bool = True) -> tuple[str, str]:
        """Return the text of `line` and the prefix for each of its sentences.

        A language token at the start of the line replaces `prefix`. So does a task, if `prefix`
        is empty.

        Raises:
            TulkurError: If the model lacks the line's token, or if `require_direction` is true
                and neither the line nor the prompt selects one of several directions.
        """
        if self.format.tags_source:
            return self._split_tagged_line(line)
        if self.format.language_tokens or self.format.has_unlisted_language_tokens:
            token, text = split_language_token(line)
            if token:
                return text, f"{self._resolve_line_token(token)} "
        if self.format.task_template and not self.prefix:
            if task := _TRANSLATION_TASK.match(line):
                return line[task.end() :], f"{task[0].strip()} "
            if line.startswith(tuple(self.format.task_prefixes.values())):
                return line, ""
        if (require_direction or self.format.directions) and not self.is_complete and line.strip():
            flags = "--from and --to" if self.target_language else "--to"
            raise TulkurError(
                f"the model has several directions ({self.format.describe_directions()}); "
                f"choose one with {flags}, or give --source-prefix"
            )
        return line, self.prefix

    def _split_tagged_line(self, line: str) -> tuple[str, str]:
        """A line may start with the target's token, or with that and the source's."""
        prompt_format = self.format
        target_code, source_code, text = _split_token_pair(line)
        source_token = self.source_token
        if source_code:
            source_token = prompt_format.require_language_token(source_code)
        if target_code and source_token:
            return text, f"{prompt_format.require_language_token(target_code)} {source_token} "
        if self.is_complete:
            return line, self.prefix
        if not line.strip():  # it is never translated, but a pair with it may be scored
            return line, f"{prompt_format.language_tokens[0]} " * 2
        flags = [] if source_token else ["--from"]
        if not (target_code or self.target_language):
            flags.append("--to")
        raise TulkurError(
            f"the model needs {' and '.join(flags)}; its languages are "
            f"{list_codes(prompt_format.language_tokens)}"
        )

    def _resolve_line_token(self, token: str) -> str:
        if self.format.has_unlisted_language_tokens:
            return token
        if model_token := self.format.find_language_token(token[2:-2]):
            return model_token
        raise TulkurError(
            f"the model has no {token} token; it translates {self.format.describe_directions()}"
        )


def _split_token_pair(text: str) -> tuple[str, str, str]:
    """Return the codes of up to two leading language tokens, or "" for each, and the rest."""
    first_token, text = split_language_token(text)
    second_token, text = split_language_token(text)
    return first_token[2:-2], second_token[2:-2], text


def _to_language(code: str | None) -> Language | None:
    return Language(code) if code else None


def _parse_task(prefix: str) -> tuple[Language | None, Language | None]:
    """Return the languages that a prefix such as `translate English to German: ` names."""
    task = _TRANSLATION_TASK.fullmatch(prefix)
    return (Language(task[1]), Language(task[2])) if task else (None, None)


def _can_read(model_source: Language | None, source: Language) -> bool:
    if model_source is None:
        return True
    for language in map(Language, model_source.split("+")):  # OPUS-MT joins sources with +
        if language.has_same_base(source) or language.macrolanguage == source.base:
            return True
        if source.macrolanguage == language.base or not language.is_individual:
            return True
    return False


def _can_spell(vocabulary: Tokenizer, language: Language) -> bool:
    """Return whether `vocabulary` has the letters of the language's name for itself."""
    from babel import Locale, UnknownLocaleError

    try:
        native_name = Locale(language.base).language_name or ""
    except UnknownLocaleError, ValueError:
        return True
    return vocabulary.unk_id not in vocabulary.encode(native_name)


def _has_frequent_token_delimiters(vocabulary: Tokenizer) -> bool:
    pieces = vocabulary.tokens
    if "<0xFF>" not in pieces:
        return False
    first_merge_index = pieces.index("<0xFF>") + 1  # the merges follow the byte pieces
    first_merges = pieces[first_merge_index : first_merge_index + MAX_DELIMITER_MERGE_RANK]
    return "▁>>" in first_merges and "<<" in first_merges
