"""Drift: how far fine-tuning changed a model's translations of text outside its new domain."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, NamedTuple

from tulkur.errors import TulkurError
from tulkur.formats.corpus import Corpus
from tulkur.metrics.evaluate import evaluate
from tulkur.text.languages import Language
from tulkur.translation.translator import Translator

PIVOT_LANGUAGE = "en"
METRIC_LABELS: dict[Literal["bleu", "chrf"], str] = {"bleu": "BLEU", "chrf": "chrF"}


class GeneralText(NamedTuple):
    """Source sentences outside the domain, with reference translations if there are any."""

    name: str
    sources: list[str]
    references: list[str] | None = None


@dataclass(frozen=True)
class Drift:
    """The initial and the fine-tuned model on general text. The fields are stored in `run.json`."""

    text_name: str
    sentence_count: int
    changed_count: int  # sentences that the two models translate differently
    agreement: float  # the chrF of the new translations, with the initial ones as references
    scores_before: dict[str, float]  # by metric name; empty without references
    scores_after: dict[str, float]

    def __str__(self) -> str:
        description = f"Drift on {self.sentence_count:,} general sentences ({self.text_name}): "
        if self.scores_before:
            description += f"{format_score_changes(self.scores_before, self.scores_after)}; "
        return (
            f"{description}{self.changed_count:,} translations changed; "
            f"chrF {self.agreement:.1f} against the earlier translations."
        )


def format_score_changes(scores_before: dict[str, float], scores_after: dict[str, float]) -> str:
    """Return text such as `BLEU +6.1, chrF +4.0`."""
    return ", ".join(
        f"{label} {scores_after[name] - scores_before[name]:+.1f}"
        for name, label in METRIC_LABELS.items()
    )


def read_general_text(corpus: Corpus) -> GeneralText:
    """Return the non-empty sentences of a corpus that was opened with `text="both"`."""
    pairs = [pair for pair in corpus if pair.source.strip() and pair.target.strip()]
    if not pairs:
        raise TulkurError(f"--general {corpus.name} has no text")
    is_parallel = len(corpus.paths) == 2 or corpus.format is not None
    references = [pair.target.strip() for pair in pairs] if is_parallel else None
    return GeneralText(corpus.name, [pair.source.strip() for pair in pairs], references)


def _read_built_in_sentences(language: Language) -> list[str]:
    """Return the package's model-written sentences in `language`, which may be none."""
    for resource in files(__package__).joinpath("general_text").iterdir():
        if language.has_same_base(Language(resource.name.removesuffix(".txt"))):
            return resource.read_text("utf-8").splitlines()
    return []


def create_general_text(initial_translator: Translator, language: str | None) -> GeneralText | None:
    """Return built-in sentences in the source `language`, or None if there are none.

    A multilingual model gets them in any of its languages, by translating the English ones.
    """
    if not language:
        return None
    if sentences := _read_built_in_sentences(Language(language)):
        return GeneralText("built-in", sentences)
    try:
        pivot_translator = initial_translator.with_languages(PIVOT_LANGUAGE, language)
    except TulkurError:
        return None
    if pivot_translator.prompt.prefix == initial_translator.prompt.prefix:
        return None  # the model has one direction, and does not record its languages
    sentences = _read_built_in_sentences(Language(PIVOT_LANGUAGE))
    translations = pivot_translator.translate(sentences, warn=False)
    return GeneralText("built-in, translated from English", translations)


def compute_drift(
    text: GeneralText, translations_before: Sequence[str], translations_after: Sequence[str]
) -> Drift:
    """Compare the initial and the fine-tuned model's translations of `text.sources`."""

    def compute_scores(translations: Sequence[str]) -> dict[str, float]:
        if not text.references:
            return {}
        return {
            name: evaluate(name, translations, [text.references]).score for name in METRIC_LABELS
        }

    translation_pairs = zip(translations_before, translations_after, strict=True)
    return Drift(
        text_name=text.name,
        sentence_count=len(text.sources),
        changed_count=sum(1 for before, after in translation_pairs if before != after),
        agreement=evaluate("chrf", translations_after, [translations_before]).score,
        scores_before=compute_scores(translations_before),
        scores_after=compute_scores(translations_after),
    )
