"""Edits between two token lists."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Indel


class TokenEdit(NamedTuple):
    """Replaces the tokens with indices `start:end` by `tokens`."""

    start: int
    end: int
    tokens: list[str]

    def shift(self, offset: int) -> TokenEdit:
        """Return the edit with `offset` added to its start and end."""
        return TokenEdit(self.start + offset, self.end + offset, self.tokens)


class _DiffBlock(NamedTuple):
    source_start: int
    source_end: int
    target_start: int
    target_end: int


def compute_token_edits(source: Sequence[str], target: Sequence[str]) -> list[TokenEdit]:
    """Return the edits that turn the tokens `source` into `target`, in order.

    A run of words that are replaced one for one gives an edit for each word. A word that moves by
    one position gives a single edit.
    """
    edits = []
    for start, end, target_start, target_end in _find_diff_blocks(source, target):
        old_tokens = source[start:end]
        new_tokens = list(target[target_start:target_end])
        is_word_for_word = (
            len(old_tokens) == len(new_tokens)
            and "".join([*old_tokens, *new_tokens]).isalpha()
            and set(old_tokens).isdisjoint(new_tokens)
        )
        if is_word_for_word:
            for index, word in enumerate(new_tokens, start):
                edits.append(TokenEdit(index, index + 1, [word]))
        else:
            edits.append(TokenEdit(start, end, new_tokens))
    return edits


def _find_diff_blocks(source: Sequence[str], target: Sequence[str]) -> list[_DiffBlock]:
    """Return the differing ranges. Adjacent ones are merged, as are the two halves of a move."""
    blocks: list[_DiffBlock] = []
    for opcode in Indel.opcodes(source, target):
        if opcode.tag == "equal":
            continue
        if blocks and opcode.src_start - blocks[-1].source_end <= 1:
            source_start, previous_end, target_start, _ = blocks[-1]
            old_tokens = source[source_start : opcode.src_end]
            new_tokens = target[target_start : opcode.dest_end]
            if opcode.src_start == previous_end or sorted(old_tokens) == sorted(new_tokens):
                blocks[-1] = _DiffBlock(source_start, opcode.src_end, target_start, opcode.dest_end)
                continue
        blocks.append(
            _DiffBlock(opcode.src_start, opcode.src_end, opcode.dest_start, opcode.dest_end)
        )
    return blocks


def apply_token_edits(tokens: Sequence[str], edits: Iterable[TokenEdit]) -> list[str]:
    """Return `tokens` after `edits`, which must be in order and must not overlap."""
    result: list[str] = []
    previous_end = 0
    for start, end, new_tokens in edits:
        result += [*tokens[previous_end:start], *new_tokens]
        previous_end = end
    return [*result, *tokens[previous_end:]]
