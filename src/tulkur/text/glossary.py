"""Terms that a translation must use, and where a sentence has them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tulkur.errors import TulkurError
from tulkur.text.morphology import Morphology, get_morphology
from tulkur.text.term_matching import Term, TermKey, split_term, split_tokens

MAX_ACRONYM_LENGTH = 4
MAX_GUESSED_ENDING_LENGTH = 2  # of a source word that no dictionary has
MIN_GUESSED_STEM_LENGTH = 6
MIN_PLURAL_STEM_LENGTH = 2


class _Match(NamedTuple):
    """An entry at one position of a sentence."""

    token_count: int
    is_exact: bool  # and not inflected
    targets: list[str]
    is_recased: bool = False  # the entry has a capital that the sentence lacks


class _Index(NamedTuple):
    """The entries by the lower-case words or lemmas of one source language."""

    targets: dict[TermKey, list[str]]
    prefixes: set[TermKey]


class Glossary:
    """Terms match as whole words or their inflected forms, the longest first.

    They match in any case, unless they are acronyms.
    """

    def __init__(
        self,
        entries: Iterable[Sequence[str]],
        name: str = "the glossary",
        fallback: Glossary | None = None,
    ) -> None:
        """`fallback` supplies the terms that `entries` lacks. `name` appears in errors."""
        self.fallback = fallback
        self.exact: dict[TermKey, list[str]] = {}
        self._indexes: dict[str | None, _Index] = {}
        for entry in entries:
            source, target = (" ".join(side.split()) for side in entry[:2])
            if bool(source) != bool(target):
                raise TulkurError(
                    f"{name}: {source or target!r} has only one side. Give both; for a term that "
                    "stays as it is, write it twice."
                )
            if key := split_term(source):
                self.exact.setdefault(key, []).append(target)

    def find(
        self, text: str, source_language: str | None = None, target_language: str | None = None
    ) -> Iterator[Term]:
        """Yield the terms of `text` from left to right, without overlaps.

        Words in code, and those used as another part of speech than their translation's, are
        skipped. The languages are base codes.
        """
        from tulkur.text.term_usage import is_in_code, select_targets  # its patterns compile slowly

        source = get_morphology(source_language)
        target = get_morphology(target_language)
        tokens = split_tokens(text)
        words = tuple(token.text for token in tokens)
        index = 0
        while index < len(tokens):
            match = self._match(words, index, source)
            if not match:
                index += 1
                continue
            start = tokens[index].start
            index += match.token_count
            end = tokens[index - 1].end
            term = Term(start, end, match.targets, is_inflected=not match.is_exact)
            if match.is_recased:
                term = term._replace(targets=[_decapitalize(form, target) for form in term.targets])
            targets = select_targets(text, term, source, target)
            if targets and not is_in_code(text, start, end):
                yield term._replace(targets=targets)

    def _match(self, words: TermKey, start: int, morphology: Morphology) -> _Match | None:
        """Return the best entry of this glossary or its fallback at `words[start]`."""
        index = self._get_index(morphology)
        matches = []
        keys: list[TermKey] = [()]
        for end in range(start + 1, len(words) + 1):
            lemmas = _list_source_lemmas(words[end - 1], morphology)
            keys = [(*key, lemma) for key in keys for lemma in lemmas]
            keys = [key for key in keys if key in index.prefixes]
            if not keys:
                break
            spelling = words[start:end]
            singular = (*spelling[:-1], spelling[-1].removesuffix("s"))
            if spelling in self.exact:
                matches.append(_Match(len(spelling), True, self.exact[spelling]))
            elif entry_keys := [key for key in keys if key in index.targets]:
                for key in entry_keys:
                    is_exact = key == _lowercase(spelling)
                    is_recased = spelling[0].islower() and key not in self.exact
                    matches.append(_Match(len(key), is_exact, index.targets[key], is_recased))
            elif singular in self.exact:  # an acronym
                matches.append(_Match(len(spelling), False, self.exact[singular]))
        if self.fallback and (match := self.fallback._match(words, start, morphology)):
            matches.append(match)
        # `windows` is the plural of the entry `window`, and not the entry `Windows`.
        plural_lengths = {
            match.token_count for match in matches if not (match.is_exact or match.is_recased)
        }
        matches = [
            match
            for match in matches
            if not (match.is_recased and match.token_count in plural_lengths)
        ]
        return max(matches, key=lambda match: (match.token_count, match.is_exact), default=None)

    def _get_index(self, morphology: Morphology) -> _Index:
        if morphology.language not in self._indexes:
            self._indexes[morphology.language] = self._build_index(morphology)
        return self._indexes[morphology.language]

    def _build_index(self, morphology: Morphology) -> _Index:
        index = _Index({}, set())
        for spelling, targets in self.exact.items():
            keys = [_lowercase(spelling)]
            if len(spelling) > 1:  # a phrase has words that agree with its head
                keys.append(tuple(morphology.find_lemmas(word)[-1] for word in spelling))
            source = "".join(spelling)
            is_acronym = source.isupper() and len(source) <= MAX_ACRONYM_LENGTH
            for key in dict.fromkeys(keys):
                index.prefixes.update(key[:length] for length in range(1, len(key) + 1))
                if not is_acronym:
                    index.targets.setdefault(key, []).extend(targets)
        return index


def _lowercase(key: TermKey) -> TermKey:
    return tuple(map(str.lower, key))


def _list_source_lemmas(word: str, morphology: Morphology) -> Sequence[str]:
    """Return `word` and its lemmas in lower case. A guess is cautious, since it forces a term."""
    lemmas = morphology.find_lemmas(word)
    if not word.isalpha() or (morphology.is_known(word) and not word[:-1].isupper()):
        return lemmas
    lowercase = lemmas[0]
    stems = [lowercase[:-length] for length in range(1, MAX_GUESSED_ENDING_LENGTH + 1)]
    min_length = MIN_PLURAL_STEM_LENGTH if morphology.language == "ko" else MIN_GUESSED_STEM_LENGTH
    stems = [stem for stem in stems if len(stem) >= min_length]
    if lowercase.endswith("s") and len(lowercase) > MIN_PLURAL_STEM_LENGTH:
        stems.append(lowercase[:-1])
    return list(dict.fromkeys((*lemmas, *stems)))


def _decapitalize(target: str, morphology: Morphology) -> str:
    """Return a common word in lower case, for a glossary that starts each entry with a capital."""
    word = target.partition(" ")[0]
    if morphology.capitalizes_nouns:
        is_common = word == target and morphology.is_verb(word.lower())
    else:
        is_common = len(morphology.list_forms(word.lower())) > 1
    return target[0].lower() + target[1:] if word.istitle() and is_common else target
