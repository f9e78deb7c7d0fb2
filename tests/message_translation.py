"""Translates single messages with stand-ins for a model."""

import random
import re

from tulkur.formats.inline_markup import DocumentContext, LineTranslation, join_parts
from tulkur.formats.messages import MessageTranslator
from tulkur.text.languages import Language

CODE = r"</?z+\d+/?>|\{z+\d+\}"


def uppercase_line(line):
    return re.sub(f"({CODE})|.", lambda match: match[1] or match[0].upper(), line)


def swap_placeholders(line):
    """Reverse the order of the placeholders, as a language with another word order would."""
    placeholders = re.findall(r"\{z+\d+\}", line)
    return re.sub(r"\{z+\d+\}", lambda _: placeholders.pop(), uppercase_line(line))


def make_scrambler(seed, separators):
    """Return a model that shuffles words and placeholders, and joins them with `separators`."""

    def scramble_line(line):
        generator = random.Random(f"{seed} {line}")
        tokens = re.findall(rf"{CODE}|[^\W_]+", line)
        words = [token for token in tokens if not token.startswith("<")]
        generator.shuffle(words)
        tokens = [token if token.startswith("<") else words.pop() for token in tokens]
        return "".join(token + generator.choice(separators) for token in tokens) + "end"

    return scramble_line


def translate_message(source, *format_flags, model=uppercase_line, language="de", catalog=()):
    """Return the translation of `source`, which is text or a list of parts, and its flags."""
    parts = [source] if isinstance(source, str) else source
    context = DocumentContext(lambda line: LineTranslation(model(line)), None, Language(language))
    translator = MessageTranslator(context, [join_parts(parts, str), *catalog])
    with context.open_unit() as unit:
        translation = translator.translate(parts, format_flags)
    return join_parts(translation or parts, str), unit.flags
