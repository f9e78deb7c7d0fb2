"""Conversions between token edits and edit tags."""

from collections.abc import Iterator, Sequence
from functools import cache

from rapidfuzz.distance import Indel, Prefix

from tulkur.text.edit_tags import KEEP, EditTag
from tulkur.text.token_edits import TokenEdit, compute_token_edits

MIN_STEM_LENGTH = 3
MAX_SUFFIX_LENGTH = 4
MAX_ALIGNED_WORDS = 12  # on one side of an edit; a longer one is a rewrite, and is not aligned
# Alignment costs, relative to that of inserting or deleting a word.
UNRELATED_WORD_COST = 1.8
WORD_TO_PUNCTUATION_COST = 2.5
JOINERS = ("", "-")


def compute_tags(source: Sequence[str], target: Sequence[str]) -> list[EditTag]:
    """Return the `len(source) + 1` tags that turn the words `source` into `target`."""
    tags = [KEEP] * (len(source) + 1)
    for edit in compute_token_edits(source, target):
        for index, tag in convert_edit_to_tags(source, edit):
            inserted_text = f"{tags[index].inserted_text} {tag.inserted_text}".strip()
            tags[index] = tag._replace(inserted_text=inserted_text)
    return tags


def convert_edit_to_tags(source: Sequence[str], edit: TokenEdit) -> Iterator[tuple[int, EditTag]]:
    """Yield each word index whose tag `edit` changes, with that tag."""
    old_words = list(source[edit.start : edit.end])
    if len(old_words) == 2:
        if old_words[::-1] == edit.tokens:
            yield edit.start, EditTag("swap")
            return
        for joiner in JOINERS:
            if [joiner.join(old_words)] == edit.tokens:
                yield edit.start, EditTag("join", new_text=joiner)
                return
    index = edit.start
    inserted_words = []
    for old_word, new_word in _align_words(old_words, edit.tokens):
        if not old_word:
            inserted_words.append(new_word)
            continue
        tag = _describe_change(old_word, new_word)._replace(inserted_text=" ".join(inserted_words))
        if tag != KEEP:
            yield index, tag
        inserted_words = []
        index += 1
    if inserted_words:
        yield index, KEEP._replace(inserted_text=" ".join(inserted_words))


def convert_tag_to_edit(source: Sequence[str], index: int, tag: EditTag) -> TokenEdit | None:
    """Return the edit that `tag` makes at the word `index`, or None if it makes none there."""
    inserted_words = tag.inserted_text.split()
    if tag.operation == "keep":
        return TokenEdit(index, index, inserted_words) if inserted_words else None
    word_count = 2 if tag.operation in ("join", "swap") else 1
    old_words = list(source[index : index + word_count])
    if len(old_words) < word_count:
        return None
    new_words = _apply_operation(old_words, tag)
    if new_words == old_words:
        return None
    return TokenEdit(index, index + word_count, inserted_words + new_words)


def _apply_operation(words: list[str], tag: EditTag) -> list[str]:
    """Return `words` after the operation of `tag`, or unchanged if it does not apply to them."""
    word = words[0]
    match tag.operation:
        case "delete":
            return []
        case "replace":
            return [tag.new_text]
        case "suffix" if word.endswith(tag.old_text):
            stem = word.removesuffix(tag.old_text)
            return [stem + tag.new_text] if len(stem) >= MIN_STEM_LENGTH else words
        case "capitalize":
            return [word[0].upper() + word[1:]]
        case "lowercase":
            return [word[0].lower() + word[1:]]
        case "join":
            return [tag.new_text.join(words)]
        case "swap":
            return words[::-1]
    return words


def _describe_change(old_word: str, new_word: str) -> EditTag:
    """Return the most general tag that turns `old_word` into `new_word`, which may be empty."""
    if old_word == new_word:
        return KEEP
    if not new_word:
        return EditTag("delete")
    for tag in (EditTag("capitalize"), EditTag("lowercase")):
        if _apply_operation([old_word], tag) == [new_word]:
            return tag
    stem_length = Prefix.similarity(old_word, new_word)
    suffix_length = max(len(old_word), len(new_word)) - stem_length
    if stem_length >= MIN_STEM_LENGTH and suffix_length <= MAX_SUFFIX_LENGTH:
        return EditTag("suffix", old_word[stem_length:], new_word[stem_length:])
    return EditTag("replace", new_text=new_word)


def _align_words(old_words: Sequence[str], new_words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the cheapest monotone pairs of an old and a new word. A gap is an empty string."""

    @cache
    def align_prefixes(old_count: int, new_count: int) -> tuple[float, list[tuple[str, str]]]:
        options = []
        if old_count and new_count:
            cost, pairs = align_prefixes(old_count - 1, new_count - 1)
            pair = (old_words[old_count - 1], new_words[new_count - 1])
            options.append((cost + _compute_substitution_cost(*pair), [*pairs, pair]))
        if new_count:
            cost, pairs = align_prefixes(old_count, new_count - 1)
            options.append((cost + 1, [*pairs, ("", new_words[new_count - 1])]))
        if old_count:
            cost, pairs = align_prefixes(old_count - 1, new_count)
            options.append((cost + 1, [*pairs, (old_words[old_count - 1], "")]))
        return min(options, key=lambda option: option[0], default=(0.0, []))

    if max(len(old_words), len(new_words)) > MAX_ALIGNED_WORDS:
        return [*((word, "") for word in old_words), *(("", word) for word in new_words)]
    _, word_pairs = align_prefixes(len(old_words), len(new_words))
    return word_pairs


def _compute_substitution_cost(old_word: str, new_word: str) -> float:
    if any(map(str.isalnum, old_word)) != any(map(str.isalnum, new_word)):
        return WORD_TO_PUNCTUATION_COST
    return UNRELATED_WORD_COST * Indel.normalized_distance(old_word.lower(), new_word.lower())
