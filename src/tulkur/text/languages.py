"""One language type for models, files, flags and protocols, built on langcodes and Babel."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import langcodes

MAX_CODE_LENGTH = 64
# Codes of OPUS and M2M100, and English names, that neither the IANA registry nor CLDR has.
_NONSTANDARD_CODES = {
    "pob": "pt-BR",
    "jap": "ja",
    "ns": "nso",
    "zhs": "zh-Hans",
    "zht": "zh-Hant",
    "bengali": "bn",
    "bokmål": "nb",
    "farsi": "fa",
    "nynorsk": "nn",
    "slovene": "sl",
}
# These are ISO 639-3 codes too, but users write them for the sides of a corpus.
_SIDE_LABELS = {"src", "tgt", "trg"}
_POSIX_MODIFIERS = {"latin": "Latn", "cyrillic": "Cyrl", "devanagari": "Deva"}
_NORWEGIAN_CODES = {"no", "nb"}
_SPECIAL_CODES = {"mis", "mul", "und", "zxx"}


class Language(str):
    """A canonical BCP 47 tag, such as `de` or `pt-BR`.

    The constructor accepts BCP 47 tags, POSIX locales (`pt_BR`, `sr@latin`), ISO 639-3 codes
    (`deu`, `deu_Latn`) and English names. An unregistered modifier becomes a private-use subtag:
    `de@formal` is `de-x-formal`. Any other text is kept in lower case, so that a user's own labels
    still compare equal.
    """

    __slots__ = ()

    def __new__(cls, code: str) -> Self:
        if len(code) > MAX_CODE_LENGTH:  # keeps client input out of the caches
            return super().__new__(cls, code)
        return super().__new__(cls, _standardize_code(code))

    @property
    def base(self) -> str:
        """The primary language subtag: `pt` for `pt-BR`."""
        return self.partition("-")[0]

    @property
    def is_valid(self) -> bool:
        """Whether this is a registered tag, and not a user's own label."""
        return _parse_tag(self) is not None

    @property
    def is_individual(self) -> bool:
        """Whether this is one registered language, unlike `mul` or the collection `gem`."""
        if not self.is_valid or self.base in _SPECIAL_CODES:
            return False
        return len(self.base) == 2 or self.base not in _load_collection_codes()

    @property
    def macrolanguage(self) -> str:
        """The code of the enclosing macrolanguage (`zh` for `yue`), or else `base`."""
        from langcodes.data_dicts import MACROLANGUAGES

        return str(MACROLANGUAGES.get(self.base, self.base))

    @property
    def alpha3(self) -> str:
        """The ISO 639-3 code of the primary language, or `base` for a user's own label."""
        tag = _parse_tag(self.base)
        return tag.to_alpha3() if tag is not None else self.base

    @property
    def region(self) -> str | None:
        """The explicit region subtag: `BR` for `pt-BR`."""
        tag = _parse_tag(self)
        return tag.territory if tag is not None else None

    @property
    def script(self) -> str | None:
        """The ISO 15924 code of the explicit or most likely script."""
        tag = _parse_tag(self)
        return tag.maximize().script if tag is not None else None

    @property
    def posix(self) -> str:
        """The gettext spelling: `pt_BR`, `sr@latin`, `ca@valencia`."""
        tag = _parse_tag(self)
        if tag is None:
            return self.replace("-", "_")
        modifier_by_script = {script: modifier for modifier, script in _POSIX_MODIFIERS.items()}
        script_modifier = modifier_by_script.get(tag.script or "")
        script = None if script_modifier else tag.script
        locale = "_".join(filter(None, [self.base, script, tag.territory]))
        modifier = script_modifier or "".join(tag.variants or ()) or self.partition("-x-")[2]
        return f"{locale}@{modifier}" if modifier else locale

    @property
    def english_name(self) -> str:
        """The CLDR name of the primary language, or the tag itself if CLDR has none."""
        return _load_english_names().get(self.base, str(self))

    @property
    def is_right_to_left(self) -> bool:
        return self.script in {"Adlm", "Arab", "Hebr", "Nkoo", "Rohg", "Syrc", "Thaa"}

    def has_same_base(self, code: str) -> bool:
        """Return whether `code` is this language in any script or region."""
        other_base = Language(code).base
        return self.base == other_base or {self.base, other_base} == _NORWEGIAN_CODES

    def matches(self, code: str) -> bool:
        """Return whether text in `code` is in this language.

        `de` matches `de-DE` and `de-CH`, which do not match each other. Scripts must agree, so
        `zh-CN` matches `zh-Hans` and `sr` does not match `sr-Latn`.
        """
        other = Language(code)
        if self == other:
            return True
        if not (self.has_same_base(other) and self.is_valid and other.is_valid):
            return False
        regions = {self.region, other.region} - {None}
        return self.script == other.script and len(regions) < 2

    def select_matches(self, codes: Iterable[str]) -> list[str]:
        """Return the `codes` that spell this tag or, if there are none, those that match it."""
        codes = list(codes)
        exact_matches = [code for code in codes if Language(code) == self]
        return exact_matches or [code for code in codes if self.matches(code)]


def _parse_tag(tag: str) -> langcodes.Language | None:
    """Parse `tag` without its private-use subtags. Returns None if it is not registered."""
    import langcodes

    public_tag = tag.partition("-x-")[0]
    if len(tag) > MAX_CODE_LENGTH or public_tag in _SIDE_LABELS:
        return None
    return langcodes.get(public_tag) if langcodes.tag_is_valid(public_tag) else None


@lru_cache(4096)
def _standardize_code(code: str) -> str:
    import langcodes

    label = code.strip().lower().replace("_", "-")
    locale, _, modifier = label.partition("@")
    public_tag, _, private_use = locale.partition(".")[0].partition("-x-")
    language, *subtags = public_tag.split("-")
    if language in _NONSTANDARD_CODES:
        language = _NONSTANDARD_CODES[language]
    elif len(language) > 3:
        names = _load_english_names()
        language = next((key for key in names if names[key].lower() == language), language)
    if modifier in _POSIX_MODIFIERS:
        subtags.insert(0, _POSIX_MODIFIERS[modifier])
    elif modifier and modifier != "euro":
        subtags.append(modifier)
    tag = "-".join([language, *subtags])
    if subtags and _parse_tag(tag) is None and len(subtags[-1]) > 3 and subtags[-1].isalnum():
        tag, _, private_use = tag.rpartition("-")  # as in de@formal and de_DE_formal
    if _parse_tag(tag) is None:
        return label
    tag = langcodes.standardize_tag(tag, macro=True)
    return f"{tag}-x-{private_use}" if private_use else tag


@cache
def _load_english_names() -> dict[str, str]:
    from babel import Locale

    return dict(Locale("en").languages)


@cache
def _load_collection_codes() -> frozenset[str]:
    from langcodes.registry_parser import parse_registry

    return frozenset(
        entry["Subtag"] for entry in parse_registry() if entry.get("Scope") == "collection"
    )
