"""The names under which OPUS-MT's models are published on Hugging Face."""

from tulkur.text.languages import Language

NAME_PREFIX = "Helsinki-NLP/opus-mt-"
# OPUS-MT's spelling of canonical codes.
_CODES = {"fil": "tl", "nb": "no", "bik": "bcl"}
# OPUS-MT has models under these codes, which are otherwise merged into their macrolanguage.
_LITERAL_CODES = {"swc", "tw"}
_ROMANCE_CODES = ("an", "co", "fur", "la", "lij", "lmo", "nap", "oc", "rm", "scn", "vec", "wa")
# The directions that have no model named after their two codes.
_IRREGULAR_NAMES = {
    **{("en", code): "en-ROMANCE" for code in _ROMANCE_CODES},
    **{(code, "en"): "ROMANCE-en" for code in (*_ROMANCE_CODES, "pt", "ro") if code != "wa"},
    **{("en", code): f"tc-big-en-{code}" for code in ("lt", "lv", "pt", "tr")},
    **{(code, "en"): f"tc-big-{code}-en" for code in ("el", "he", "lt")},
    **{("en", code): "en-zls" for code in ("hr", "sl", "sr")},
    **{(code, "en"): "zls-en" for code in ("hr", "sl", "sr")},
    ("en", "ja"): "en-jap",
    ("en", "no"): "en-gmq",
    ("no", "en"): "gmq-en",
    ("en", "pl"): "en-zlw",
}


def find_opus_mt_model(source_language: str, target_language: str) -> str:
    """Return the Hugging Face name of OPUS-MT's model for a direction, without network access."""
    direction = (_spell_code(source_language), _spell_code(target_language))
    return NAME_PREFIX + _IRREGULAR_NAMES.get(direction, "-".join(direction))


def _spell_code(code: str) -> str:
    language = Language(code)
    if code in _LITERAL_CODES or not language.is_valid:  # ROMANCE is case-sensitive
        return code
    return _CODES.get(language.base, language.base)
