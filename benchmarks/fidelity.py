"""Whether numbers, signs and tags survive translation by t5-small, and what the checks cost.

The rules were developed with DEVELOPMENT=1, which selects other data sets.
"""

import os
import re
import unicodedata
from collections import Counter

from common import MARIAN_MODEL, T5, call_with_timing, print_result, read_data_lines, run_tasks

import tulkur
from tulkur.search.beam import Hypothesis

IS_DEVELOPMENT = "DEVELOPMENT" in os.environ
LINE_COUNT = int(os.environ.get("LINES_TO_USE", 3003))
NEWS = "newstest/newstest2013" if IS_DEVELOPMENT else "newstest/newstest2014"
TAG = re.compile(r"</?\w[^<>]*>")
INNERMOST_PAIR = re.compile(r"(<(\w+)[^<>]*(?<!/)>)([^<>]+)</\2>")
SPELLED_SIGNS = {"%": "prozent", "$": "dollar|usd", "€": "euro|eur", "£": "pfund|gbp", "°": "grad"}


def load_translator(model=T5, **options):
    return tulkur.Translator(model, source_language="en", target_language="de", **options)


def count_digits_and_signs(text):
    """Count characters, which is independent of the library's own comparison."""
    return Counter(
        character
        for character in TAG.sub("", text)
        if character.isnumeric() or character == "%" or unicodedata.category(character)[0] == "S"
    )


def has_changed_digit_or_sign(source, target):
    source_counts = count_digits_and_signs(source)
    target_counts = count_digits_and_signs(target)
    missing = [
        character
        for character in source_counts - target_counts
        if not re.search(SPELLED_SIGNS.get(character, "(?!)"), target, re.IGNORECASE)
    ]
    return bool(missing) or any(map(str.isnumeric, target_counts - source_counts))


def digits():
    """Changes of digits and signs, and how many lines are flagged."""
    names = ["ntrex/ntrex.eng", "software-docs-en-de/dev.en"]
    if IS_DEVELOPMENT:
        names = ["newstest/newstest2018.en", "software-docs-en-de/train.en"]
    for name in names:
        sources = read_data_lines(name)[:LINE_COUNT]
        results = [best for best, *_ in load_translator().stream(sources, warn=False)]
        pairs = list(zip(sources, results, strict=True))
        changed = [pair for pair in pairs if has_changed_digit_or_sign(pair[0], pair[1].text)]
        unflagged = [(source, result) for source, result in changed if not result.flags]
        flagged = [(source, result) for source, result in pairs if result.flags]
        print_result(
            name,
            lines=len(sources),
            changed=len(changed),
            changed_without_flag=len(unflagged),
            flagged_percent=100 * len(flagged) / len(sources),
            **Counter(flag for result in results for flag in result.flags),
        )
        for source, result in unflagged + flagged if IS_DEVELOPMENT else ():
            print(f"  {result.flags} {source}\n    {result.text}")


def terms():
    """Where the output has a tagged phrase of the reference, whether the tag wraps exactly it."""
    names = ["markup-tags/dev-glossary"]
    if IS_DEVELOPMENT:
        names = ["markup-tags/dev-eurlex", "software-docs-en-de/train"]
    for name in names:
        pairs = zip(read_data_lines(f"{name}.en"), read_data_lines(f"{name}.de"), strict=True)
        pairs = [pair for pair in pairs if INNERMOST_PAIR.search(pair[0])][:LINE_COUNT]
        outputs = load_translator().translate([source for source, _ in pairs], warn=False)
        term_count = 0
        exact_count = 0
        for (source, reference), output in zip(pairs, outputs, strict=True):
            for match in INNERMOST_PAIR.finditer(reference):
                if re.search(rf"(?<!\w){re.escape(match[3])}(?!\w)", TAG.sub("", output)):
                    term_count += 1
                    if match[0] in output:
                        exact_count += 1
                    elif IS_DEVELOPMENT:
                        print(f"  {match[0]}\n    {source}\n    {output}")
        print_result(name, terms=term_count, exact_percent=100 * exact_count / term_count)


def cost():
    """BLEU and speed with masking and repair, and with the model's raw output."""
    for model, name in ((T5, NEWS), (MARIAN_MODEL, "multi30k/test2016")):
        sources = read_data_lines(f"{name}.en")[:LINE_COUNT]
        references = read_data_lines(f"{name}.de")[:LINE_COUNT]
        for protect in (False, True):
            translator = load_translator(model, protect=protect)
            translator.translate(sources[:100], warn=False)
            seconds, outputs = call_with_timing(translator.translate, sources, warn=False)
            bleu = tulkur.evaluate("bleu", outputs, [references]).score
            print_result(
                f"{name} protect={protect}", bleu=bleu, lines_a_second=len(sources) / seconds
            )


def long_lines():
    """The time for 10,000 and 100,000 characters of a pattern, with a search that only copies."""
    translator = load_translator(MARIAN_MODEL, beam=1)
    translator.engine.search = lambda sources, *_: [
        [Hypothesis(list(ids[:-1]), 0.0, 0.0, True)] for ids in sources
    ]
    translator.translate("A <b>dog</b> has %s.", warn=False)
    patterns = [
        *""". ! … < <a <b> </b> <b>a</b> { {{ % %s $ ` ``a \\ @ a@ www. & <!-- ½ 1 1,
    a {a,plural,other{ 字 → ( " 😀 \xad a. A.""".split(),
        ". ",
        "! ",
        "<a ",
        "a ",
        "1 ",
        " ",
        "\t",
        "<b>a ",
    ]
    for pattern in patterns:
        seconds = [
            call_with_timing(
                translator.translate, f"A {pattern * (length // len(pattern))}", warn=False
            )[0]
            for length in (10_000, 100_000)
        ]
        print_result(repr(pattern), short_seconds=seconds[0], long_seconds=seconds[1])


if __name__ == "__main__":
    run_tasks(__doc__, digits, terms, cost, long_lines)
