"""Opening the corpora of a run, and determining the languages of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus, CorpusFiles
from tulkur.text.languages import Language
from tulkur.text.prompt import PromptFormat, split_language_token
from tulkur.training.multilingual_settings import DETECT_LANGUAGES, split_language_pair
from tulkur.training.settings import TrainingSettings
from tulkur.utils.lines import PathLike

TAG_SAMPLE_PAIRS = 100  # the pairs at the start of a corpus that are checked for `>>fr<<`


class LanguagePair(NamedTuple):
    """A translation direction."""

    source: Language
    target: Language

    def __str__(self) -> str:
        return f"{self.source}:{self.target}"

    def reverse(self) -> LanguagePair:
        """Return the opposite direction."""
        return LanguagePair(self.target, self.source)


class DirectedCorpus(NamedTuple):
    """A corpus as it is read for one direction."""

    corpus: Corpus
    corpus_index: int  # into the values of `mix` and `data_weights`
    direction: LanguagePair | None = None  # None unless the run has several directions

    def reverse(self) -> DirectedCorpus:
        """Return the same corpus with its sides exchanged."""
        assert self.direction
        return DirectedCorpus(self.corpus.swap_sides(), self.corpus_index, self.direction.reverse())


@dataclass(frozen=True)
class RunCorpora:
    """The data of one run. Each element of `training` becomes a shard."""

    training: list[DirectedCorpus]
    validation: list[DirectedCorpus]
    languages: tuple[str, str] | None = None
    """The languages of a run with one direction, if they are known before its corpus is read."""

    @property
    def directions(self) -> list[LanguagePair]:
        """The directions of a multilingual run, or else an empty list."""
        return list(dict.fromkeys(filter(None, (entry.direction for entry in self.training))))


def list_corpus_paths(entries: Sequence[DirectedCorpus]) -> list[list[PathLike]]:
    """Return the files of each corpus once, although it may be read in both directions."""
    return list({entry.corpus_index: entry.corpus.paths for entry in entries}.values())


def open_corpora(
    training_files: Sequence[CorpusFiles],
    validation_files: Sequence[CorpusFiles],
    pretrained_model: Model | None,
    settings: TrainingSettings,
) -> RunCorpora:
    """Open the corpora. If their languages differ, assign a direction to each.

    Raises:
        TulkurError: If an option does not have one value per corpus, or if a multilingual run has
            a corpus whose languages are unknown.
    """
    _check_value_counts(len(training_files), len(validation_files), settings)
    is_monolingual = settings.language_model
    if pretrained_model:
        is_monolingual = pretrained_model.config.is_language_model
    text_side: Literal["target"] | None = "target" if is_monolingual else None
    training_languages = _parse_languages(settings.corpus_langs, len(training_files), settings)
    training = [
        Corpus(
            files,
            settings.replace(langs=training_languages[index]),
            text="target" if settings.noise and index == 0 else text_side,
        )
        for index, files in enumerate(training_files)
    ]
    shared_languages = training_languages[0] if len(set(training_languages)) == 1 else None
    validation_languages = _parse_languages(settings.valid_langs, len(validation_files), settings)
    validation = [
        Corpus(files, settings.replace(langs=languages or shared_languages), text=text_side)
        for files, languages in zip(validation_files, validation_languages, strict=True)
    ]
    if directions := _find_corpus_directions(training, settings):
        return _assign_directions(training, directions, validation, settings.both_directions)
    languages = next(filter(None, training_languages), None)
    if pretrained_model and not languages:
        languages = _detect_prompt_languages(training, pretrained_model.prompt_format)
    return RunCorpora(
        [DirectedCorpus(corpus, index) for index, corpus in enumerate(training)],
        [DirectedCorpus(corpus, index) for index, corpus in enumerate(validation)],
        languages,
    )


def _check_value_counts(
    training_count: int, validation_count: int, settings: TrainingSettings
) -> None:
    for flag, values, corpus_count in (
        ("--mix", settings.mix, training_count),
        ("--data-weights", settings.data_weights, training_count),
        ("--corpus-langs", settings.corpus_langs, training_count),
        ("--valid-langs", settings.valid_langs, validation_count),
    ):
        if values and len(values) != corpus_count:
            raise TulkurError(f"{flag} has {len(values)} values for {corpus_count} corpora")


def _parse_languages(
    values: Sequence[str] | None, corpus_count: int, settings: TrainingSettings
) -> list[tuple[str, str] | None]:
    """Return the languages that `values` or else `settings.langs` specifies for each corpus."""
    return [
        settings.langs if value == DETECT_LANGUAGES else split_language_pair(value)
        for value in values or [DETECT_LANGUAGES] * corpus_count
    ]


def _find_direction(corpus: Corpus) -> LanguagePair | None:
    codes = corpus.settings.langs or corpus.detect_languages()
    return LanguagePair(*map(Language, codes)) if codes else None


def _find_corpus_directions(
    corpora: Sequence[Corpus], settings: TrainingSettings
) -> list[LanguagePair]:
    """Return the direction of each corpus if the run is multilingual, or else an empty list."""
    if len(corpora) == 1 and not settings.both_directions:
        return []
    if settings.langs and not settings.corpus_langs:
        _check_suffixes_agree(corpora, settings)
    directions = list(map(_find_direction, corpora))
    if len(set(directions) - {None}) < 2 and not settings.both_directions:
        return []
    if conflict := _find_prefix_conflict(corpora, settings):
        if settings.both_directions or settings.corpus_langs:
            flag = "--both-directions" if settings.both_directions else "--corpus-langs"
            raise TulkurError(f"{flag} cannot add directions, because {conflict}")
        return []
    for corpus, direction in zip(corpora, directions, strict=True):
        if direction is None:
            raise _build_unknown_languages_error(corpus, "--corpus-langs")
        if settings.both_directions and direction.source == direction.target:
            raise TulkurError(f"--both-directions needs two languages, but got {direction}")
    return list(filter(None, directions))


def _check_suffixes_agree(corpora: Sequence[Corpus], settings: TrainingSettings) -> None:
    """Raise `TulkurError` if `langs` would give one direction to files of several."""
    suffix_pairs = {corpus.detect_languages() for corpus in corpora if len(corpus.paths) == 2}
    names = sorted(":".join(codes) for codes in suffix_pairs if codes)
    if len(names) > 1 and not _find_prefix_conflict(corpora, settings):
        raise TulkurError(
            f"--langs applies to every corpus, but their suffixes are {' and '.join(names)}. "
            "Leave it out, or name the languages of each corpus with --corpus-langs."
        )


def _detect_prompt_languages(
    corpora: Sequence[Corpus], prompt_format: PromptFormat
) -> tuple[str, str] | None:
    """Return the languages of `corpora`, if a pretrained model needs them to select a direction."""
    has_directions = prompt_format.language_tokens or prompt_format.task_template
    if not has_directions or _find_corpus_conflict(corpora):
        return None
    return next(filter(None, map(Corpus.detect_languages, corpora)), None)


def _find_prefix_conflict(corpora: Sequence[Corpus], settings: TrainingSettings) -> str | None:
    """Return why the sources cannot get a prefix that depends on their languages, or None."""
    if settings.source_prefix is not None:
        return "--source-prefix applies to every corpus"
    return _find_corpus_conflict(corpora)


def _find_corpus_conflict(corpora: Sequence[Corpus]) -> str | None:
    for corpus in corpora:
        if corpus.text:
            return f"{corpus.name} is read as monolingual text"
        sources = [pair.source for pair in islice(corpus, TAG_SAMPLE_PAIRS) if pair.source]
        tagged_sources = [source for source in sources if split_language_token(source)[0]]
        if 2 * len(tagged_sources) > len(sources):
            return f"the lines of {corpus.name} already start with a language token"
    return None


def _assign_directions(
    training: Sequence[Corpus],
    directions: Sequence[LanguagePair],
    validation: Sequence[Corpus],
    both_directions: bool,
) -> RunCorpora:
    """Use each validation corpus for each trained direction between its two languages."""
    entries = [
        DirectedCorpus(corpus, index, directions[index]) for index, corpus in enumerate(training)
    ]
    if both_directions:
        entries += [entry.reverse() for entry in entries]
    corpora = RunCorpora(entries, [])
    trained_directions = corpora.directions
    for index, corpus in enumerate(validation):
        direction = _find_direction(corpus)
        if direction is None and len(set(directions)) > 1:
            raise _build_unknown_languages_error(corpus, "--valid-langs")
        direction = direction or directions[0]
        matches = [
            DirectedCorpus(sides, index, trained_direction)
            for sides, languages in (
                (corpus, direction),
                (corpus.swap_sides(), direction.reverse()),
            )
            if (trained_direction := _match_direction(languages, trained_directions))
            if not sides.is_swapped or languages != direction
        ]
        if not matches:
            raise TulkurError(
                f"the validation corpus {corpus.name} is {direction}, which is not one of the "
                f"trained directions {', '.join(map(str, trained_directions))}; see --valid-langs"
            )
        corpora.validation.extend(matches)
    return corpora


def _match_direction(
    direction: LanguagePair, candidates: Sequence[LanguagePair]
) -> LanguagePair | None:
    """Return `direction` if it is a candidate, or else the only one that differs just in region."""
    if direction in candidates:
        return direction
    matches = [
        pair for pair in candidates if all(map(Language.matches, direction, pair, strict=True))
    ]
    return matches[0] if len(matches) == 1 else None


def _build_unknown_languages_error(corpus: Corpus, flag: str) -> TulkurError:
    return TulkurError(
        f"the languages of {corpus.name} are unknown, and the run has several directions. Use "
        f"file suffixes such as .en and .de, or give {flag} with a pair such as en:de per corpus."
    )
