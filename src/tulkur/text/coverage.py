"""Finds the text that a model's tokenizers cannot reproduce, so that it can bypass the model."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache

import regex

from tulkur.text.masked_spans import MaskedSpan, SpanRole
from tulkur.text.scripts import SIGNS, UNSPACED_CHARACTERS
from tulkur.text.tokenizer import Tokenizer

MIN_NATIVE_TOKEN_COUNT = 100
MIN_NATIVE_TOKEN_FRACTION = 0.1
MIN_SUBSTITUTE_LENGTH = 3  # a shorter word would match unrelated words of the translation

# In Thai and Khmer, a zero-width space separates words.
_BREAK_HINT = regex.compile(rf"[\xad\u2060\ufeff]|\u200b(?![{UNSPACED_CHARACTERS}])")
_SIGN = regex.compile(f"[{SIGNS}]", regex.VERSION1)
_TYPOGRAPHIC_PUNCTUATION = regex.compile(r"[\p{Pi}\p{Pf}\p{Pd}„‚ʼ´…]")
_CHUNK = regex.compile(rf"(?P<unspaced>[{UNSPACED_CHARACTERS}]+)|[^\s{UNSPACED_CHARACTERS}]+")
_LETTERS = regex.compile(r"[\p{L}\p{M}\u200c\u200d]+")
_LATIN_WORD = regex.compile(r"[\p{Latin}\p{M}]+")
_DECORATION = regex.compile(r"[[\p{So}\p{C}\ufe0f]--[°\u200c\u200d]]+", regex.VERSION1)
_EDGE = r"""[\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Terminal_Punctuation}"'¿¡*†‡•…]"""
_LEADING_EDGE = regex.compile(rf"(?:{_EDGE}|<(?=\p{{L}}))*")
_TRAILING_EDGE = regex.compile(rf"(?r)(?:{_EDGE}|(?<=\p{{L}})>)*")
_NUMBER = regex.compile(r"[^\p{L}\p{N}]*+\p{N}\P{L}*+")
_NUMBER_AFTER_SIGN = regex.compile(r"[\p{Sm}\p{Sc}§]{1,2}\s[-−]?\d+(?:[.,]\d+)*(?![\w%])")
_INFIX_SIGN = regex.compile(r"(?<=[^\s.!?:] )\S+ \S")
_NAME_SEPARATOR = regex.compile(r"[ \xa0\p{Pd},·]{0,2}")


def remove_break_hints(text: str) -> str:
    """Delete soft hyphens and other invisible characters that only guide line breaking."""
    return text if text.isascii() else _BREAK_HINT.sub("", text)


