"""Splits the items of a paragraph into segments, and translates each with its formats as tags."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

from tulkur.formats.inline_markup import CodeRole, DocumentContext, InlineCode, Part
from tulkur.formats.inline_segments import find_segments, make_boundary
from tulkur.formats.office.items import Item, Run
from tulkur.text.scripts import is_unspaced

CreateTextFn = Callable[[str, Run], list[Item]]
"""Returns the items for translated text in the format of a source run."""

_CODE_ROLES: dict[str, CodeRole] = {"open": "open", "close": "close", "word": "word"}
_CLAUSE_TERMINATORS = ".!?:;"
_SEPARATOR = re.compile(r"""[\s.,;:!?…'"‘’‚“”„«»()\[\]/\u2011–—\-、。，：；！？（）「」،؛؟]*""")


def translate_items(
    items: Sequence[Item], context: DocumentContext, create_text: CreateTextFn
) -> list[Item] | None:
    """Return the translation of a paragraph's `items`, or None if no segment changes."""
    items = _classify_line_breaks(items)
    pair_names: dict[Hashable, str] = {}
    parts = [
        _convert_to_part(item, pair_names.setdefault(item.pair_id, str(len(pair_names))))
        for item in items
    ]
    result: list[Item] = []
    offset = 0
    for segment in find_segments(parts):
        start, end = _trim_segment(items, segment.start, segment.stop)
        translation = _Segment(_defer_anchors(items[start:end])).translate(context, create_text)
        if translation is not None:
            result += [*items[offset:start], *_order_range_markers(translation)]
            offset = end
    return [*result, *items[offset:]] if offset else None


def _convert_to_part(item: Item, name: str) -> Part:
    if item.role == "text":
        return item.text or InlineCode("", "standalone")
    if item.role == "boundary":
        return make_boundary("")
    # `raw` is what a warning quotes.
    raw = item.text if item.role == "word" else ""
    return InlineCode(raw, _CODE_ROLES.get(item.role, "standalone"), name)


def _classify_line_breaks(items: Sequence[Item]) -> list[Item]:
    """Make each line break a standalone tag if the sentence continues, and else a boundary."""
    result = list(items)
    previous_text = ""
    break_indices = []
    for index, item in enumerate(items):
        if item.role == "line_break":
            result[index] = item._replace(role="boundary")
            break_indices.append(index)
        elif item.role in ("text", "word") and item.text.strip():
            is_continued = item.text[0].islower() and previous_text[-1:] not in _CLAUSE_TERMINATORS
            if is_continued and len(break_indices) == 1:
                result[break_indices[0]] = items[break_indices[0]]._replace(role="standalone")
            break_indices.clear()
            previous_text = item.text
    return result


def _trim_segment(items: Sequence[Item], start: int, end: int) -> tuple[int, int]:
    """Narrow a range to exclude the whitespace and the tags that surround all of its text."""

    def is_padding(item: Item) -> bool:
        return item.role in ("anchor", "standalone") or item.is_whitespace

    while True:
        if is_padding(items[start]):
            start += 1
        elif is_padding(items[end - 1]):
            end -= 1
        elif items[start].role == "open" and items[start].pair_id == items[end - 1].pair_id:
            start += 1
            end -= 1
        else:
            return start, end


def _defer_anchors(items: Sequence[Item]) -> list[Item]:
    """Move each anchor inside a word to the end of that word, within the same pair."""
    result: list[Item] = []
    pending_anchors: list[list[Item]] = [[]]  # for the segment and for each open pair
    is_inside_word = False
    for item in items:
        if item.role == "anchor" and is_inside_word:
            pending_anchors[-1].append(item)
            continue
        if item.role == "text" and pending_anchors[-1]:
            length = _measure_first_word(item.text)
            if length < len(item.text):
                result += [item._replace(text=item.text[:length])] if length else []
                result += pending_anchors[-1]
                pending_anchors[-1] = []
                item = item._replace(text=item.text[length:])
        elif item.role == "open":
            pending_anchors.append([])
        elif item.role == "close":
            result += pending_anchors.pop()
        elif item.role != "text":
            result += pending_anchors[-1]
            pending_anchors[-1] = []
            is_inside_word = False
        if item.role == "text" and item.text:
            is_inside_word = _is_word_character(item.text[-1])
        result.append(item)
    return result + pending_anchors[0]


def _is_word_character(character: str) -> bool:
    return not (character.isspace() or character in ".,;:!?()" or is_unspaced(character))


def _measure_first_word(text: str) -> int:
    indices = (index for index, character in enumerate(text) if not _is_word_character(character))
    return next(indices, len(text))


def _order_range_markers(items: Sequence[Item]) -> list[Item]:
    """Move range markers so that no range ends before it starts."""
    starts = {key: index for index, item in enumerate(items) for key in item.range_starts}
    positions: list[float] = list(range(len(items)))
    for end_index, item in enumerate(items):
        for key in item.range_ends:
            start_index = starts.get(key, -1)
            if start_index <= end_index:
                continue
            if item.is_range_marker:
                positions[end_index] = start_index + 0.5
            elif items[start_index].is_range_marker:
                positions[start_index] = end_index - 0.5
    return [items[index] for index in sorted(range(len(items)), key=positions.__getitem__)]


class _Segment:
    """Well-nested items as the parts of one line.

    The segment and each of its pairs have a base format. Text in any other format gets a tag pair.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self.parts: list[Part] = []
        self._items: dict[InlineCode, list[Item]] = {}  # empty for the tags of a format
        self._runs: dict[str, Run] = {}  # for the text in each pair, by name; "" is the segment
        self._first_item = items[0]
        self._last_item = items[-1]
        base_runs = _choose_base_runs(items)
        self._runs[""] = base_runs.get(None) or next(iter(base_runs.values()))
        open_names = [""]
        for role, group in groupby(items, lambda item: item.role):
            if role == "text":
                self._add_text(list(group), self._runs[open_names[-1]])
            elif role == "anchor":
                self._add_code(list(group), str(len(self.parts)))
            else:
                for item in group:
                    name = open_names.pop() if role == "close" else str(len(self.parts))
                    if role == "open":
                        self._runs[name] = base_runs.get(item.pair_id) or self._runs[open_names[-1]]
                        open_names.append(name)
                    self._add_code([item], name)

    def translate(self, context: DocumentContext, create_text: CreateTextFn) -> list[Item] | None:
        """Return the translated items, or None if the segment must stay as it is."""
        with context.open_unit() as unit:
            parts = context.translate_parts(self.parts)
            if parts is None:
                return None
            if self._find_containers(parts) != self._find_containers(self.parts):
                unit.flags.append("placeholders")
                return None
        # Punctuation at either end keeps its format, as does the period after a link.
        result = []
        suffix = []
        first = self._first_item
        last = self._last_item
        if (run := self._get_punctuation_run(first)) and str(parts[0]).startswith(first.text):
            parts[0] = str(parts[0]).removeprefix(first.text)
            result = create_text(first.text, run)
        if (run := self._get_punctuation_run(last)) and str(parts[-1]).endswith(last.text):
            parts[-1] = str(parts[-1]).removesuffix(last.text)
            suffix = create_text(last.text, run)
        runs = [self._runs[""]]
        for part in parts:
            if isinstance(part, str):
                result += create_text(part, runs[-1]) if part else []
                continue
            result += self._items[part]
            if part.role == "open":
                runs.append(self._runs[part.name])
            elif part.role == "close":
                runs.pop()
        return result + suffix

    def _get_punctuation_run(self, item: Item) -> Run | None:
        """Return the run of `item` if it is punctuation in another format than the base format."""
        is_distinct = item.run and item.run.format.key != self._runs[""].format.key
        return item.run if is_distinct and _is_separator(item) else None

    def _add_code(self, items: list[Item], name: str) -> None:
        code = _convert_to_part(items[0], name)
        assert isinstance(code, InlineCode)
        self._items[code] = items
        self.parts.append(code)

    def _add_text(self, items: Sequence[Item], base_run: Run) -> None:
        for run, text in _merge_runs(items, base_run):
            if run.format.key == base_run.format.key:
                self.parts.append(text)
                continue
            name = str(len(self.parts))
            opening = InlineCode("", "open", name)
            closing = InlineCode("", "close", name)
            self._items |= {opening: [], closing: []}
            self._runs[name] = run
            self.parts += [opening, text, closing]

    def _find_containers(self, parts: Sequence[Part]) -> dict[str, str] | None:
        """Return the name of the pair around each pair, or None if the pairs are not nested.

        XML allows a standalone item inside any pair, but not a link inside a link.
        """
        containers = {}
        open_names = [""]
        for part in parts:
            if isinstance(part, str):
                continue
            if part.role == "open":
                containers[part.name] = open_names[-1]
                open_names.append(part.name)
            elif part.role == "close" and open_names.pop() != part.name:
                return None
        return containers


def _is_separator(item: Item) -> bool:
    return item.role == "text" and bool(_SEPARATOR.fullmatch(item.text))


def _choose_base_runs(items: Sequence[Item]) -> dict[Hashable, Run]:
    """Return a run in the base format of each pair, by `pair_id`, with None for the segment."""
    lengths: defaultdict[Hashable, Counter[frozenset[Hashable]]] = defaultdict(Counter)
    runs: dict[tuple[Hashable, frozenset[Hashable]], Run] = {}
    pair_ids: list[Hashable] = [None]
    for item in items:
        if item.role == "open":
            pair_ids.append(item.pair_id)
        elif item.role == "close":
            pair_ids.pop()
        elif item.role == "text" and item.run:
            key = item.run.format.key
            lengths[pair_ids[-1]][key] += 0 if _is_separator(item) else len(item.text)
            runs.setdefault((pair_ids[-1], key), item.run)
    base_runs = {}
    for pair_id, counts in lengths.items():
        # Words without a source counterpart get the base format: it should not be a link or bold.
        [(common_key, _), *others] = counts.most_common()
        plainer_keys = (key for key, length in others if length and key < common_key)
        base_runs[pair_id] = runs[pair_id, next(plainer_keys, common_key)]
    return base_runs


def _merge_runs(items: Sequence[Item], base_run: Run) -> Iterator[tuple[Run, str]]:
    """Yield each maximal text in one format.

    A run of only whitespace and punctuation has no format of its own, because the model would not
    read a tag pair without words. Between two formats it gets that of `base_run`.
    """
    run = None
    texts: list[str] = []
    separator = ""
    for item in items:
        assert item.run
        if _is_separator(item):
            separator += item.text
            continue
        if run and run.format.key == item.run.format.key:
            texts += [separator, item.text]
        else:
            if run:
                yield run, "".join(texts)
            if separator:
                yield base_run, separator
            run = item.run
            texts = [item.text]
        separator = ""
    if run:
        yield run, "".join(texts)
    if separator:
        yield base_run, separator
