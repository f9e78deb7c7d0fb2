"""Matching a user's language code with a model's `>>code<<` tokens."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from tulkur.text.languages import Language

MAX_SUGGESTIONS = 5
MIN_SUGGESTION_SIMILARITY = 0.75
_MBART_CODE = re.compile(r"[a-z]{2}_[A-Z]{2}")
# NLLB's only variety of each of these languages, where CLDR's default is another.
_ORDINARY_CODES = {"fuv": "ff", "pbt": "ps", "quy": "qu", "kor_Hang": "ko"}


def _parse_code(code: str) -> Language:
    ordinary_code = _ORDINARY_CODES.get(code) or _ORDINARY_CODES.get(code.partition("_")[0])
    return Language(ordinary_code or code)


def find_language_token(code: str, tokens: Collection[str]) -> str | None:
    """Return the token that is spelled as `code`, or else the closest one for its language."""
    if f">>{code}<<" in tokens:
        return f">>{code}<<"
    language = _parse_code(code)
    ranked_tokens = []
    for token in tokens:
        candidate = _parse_code(token[2:-2])
        if not language.has_same_base(candidate):
            continue
        has_other_script = candidate.script != language.script
        if has_other_script and language != language.base:
            continue
        distance = (
            has_other_script,
            candidate.base != language.base,
            token[2:-2].partition("_")[0] in _ORDINARY_CODES,
            candidate.region != language.region,
            candidate.region is not None,
            # OPUS-MT has both `cmn_Hans` and `cmn`; the second is text of undetected script.
            str(candidate.script) not in token,
        )
        ranked_tokens.append((distance, token))
    return min(ranked_tokens)[1] if ranked_tokens else None


def get_token_language(token: str, tokens: Collection[str]) -> Language:
    """Return the language of one of `tokens`, without the subtags that distinguish nothing.

    mBART's `de_DE` and `ar_AR` and NLLB's `eng_Latn` are `de`, `ar` and `en`. `zho_Hant` is
    `zh-Hant`, and MADLAD's `fr_CA` beside `fr` is `fr-CA`.
    """
    code = token[2:-2]
    language = _parse_code(code)
    base = Language(language.base)
    if _MBART_CODE.fullmatch(code):
        variant_count = sum(other.startswith(token[:4]) and other[4] in "_<" for other in tokens)
        return base if variant_count == 1 else language
    return base if language == f"{base}-{base.script}" else language


def list_codes(tokens: Collection[str]) -> str:
    """Return the codes of `tokens` as a sorted, comma-separated list."""
    return ", ".join(sorted(token[2:-2] for token in tokens))


def suggest_languages(code: str, tokens: Collection[str]) -> str:
    """Return a clause with the languages that resemble `code`, or with all if none does."""
    language = Language(code)
    languages = {token: Language(token[2:-2]) for token in tokens}
    suggestions = [
        token for token in tokens if languages[token].macrolanguage == language.macrolanguage
    ]
    if not suggestions:
        tokens_by_spelling = {
            spelling.lower(): token
            for token, candidate in languages.items()
            for spelling in (token[2:-2], candidate.base, candidate.english_name)
        }
        spellings = get_close_matches(
            code.lower(), tokens_by_spelling, MAX_SUGGESTIONS, MIN_SUGGESTION_SIMILARITY
        )
        suggestions = list(dict.fromkeys(map(tokens_by_spelling.__getitem__, spellings)))
    if not suggestions:
        return f"its languages are {list_codes(tokens)}"
    descriptions = [f"{token[2:-2]} ({languages[token].english_name})" for token in suggestions]
    return f"the closest are {', '.join(descriptions)}. `tulkur info MODEL` lists all {len(tokens)}"
