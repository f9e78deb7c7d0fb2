"""How often a tag pair wraps exactly the right words with t5-small, without and with an encoder.

The weights were fitted on other text: EUR-Lex, software documentation and TED's odd lines.
"""

import random
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from common import LABSE, MINILM, T5, print_result, read_data_lines, run_tasks, write_lines
from fidelity import INNERMOST_PAIR, TAG

import tulkur

ENCODERS = {"no_encoder": None, "labse": LABSE, "minilm": MINILM}
MAX_PHRASE_LENGTH = 4


def load_translator(target_language, encoder, **options):
    return tulkur.Translator(
        T5,
        source_language="en",
        target_language=target_language,
        encoder=encoder,
        beam=1,
        **options,
    )


def count_exact_pairs(references, outputs):
    """Count the tagged phrases of `references` that are in `outputs`, and those with their tags."""
    phrase_count = 0
    exact_count = 0
    for reference, output in zip(references, outputs, strict=True):
        for match in INNERMOST_PAIR.finditer(reference):
            if re.search(rf"(?<!\w){re.escape(match[3])}(?!\w)", TAG.sub("", output)):
                phrase_count += 1
                if match[0] in output:
                    exact_count += 1
    return phrase_count, exact_count


def report_placement(name, target_language, sources, references, **options):
    percentages = {}
    for label, encoder in ENCODERS.items():
        translator = load_translator(target_language, encoder, **options)
        outputs = translator.translate(sources, warn=False)
        phrase_count, exact_count = count_exact_pairs(references, outputs)
        percentages[label] = 100 * exact_count / phrase_count
    print_result(name, phrases=phrase_count, **percentages)


def report_placement_in_references(name, target_language, sources, references):
    """Place the tags in the references, which a translation memory returns without their tags."""
    with TemporaryDirectory() as directory:
        memory = tuple(
            write_lines(
                Path(directory, f"memory.{language}"), (TAG.sub("", line) for line in lines)
            )
            for language, lines in (("en", sources), (target_language, references))
        )
        report_placement(name, target_language, sources, references, memory=[memory])


def choose_phrase(source_words, target_words, relations, generator):
    """Return the word ranges of a random phrase pair that no link leaves, or None."""
    links = []
    for relation in relations.split():
        source_indices, target_indices = (
            re.findall(r"\d+", side) for side in relation.split(":")[:2]
        )
        links += [(int(i), int(j)) for i in source_indices for j in target_indices]
    linked_indices = {i for i, _ in links}
    candidates = []
    for start in sorted(linked_indices):
        for last in sorted(linked_indices.intersection(range(start, start + MAX_PHRASE_LENGTH))):
            partners = [j for i, j in links if start <= i <= last]
            source_range = slice(start, last + 1)
            target_range = slice(min(partners), max(partners) + 1)
            is_closed = all(
                start <= i <= last for i, j in links if min(partners) <= j <= max(partners)
            )
            words = source_words[source_range] + target_words[target_range]
            if is_closed and all(map(str.isalpha, words)):
                candidates.append((source_range, target_range))
    return generator.choice(candidates) if candidates else None


def tag_range(words, word_range):
    phrase = f"<b>{' '.join(words[word_range])}</b>"
    return " ".join([*words[: word_range.start], phrase, *words[word_range.stop :]])


# A task's function name is its name on the command line.


def terms():
    """EUR-Lex with tagged glossary terms, in the model's greedy output."""
    sources, references = (
        read_data_lines(f"markup-tags/dev-glossary.{language}") for language in ("en", "de")
    )
    report_placement("terms, de, output", "de", sources, references)


def phrases():
    """A random phrase in each even line of TED, against the words that people linked to it."""
    generator = random.Random(0)
    sides = (
        read_data_lines(f"ted-relations-en-fr/ted.{suffix}")[1::2] for suffix in ("en", "fr", "rel")
    )
    sources = []
    references = []
    for source, target, relations in zip(*sides, strict=True):
        if ranges := choose_phrase(source.split(), target.split(), relations, generator):
            source_range, target_range = ranges
            sources.append(tag_range(source.split(), source_range))
            references.append(tag_range(target.split(), target_range))
    report_placement_in_references("phrases, fr, references", "fr", sources, references)


if __name__ == "__main__":
    run_tasks(__doc__, terms, phrases)