class TokenizerCoverage:
    """Derives from a model's source and target tokenizers what must be masked in its input.

    A character is covered if it survives encoding and decoding. A sign must also survive the
    target tokenizer. Byte fallback covers only ASCII and the vocabulary's native scripts, since a
    model does not copy bytes that it has rarely seen.
    """

    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self.source = source
        self.target = target
        self._covered_characters: set[str] = set()
        self._replacements: dict[int, str] = {}
        self._is_covered = lru_cache(1 << 16)(self._check_character)

    def covers(self, text: str) -> bool:
        """Return True if `text` is known to need neither `find_spans` nor `normalize`."""
        return self._covered_characters.issuperset(text)

    def normalize(self, text: str) -> str:
        """Compose accents, and replace uncovered quotation marks, dashes and ASCII capitals."""
        if self.covers(text) or self.source.placeholder_style == "pretokenized":
            return text
        if not all(map(self._is_covered, set(text))):
            text = unicodedata.normalize("NFC", text)
        return text.translate(self._replacements)

    def find_spans(self, line: str) -> list[MaskedSpan]:
        """Return spans, in order, that contain every uncovered character of `line`."""
        if self.source.placeholder_style == "pretokenized":
            return self._find_unknown_words(line)
        uncovered = {character for character in set(line) if not self._is_covered(character)}
        if not uncovered:
            return []
        spans: list[MaskedSpan] = []
        for chunk in _CHUNK.finditer(line):
            if uncovered.isdisjoint(chunk[0]) or (spans and chunk.start() < spans[-1].end):
                continue
            if chunk["unspaced"]:
                spans += self._mask_runs(line, chunk.start(), chunk.end(), "word")
            else:
                spans += self._mask_chunk(line, *chunk.span())
        return _merge_foreign_words(line, spans)

    def is_native_word(self, text: str) -> bool:
        """Return whether `text` starts in a non-Latin script that the model was trained on."""
        script = _get_script(text[0])
        return text[0].isalpha() and script != "LATIN" and script in self._native_scripts

    @cached_property
    def _native_scripts(self) -> set[str]:
        counts = Counter[str]()
        for letter, count in self.source.final_letter_counts.items():
            counts[_get_script(letter)] += count
        min_count = min(MIN_NATIVE_TOKEN_COUNT, MIN_NATIVE_TOKEN_FRACTION * counts.total())
        return {script for script, count in counts.items() if count >= min_count}

    def _check_character(self, character: str) -> bool:
        if character.isspace() or self._survives(character):
            self._covered_characters.add(character)
            return True
        replacement = ""
        if character.isascii():
            replacement = character.lower()  # for a model that was trained on lower case
        elif _TYPOGRAPHIC_PUNCTUATION.match(character):
            from anyascii import anyascii

            replacement = anyascii(character)
        if replacement and all(map(self._survives, replacement)):
            self._replacements[ord(character)] = replacement
            return True
        return False

    def _survives(self, character: str) -> bool:
        category = unicodedata.category(character)
        if category == "Cc":
            return False
        tokenizers = [self.source, self.target] if _SIGN.match(character) else [self.source]
        for tokenizer in tokenizers:
            ids = tokenizer.encode(character)
            if tokenizer.unk_id in ids or not _is_equivalent(character, tokenizer.decode(ids)):
                return False
            # Byte-level BPE merges the bytes of a frequent character, such as “, in part.
            byte_ids = [index for index in ids if tokenizer.tokens[index].startswith("<0x")]
            is_frequent = category.startswith("P") and len(byte_ids) < len(character.encode())
            uses_bytes = byte_ids and not is_frequent
            if uses_bytes and not character.isascii() and not self.is_native_word(character):
                return False
        return True

    def _has_uncovered(self, text: str) -> bool:
        return not all(map(self._is_covered, unicodedata.normalize("NFC", text)))

    def _find_unknown_words(self, line: str) -> list[MaskedSpan]:
        """A word-level vocabulary covers whole words, not characters."""
        if not self.source.has_unknown_tokens(line):
            return []
        words = (
            word for word in regex.finditer(r"\S+", line) if self.source.has_unknown_tokens(word[0])
        )
        return [MaskedSpan(word.start(), word.end(), "word", word[0]) for word in words]

    def _mask_runs(self, line: str, start: int, end: int, role: SpanRole) -> Iterator[MaskedSpan]:
        """Yield each run of uncovered characters in a range as a span."""
        flags = "".join(
            "." if self._is_covered(character) else "x" for character in line[start:end]
        )
        for run in regex.finditer("x+", flags):
            run_start = start + run.start()
            run_end = start + run.end()
            text = line[run_start:run_end]
            has_word = any(map(str.isalnum, text))
            yield MaskedSpan(run_start, run_end, role if has_word else "standalone", text)

    def _mask_chunk(self, line: str, start: int, end: int) -> Iterator[MaskedSpan]:
        """Yield the spans of a run of non-space characters."""
        # Brackets, quotation marks and pictographs are not part of the word beside them.
        decorations = [
            match
            for match in _DECORATION.finditer(line, start, end)
            if self._has_uncovered(match[0])
        ]
        for decoration in (*decorations, None):
            token_end = decoration.start() if decoration else end
            core_start = start + len(_LEADING_EDGE.match(line, start, token_end)[0])
            core_end = token_end - len(_TRAILING_EDGE.match(line, core_start, token_end)[0])
            yield from self._mask_runs(line, start, core_start, "standalone")
            if self._has_uncovered(line[core_start:core_end]):
                yield from self._mask_token(line, core_start, core_end, core_end == end)
            yield from self._mask_runs(line, core_end, token_end, "standalone")
            if decoration:
                yield MaskedSpan(decoration.start(), decoration.end(), "standalone", decoration[0])
                start = decoration.end()

    def _mask_token(
        self, line: str, start: int, end: int, ends_chunk: bool
    ) -> Iterator[MaskedSpan]:
        """Yield the spans of a word, number, sign, path or formula with an uncovered character."""
        text = line[start:end]
        if _NUMBER.fullmatch(text):
            yield MaskedSpan(start, end, "substitute", text)
        elif not any(map(str.isalnum, text)):
            if ends_chunk and (number := _NUMBER_AFTER_SIGN.match(line, start)):
                yield MaskedSpan(number.start(), number.end(), "substitute", number[0])
            else:
                is_infix = _INFIX_SIGN.match(line, start)
                yield MaskedSpan(start, end, "word" if is_infix else "standalone", text)
        elif self._has_uncovered(_LETTERS.sub("", text)):
            yield MaskedSpan(start, end, "word", text)
        else:
            for word in _LETTERS.finditer(line, start, end):
                if self._has_uncovered(word[0]):
                    spelling = self._transliterate(word[0])
                    role: SpanRole = "substitute" if spelling else "word"
                    yield MaskedSpan(word.start(), word.end(), role, word[0], spelling)

    def _transliterate(self, word: str) -> str:
        """Return a Latin word without its uncovered accents, or "" if it has no such spelling."""
        from anyascii import anyascii

        if len(word) < MIN_SUBSTITUTE_LENGTH or not _LATIN_WORD.fullmatch(word):
            return ""
        letters = unicodedata.normalize("NFC", word)
        spelling = "".join(
            letter if self._is_covered(letter) else anyascii(letter) for letter in letters
        )
        return spelling if spelling.isalpha() and not self._has_uncovered(spelling) else ""


def _get_script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def _is_equivalent(character: str, decoded: str) -> bool:
    """Return whether a tokenizer's normalization of `character` keeps its meaning."""
    if decoded == character:
        return True
    category = unicodedata.category(character)
    if character in "\u200c\u200d":  # a joiner only affects how letters are drawn
        return not decoded
    if decoded != unicodedata.normalize("NFKC", character):
        return False
    is_width_variant = unicodedata.decomposition(character).startswith(("<wide>", "<narrow>"))
    return is_width_variant or category[0] in "LM" or (category[0] == "P" and decoded.isascii())


def _merge_foreign_words(line: str, spans: list[MaskedSpan]) -> list[MaskedSpan]:
    """Join the words of a name or quotation in another script, which must stay together."""
    merged: list[MaskedSpan] = []
    for span in spans:
        start = span.start
        follows_word = merged and span.role == merged[-1].role == "word"
        if follows_word and _NAME_SEPARATOR.fullmatch(line, merged[-1].end, start):
            start = merged.pop().start
        merged.append(span._replace(start=start))
    return [span._replace(text=line[span.start : span.end]) for span in merged]
