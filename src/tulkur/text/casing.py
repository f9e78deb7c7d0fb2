"""Converts text in capitals, which a model has rarely seen, to ordinary case and back."""

import re
from collections.abc import Callable

_WORD = re.compile(r"\b[^\W\d_]+(?:['’][^\W\d_]+)*\b")
_DOTTED_I_LANGUAGES = {"tr", "az"}  # the capital of i is İ, and that of ı is I


def is_uppercase(text: str) -> bool:
    """Return whether most letters are capitals. Chinese with one acronym in it is not uppercase."""
    return text.isupper() and 2 * sum(map(str.isupper, text)) > sum(map(str.isalpha, text))


def truecase(text: str, language: str | None, count_tokens: Callable[[str], int]) -> str:
    """Give each word the case that takes the fewest tokens, which finds names and acronyms.

    `language` is a base code. The result has the length of `text`.
    """
    is_first_word = True

    def truecase_word(match: re.Match[str]) -> str:
        nonlocal is_first_word
        word = match[0]
        lowercase = word.replace("I", "ı") if language in _DOTTED_I_LANGUAGES else word
        lowercase = lowercase.replace("İ", "i").lower()
        forms = [word[0] + lowercase[1:], word]
        if not is_first_word:
            forms.insert(0, lowercase)
        is_first_word = False
        return word if word == "I" and language in ("en", None) else min(forms, key=count_tokens)

    return _WORD.sub(truecase_word, text)


def to_uppercase(text: str, language: str | None) -> str:
    """`language` is a base code."""
    return (text.replace("i", "İ") if language in _DOTTED_I_LANGUAGES else text).upper()
