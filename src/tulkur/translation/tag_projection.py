"""Inserts tags, and placeholders that the model dropped, into a translation.

Each tag pair gets a range of target words. Sibling ranges are disjoint, and a child's range lies
inside its parent's, so the tags nest as in the source and no pair is empty.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import regex

from tulkur.text.masked_spans import MaskedSpan, match_tag_pairs
from tulkur.text.masked_text import WORD_BOUNDARY, MaskedText
from tulkur.text.scripts import is_unspaced
from tulkur.text.sentences import Range
from tulkur.translation.word_alignment import WordAlignment, Words
from tulkur.utils.replacements import Replacement

_INTERCHANGEABLE = regex.compile(r"\p{Quotation_Mark}{2}|\p{Terminal_Punctuation}{2}|\p{Pd}{2}")


@dataclass
class TagNode:
    """A tag pair with the tags inside it, or a standalone tag, which has no `closing`."""

    opening: MaskedSpan
    closing: MaskedSpan | None
    start: int  # the index of its first source word
    end: int
    children: list[TagNode] = field(default_factory=list)
    splits_word: bool = False
    """Whether a tag lies inside a word. Such tags are placed by characters, not by words."""

    @property
    def min_word_count(self) -> int:
        if self.closing is None:
            return 0
        if self.splits_word:
            return 1
        return max(1, sum(child.min_word_count for child in self.children))


class TagPosition(NamedTuple):
    tag: MaskedSpan
    offset: int  # in the target
    is_standalone: bool = False


def build_tag_tree(masked: MaskedText, words: Words) -> list[TagNode]:
    """Return the top-level tags of a sentence, whose `words` are those of `masked.plain`."""
    tags = masked.tags
    partners = match_tag_pairs(tags)

    def build_nodes(first_index: int, end_index: int) -> list[TagNode]:
        nodes: list[TagNode] = []
        index = first_index
        while index < end_index:
            last_index = partners.get(index, index)
            start_offset = masked.offsets[tags[index]]
            end_offset = masked.offsets[tags[last_index]]
            start = bisect_right(words.ends, start_offset)
            end = bisect_left(words.starts, end_offset)
            if last_index == index or start >= end:
                nodes += [TagNode(tag, None, start, start) for tag in tags[index : last_index + 1]]
            else:
                node = TagNode(tags[index], tags[last_index], start, end)
                node.splits_word = words.starts[start] < start_offset
                node.splits_word |= end_offset < words.ends[end - 1]
                node.children = build_nodes(index + 1, last_index)
                # Pairs that share a word move together.
                while nodes and (nodes[-1].end > start or nodes[-1].start > start):
                    previous = nodes.pop()
                    node.opening = previous.opening
                    node.start = min(node.start, previous.start)
                    node.splits_word = True
                nodes.append(node)
            index = last_index + 1
        return nodes

    return build_nodes(0, len(tags))


def iter_tag_pairs(nodes: Sequence[TagNode]) -> Iterator[TagNode]:
    """Yield the nodes that are pairs, each before those inside it."""
    for node in nodes:
        if node.closing:
            yield node
            yield from iter_tag_pairs(node.children)


def insert_missing_placeholders(masked: MaskedText, alignment: WordAlignment) -> WordAlignment:
    """Return the alignment of a target that has every required placeholder."""
    for span in masked.find_missing_spans(alignment.target.text):
        if span.is_required:
            source_index = bisect_right(alignment.source.ends, masked.offsets[span])
            alignment = alignment.insert_word(span.placeholder, source_index)
    return alignment


class TagProjector:
    """Projects the tags of one sentence onto a target that has all its placeholders."""

    def __init__(self, masked: MaskedText, alignment: WordAlignment) -> None:
        self.masked = masked
        self.alignment = alignment
        self.source = alignment.source
        self.target = alignment.target
        self.placeholder_links = [
            (
                bisect_right(self.source.ends, masked.offsets[span]),
                bisect_right(self.target.ends, start),
            )
            for span, start, _ in masked.find_placeholders(self.target.text)
            if span.role == "word"
        ]
        """The source and target word index of each placeholder, which stays in the same pairs."""

    def project(self, nodes: Sequence[TagNode]) -> list[TagPosition] | None:
        """Return the tags in target order, or None if its words cannot fill the pairs."""
        return self._position_siblings(nodes, (0, len(self.source)), (0, len(self.target)))

    def create_edits(self, positions: Sequence[TagPosition]) -> list[Replacement]:
        """Return the insertions of the tags, spaced as in the source."""
        source = self.masked.source
        target = self.target.text
        edits: list[Replacement] = []
        previous_role = None
        for tag, offset, is_standalone in positions:
            previous_character = target[:offset][-1:]
            follows_tag = bool(edits) and offset <= edits[-1][1]
            if follows_tag:
                offset = edits[-1][1]
                previous_character = edits[-1][2][-1]
            text = tag.text
            end = offset
            left = source[: tag.start][-1:]
            needs_space = is_standalone or (follows_tag and tag.role == "open" != previous_role)
            if needs_space and left.isspace() and previous_character.strip():
                text = f" {text}"
            if is_standalone:
                right = source[tag.end : tag.end + 1]
                next_character = target[offset : offset + 1]
                if right.isspace() and next_character.isalnum():
                    text = f"{text} "
                separates_words = left.strip() and right.isalnum() and not is_unspaced(right)
                if separates_words and next_character == " " and tag.role == "standalone":
                    end += 1
            edits.append((offset, end, text))
            previous_role = tag.role
        return edits

    def _position_siblings(
        self, nodes: Sequence[TagNode], source_range: Range, target_range: Range
    ) -> list[TagPosition] | None:
        for index, node in enumerate(nodes):
            if not node.closing and node.opening.role != "standalone":
                return self._position_around_unpaired_tag(nodes, index, source_range, target_range)
        ranges = self._assign_ranges(nodes, source_range, target_range)
        if ranges is None:
            return None
        min_index = target_range[0]
        pair_ranges = list(ranges.values())
        for index, node in enumerate(nodes):
            if not node.closing:
                min_index = self._choose_gap(
                    node, source_range, target_range, min_index, pair_ranges
                )
                ranges[index] = (min_index, min_index)
        positions = []
        for index in sorted(ranges, key=lambda index: (ranges[index], index)):
            node = nodes[index]
            start, end = ranges[index]
            if not node.closing:
                positions.append(self._position_standalone(node.opening, start))
            elif node.splits_word:
                positions += self._position_by_characters(node, start, end)
            else:
                inner = self._position_siblings(node.children, (node.start, node.end), (start, end))
                if inner is None:
                    return None
                opening = TagPosition(node.opening, self._find_offset_before(node.opening, start))
                closing = TagPosition(node.closing, self._find_offset_after(node.closing, end))
                positions += [opening, *inner, closing]
        return positions

    def _position_around_unpaired_tag(
        self, nodes: Sequence[TagNode], index: int, source_range: Range, target_range: Range
    ) -> list[TagPosition] | None:
        """`nodes[index]` has its partner in another sentence, so no sibling may cross it."""
        tag = nodes[index]
        left_nodes = nodes[:index]
        right_nodes = nodes[index + 1 :]
        first = target_range[0] + sum(node.min_word_count for node in left_nodes)
        last = target_range[1] - sum(node.min_word_count for node in right_nodes)
        if first > last:
            return None
        gap = self._choose_gap(tag, source_range, (first, last), first, ())
        left = self._position_siblings(
            left_nodes, (source_range[0], tag.start), (target_range[0], gap)
        )
        right = self._position_siblings(
            right_nodes, (tag.start, source_range[1]), (gap, target_range[1])
        )
        if left is None or right is None:
            return None
        return [*left, self._position_standalone(tag.opening, gap), *right]

    def _assign_ranges(
        self, nodes: Sequence[TagNode], source_range: Range, target_range: Range
    ) -> dict[int, Range] | None:
        """Give each pair, by its index in `nodes`, target words: the most certain pair first."""
        scores = {
            index: self.alignment.score_ranges(node.start, node.end)
            for index, node in enumerate(nodes)
            if node.closing
        }
        is_free = np.zeros(len(self.target), bool)
        is_free[slice(*target_range)] = True
        required_count = sum(node.min_word_count for node in nodes)
        if required_count > is_free.sum():
            return None
        boundaries = np.arange(len(self.target) + 1)
        lengths = boundaries - boundaries[:, None]  # [start, end]
        ranges = {}
        for index in sorted(scores, key=lambda index: -scores[index].max()):
            node = nodes[index]
            if (node.start, node.end) == source_range:
                return {index: target_range}
            required_count -= node.min_word_count
            free_counts = np.concatenate([[0], np.cumsum(is_free)])
            is_allowed = free_counts - free_counts[:, None] == lengths
            is_allowed &= lengths >= node.min_word_count
            is_allowed &= lengths <= is_free.sum() - required_count
            for source_index, target_index in self.placeholder_links:
                contains = (boundaries[:, None] <= target_index) & (target_index < boundaries)
                is_allowed &= contains == (node.start <= source_index < node.end)
            if not is_allowed.any():
                return None
            best = np.where(is_allowed, scores[index], -np.inf).argmax()
            start, end = divmod(int(best), len(boundaries))
            is_free[start:end] = False
            ranges[index] = (start, end)
        return ranges

    def _choose_gap(
        self,
        node: TagNode,
        source_range: Range,
        target_range: Range,
        min_index: int,
        pair_ranges: Sequence[Range],
    ) -> int:
        """Return the index of the target word before which a standalone tag goes."""
        first, last = target_range
        if node.start <= source_range[0]:
            return min_index
        if node.start >= source_range[1]:
            return last
        scores = self.alignment.score_gaps(node.start)
        candidates = [
            index
            for index in range(min_index, last + 1)
            if not any(start < index < end for start, end in pair_ranges)
        ]
        return max(candidates, key=lambda index: (first < index < last, scores[index]))

    def _position_standalone(self, tag: MaskedSpan, gap_index: int) -> TagPosition:
        before, after = self._split_source_gap(tag)
        is_last = self.masked.offsets[tag] >= len(self.masked.plain.rstrip(f" {WORD_BOUNDARY}"))
        if is_last and gap_index == len(self.target):
            offset = len(self.target.text)
        elif tag.role != "close" and " " not in after and (" " in before or tag.role == "open"):
            offset = self._find_offset_before(tag, gap_index)
        else:
            offset = self._find_offset_after(tag, gap_index)
        return TagPosition(tag, offset, is_standalone=True)

    def _position_by_characters(self, node: TagNode, start: int, end: int) -> list[TagPosition]:
        """Place all tags of `node` in proportion, which is exact if the words were copied."""
        assert node.closing
        source_start = self.source.starts[node.start]
        source_length = self.source.ends[node.end - 1] - source_start
        target_start = self.target.starts[start]
        target_length = self.target.ends[end - 1] - target_start
        tags = [tag for tag in self.masked.tags if node.opening <= tag <= node.closing]
        positions = []
        for tag in tags:
            fraction = min(max((self.masked.offsets[tag] - source_start) / source_length, 0), 1)
            offset = round(fraction * target_length)
            if 0 < fraction < 1:
                offset = min(max(offset, 1), target_length - 1)
            positions.append(TagPosition(tag, target_start + offset))
        return positions

    def _split_source_gap(self, tag: MaskedSpan) -> tuple[str, str]:
        """Return the spaces and punctuation between `tag` and the source word on each side."""
        offset = self.masked.offsets[tag]
        start, end = self.source.get_gap(bisect_right(self.source.ends, offset))
        before = self.source.text[start:offset]
        after = self.source.text[offset:end]
        if tag.role != "standalone":  # a standalone tag in this gap brings its own space
            before = before.replace(f" {WORD_BOUNDARY}", "")
            after = after.replace(f"{WORD_BOUNDARY} ", "")
        return before.replace(WORD_BOUNDARY, ""), after.replace(WORD_BOUNDARY, "")

    def _find_offset_after(self, tag: MaskedSpan, gap_index: int) -> int:
        """Return the offset after a word and the punctuation that precedes `tag` in the source."""
        start, end = self.target.get_gap(gap_index)
        before, _ = self._split_source_gap(tag)
        return start + _match_punctuation(before, self.target.text[start:end])

    def _find_offset_before(self, tag: MaskedSpan, gap_index: int) -> int:
        """Return the offset before a word and the punctuation that follows `tag` in the source."""
        start, end = self.target.get_gap(gap_index)
        _, after = self._split_source_gap(tag)
        return end - _match_punctuation(after[::-1], self.target.text[start:end][::-1])


def _match_punctuation(source_gap: str, target_gap: str) -> int:
    """Return the length of the prefix of `target_gap` that corresponds to `source_gap`."""
    length = 0
    for character in source_gap.replace("…", "..."):
        remainder = target_gap[length:]
        if not character.isspace():
            remainder = remainder.lstrip()  # French has a space before a colon
        pair = character + remainder[:1]
        if pair in (2 * character, ".…") or _INTERCHANGEABLE.match(pair):
            length = len(target_gap) - len(remainder) + 1
    return length
