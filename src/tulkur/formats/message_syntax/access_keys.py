"""Access keys (mnemonics): `_File` in GTK, `&File` in Qt and Windows, `~File` in LibreOffice."""

import re
from collections import Counter
from collections.abc import Sequence

from tulkur.formats.message_syntax.codes import TranslateFn

MAX_LABEL_WORDS = 12
MARKERS = "_&~"
_MARKED_WORD = re.compile(r"(?<!\S)([_&~])[A-Z](?![A-Za-z]*+[_;])")
_WORD_START = r"(?<!\S)[^\w\s%{<&$]*+"  # not inside a placeholder or a tag


def detect_marker(sources: Sequence[str]) -> str:
    """Return the access key marker of a catalog, or an empty string if it uses none."""
    counts = Counter(match[1] for text in sources if (match := _MARKED_WORD.search(text)))
    for marker, count in counts.most_common(1):
        if count > 1 or len(sources) < 10:
            return marker
    return ""


def rewrite(text: str, translate: TranslateFn, marker: str) -> str:
    """Translate a label without its marker, and mark a letter of the translation."""
    key = _find_key(text, marker)
    if not key:
        return translate(text)
    source = _remove_marker(text, marker)
    translation = translate(source)
    if translation == source:
        return text
    return _insert_marker(translation.replace(marker, marker * 2), marker, key)


def remove_access_keys(source: str, target: str) -> tuple[str, str] | None:
    """Return a label and its translation as `rewrite` passes them, or None if it has no key."""
    for marker in MARKERS:
        if marker in source and _find_key(source, marker):
            target = re.sub(rf" ?\({marker}\w\)", "", target)  # as in Chinese and Japanese
            return _remove_marker(source, marker), _remove_marker(target, marker)
    return None


def _remove_marker(text: str, marker: str) -> str:
    """Delete each single `marker`. A double one is a literal."""
    return marker.join(piece.replace(marker, "") for piece in text.split(marker * 2))


def _find_key(text: str, marker: str) -> str:
    """Return the marked character. A sentence or an identifier such as MAX_SIZE has none."""
    text = text.replace(marker * 2, "")
    if not marker or text.count(marker) != 1 or len(text.split()) > MAX_LABEL_WORDS:
        return ""
    word = next(word for word in text.split() if marker in word)
    is_identifier = word[0] != marker and (word.isupper() or re.search(r"[^.]\.$", text))
    if is_identifier or re.search(r"[%{/@]|\w;|\.\w", word):
        return ""
    key = word.partition(marker)[2][:1]
    return key if key.isalnum() else ""


def _insert_marker(text: str, marker: str, key: str) -> str:
    """Mark `key`, preferably at the start of a word, or else the first ASCII initial."""
    for pattern in (f"(?={key})", rf"\w*?(?={key})", r"(?=[a-z\d])"):
        if match := re.search(_WORD_START + pattern, text, re.IGNORECASE):
            return text[: match.end()] + marker + text[match.end() :]
    # Chinese and Japanese menus append the key, before an ellipsis or a colon.
    label = text.rstrip(".…:： \n")
    return f"{label}({marker}{key.upper()}){text[len(label) :]}"
