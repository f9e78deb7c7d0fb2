"""Character classes of writing systems, for patterns of the `regex` package."""

import regex

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that are written without spaces between words."""
UNSPACED_CHARACTERS = rf"{UNSPACED_SCRIPTS}\u3000-\u303f\u30fb\u30fc\uff00-\uffef"
"""Those scripts, with their punctuation and full-width forms."""
SIGNS = r"[\p{S}--[´]]\p{No}%‰§¶†‡•\#@\\*_\[\]\{\}"
"""Characters that are content in every language, unlike punctuation. Needs `regex.VERSION1`."""

_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_CHARACTERS}]")


def is_unspaced(character: str) -> bool:
    """Return whether `character` belongs to a script without spaces. False for an empty string."""
    return bool(_UNSPACED_CHARACTER.match(character))
