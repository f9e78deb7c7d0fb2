"""The options for training one model on several translation directions."""

import re
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from tulkur.settings import MULTIPLE_VALUES, Settings

DETECT_LANGUAGES = "auto"
_LANGUAGE_CODE = re.compile(r"[\w-]{1,32}")


def split_language_pair(value: str) -> tuple[str, str]:
    """Return the two codes of a value such as `en:pt-BR`. A missing code is empty."""
    first_code, _, second_code = value.partition(":")
    return first_code.strip(), second_code.strip()


class MultilingualSettings(Settings):
    """The languages of each corpus, and how their directions are sampled."""

    HELP_GROUP = "Multilingual training"

    corpus_langs: Annotated[list[str] | None, MULTIPLE_VALUES] = None
    """Languages of each corpus, such as en:de en:fr, or auto. Default: from headers or suffixes."""
    valid_langs: Annotated[list[str] | None, MULTIPLE_VALUES] = None
    """Languages of each validation corpus, in the form of --corpus-langs."""
    both_directions: bool = False
    """Also train from the target to the source of each corpus."""
    language_temperature: Annotated[float, Field(ge=1, le=1000)] = 2.0
    """Sampling temperature across directions. 1 is proportional to size; 100 is nearly uniform."""
    new_language: Annotated[list[str], MULTIPLE_VALUES] = []  # noqa: RUF012
    """Language to add to --init and the related language that it starts from, such as gsw:de."""

    @field_validator("corpus_langs", "valid_langs", "new_language")
    @classmethod
    def _check_language_pairs(
        cls, values: list[str] | None, info: ValidationInfo
    ) -> list[str] | None:
        is_new_language = info.field_name == "new_language"
        expected = "NEW:RELATED, such as gsw:de" if is_new_language else "a pair such as en:de"
        for value in values or ():
            if value == DETECT_LANGUAGES and not is_new_language:
                continue
            if not all(map(_LANGUAGE_CODE.fullmatch, split_language_pair(value))):
                raise ValueError(f"expected {expected}, got {value!r}")
        return values
