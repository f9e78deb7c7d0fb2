"""Edit tags, which describe a correction with one label for each word (Omelianchuk et al. 2020).

A sentence has one more tag than words. The last belongs to its end, and can only insert.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Operation = Literal[
    "keep", "delete", "replace", "suffix", "capitalize", "lowercase", "join", "swap", "unknown"
]


class EditTag(NamedTuple):
    """Inserts words before a word, and applies `operation` to that word.

    `join` and `swap` also consume the next word, whose own tag is then `KEEP`.
    """

    operation: Operation
    old_text: str = ""  # the suffix that is removed
    new_text: str = ""  # the replacement, the new suffix, or the text between two joined words
    inserted_text: str = ""


KEEP = EditTag("keep")
UNKNOWN = EditTag("unknown")  # marks an error whose correction has no tag in the vocabulary


class TagVocabulary:
    """The tags that a tagger predicts. It must have `KEEP` and `UNKNOWN`."""

    def __init__(self, tags: Sequence[EditTag]) -> None:
        self.tags = tags
        self.ids = {tag: tag_id for tag_id, tag in enumerate(tags)}
        self.keep_id = self.ids[KEEP]
        self.unknown_id = self.ids[UNKNOWN]

    def find_ids(self, tag: EditTag) -> list[int]:
        """Return the id of `tag`, or else the ids of its operation and of its insertion."""
        if tag in self.ids:
            return [self.ids[tag]]
        parts = (tag._replace(inserted_text=""), KEEP._replace(inserted_text=tag.inserted_text))
        return [self.ids.get(part, self.unknown_id) for part in parts if part != KEEP]
