"""Wrapped plain text."""

import random
import textwrap
from functools import partial

import pytest
from contexts import run_rewrite

from tulkur.formats import paragraphs

translate_paragraphs = partial(run_rewrite, paragraphs.rewrite)
LETTER = """Travel notes
============

Dear Anna,
  Yesterday we finally decided to visit
Ole and his two children, who are well-
known for their boats, and took bus
12. It was late.

> The harbour is closed on all days when
> the wind is from the north.
>
> > Is it open?

What to bring:
- a coat that keeps out the rain and the
  wind
- boots
  2. spare socks

Item      Price
$ ls boats

Best regards,
Liv Berg
"""


def test_paragraphs_are_translated_whole():
    output, lines, _ = translate_paragraphs(LETTER)
    assert lines == [
        "Travel notes",
        "Dear Anna,",
        "Yesterday we finally decided to visit Ole and his two children, who are well-known for "
        "their boats, and took bus 12. It was late.",
        "The harbour is closed on all days when the wind is from the north.",
        "Is it open?",
        "What to bring:",
        "a coat that keeps out the rain and the wind",
        *("boots", "spare socks", "Item", "Price", "Best regards,", "Liv Berg"),
    ]
    assert output[output.index(">") :] == LETTER[LETTER.index(">") :].upper().replace(
        "LS BOATS", "ls boats"
    )


def test_longer_translation_is_wrapped_with_its_prefix():
    text = (
        "Title\n-----\n> 1. one two three four five six\n>    seven\n> 2. eight nine ten eleven\n"
    )
    output = translate_paragraphs(text, translate=lambda line: f"{line} - {line}").output
    assert output == (
        "Title - Title\n-------------\n"
        "> 1. one two three four five six\n>    seven - one two three four\n>    five six seven\n"
        "> 2. eight nine ten eleven -\n>    eight nine ten eleven\n"
    )


def test_cjk_text_is_joined_and_wrapped_without_spaces():
    text = f"{'猫' * 20}\n{'猫' * 5}。\n"
    output, lines, _ = translate_paragraphs(text, translate=lambda _: f"{'犬' * 20}。犬")
    assert lines == [f"{'猫' * 25}。"] and output == f"{'犬' * 19}\n犬。犬\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_wrapping_agrees_with_textwrap(newline):
    generator = random.Random(0)
    words = ["a", "boat", "Anna", "sails.", "10\u00a0km,", "I", "harbour"]
    for _ in range(100):
        source = " ".join(generator.choices(words, k=generator.randint(20, 60)))
        first_indent, indent = generator.choice(
            [("", ""), ("    ", ""), ("* ", "  "), ("> ", "> ")]
        )
        text = textwrap.fill(
            source, generator.randint(40, 80), initial_indent=first_indent, subsequent_indent=indent
        )
        output, lines, _ = translate_paragraphs(text.replace("\n", newline))
        assert lines == [source]
        assert output == text.upper().replace("\n", newline)
