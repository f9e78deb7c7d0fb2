"""A corrected line in each of the output formats of `correct`."""

import json

from tulkur.correction.edits import Correction, Edit, EditType, apply_edits
from tulkur.correction.settings import Format
from tulkur.formats.m2 import format_m2
from tulkur.text.token_edits import TokenEdit

M2_TYPES: dict[EditType, str] = {
    "spelling": "SPELL",
    "punctuation": "PUNCT",
    "case": "ORTH",
    "word form": "MORPH",
    "word order": "WO",
}
PLAIN_DIFF_TEMPLATES = ("[-{}-]", "{{+{}+}}")
COLOR_DIFF_TEMPLATES = ("\x1b[31;9m{}\x1b[0m", "\x1b[32;4m{}\x1b[0m")


def format_correction(
    correction: Correction, output_format: Format, line_number: int, use_color: bool
) -> str:
    """Return one line's output, to which the caller appends a line terminator."""
    if output_format == "diff":
        return _format_diff(correction, use_color)
    if output_format == "json":
        record = {
            "line": line_number,
            "text": correction.original,
            "corrected": correction.text,
            "edits": [edit._asdict() for edit in correction.edits],
        }
        if correction.has_other_language:
            record["other_language"] = True
        return json.dumps(record, ensure_ascii=False)
    if output_format == "m2":
        edits = (
            (
                token_edit.start,
                token_edit.end,
                _get_m2_edit_type(edit, token_edit),
                " ".join(token_edit.tokens),
            )
            for edit, token_edit in zip(correction.edits, correction.token_edits, strict=True)
        )
        return format_m2(["_".join(token.split()) for token in correction.tokens], edits)
    return correction.text


def _get_m2_edit_type(edit: Edit, token_edit: TokenEdit) -> str:
    """Return ERRANT's type, or one in its notation: M (missing), R (replaced), U (unnecessary)."""
    operation = "R" if token_edit.tokens else "U"
    if token_edit.start == token_edit.end:
        operation = "M"
    return edit.errant_type or f"{operation}:{M2_TYPES.get(edit.type, 'OTHER')}"


def _format_diff(correction: Correction, use_color: bool) -> str:
    deletion, insertion = COLOR_DIFF_TEMPLATES if use_color else PLAIN_DIFF_TEMPLATES
    marked_edits = []
    for edit in correction.edits:
        deleted = deletion.format(edit.original) if edit.original else ""
        inserted = insertion.format(edit.replacement) if edit.replacement else ""
        marked_edits.append(edit._replace(replacement=deleted + inserted))
    return apply_edits(correction.original, marked_edits)
