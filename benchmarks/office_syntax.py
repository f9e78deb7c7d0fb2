"""Checks that translated DOCX and PPTX files keep everything but their text.

    python benchmarks/office_syntax.py PATH... [--model NAME] [--schemas DIRECTORY]

A path is a file or a directory of files. Without `--model`, a seeded mock reorders the words and
tags and emits syntax characters. A result is broken if python-docx or python-pptx opens only the
original, if lxml finds a change to anything but text, or if a part has new errors against the
ISO 29500 Transitional schemas in `--schemas`. A rewrite that changes no text must return the file.
"""

import argparse
import io
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import docx
import pptx
from lxml import etree

import tulkur
from tulkur.errors import TulkurError
from tulkur.formats.document import BINARY_FORMATS, SUFFIXES, Document
from tulkur.formats.inline_markup import LineTranslation
from tulkur.text.settings import DocumentSettings

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from office_structure import find_differences, iter_changed_parts
from shuffling import shuffle_line

FORMATS = {suffix: format for format in BINARY_FORMATS for suffix in SUFFIXES[format].split()}
SCHEMA_FILES = {
    "wordprocessingml/2006/main": "wml.xsd",
    "presentationml/2006/main": "pml.xsd",
    "drawingml/2006/chart": "dml-chart.xsd",
    "drawingml/2006/diagram": "dml-diagram.xsd",
}
EXTENSION = re.compile(r"\{http://schemas\.microsoft\.com/|.*markup-compatibility|.*XML/1998")


def can_open(data, format):
    """Return whether python-docx or python-pptx reads the text of the file."""
    with suppress(Exception):
        if format == "docx":
            paragraphs = docx.Document(io.BytesIO(data)).paragraphs
        else:
            slides = pptx.Presentation(io.BytesIO(data)).slides
            paragraphs = [s for slide in slides for s in slide.shapes if s.has_text_frame]
        return all(isinstance(paragraph.text, str) for paragraph in paragraphs)
    return False


class SchemaResolver(etree.Resolver):
    """Removes the references to `xml:space`, whose schema the standard does not include."""

    def resolve(self, url, public_id, context):
        content = re.sub(rb'<xsd:attribute ref="xml:space"[^>]*/>', b"", Path(url).read_bytes())
        return self.resolve_string(content, context, base_url=url)


@cache
def load_schema(path):
    parser = etree.XMLParser()
    parser.resolvers.add(SchemaResolver())
    return etree.XMLSchema(etree.parse(str(path), parser))


def list_schema_errors(root, schema_directory):
    """Return the distinct validation errors of a part. Removes the extensions from `root`."""
    namespace = etree.QName(root).namespace.removeprefix("http://schemas.openxmlformats.org/")
    if namespace not in SCHEMA_FILES:
        return set()
    for element in list(root.iter("{*}*")):
        if EXTENSION.match(element.tag):
            element.getparent().remove(element)
        for name in filter(EXTENSION.match, element.keys()):
            del element.attrib[name]
    schema = load_schema(schema_directory / SCHEMA_FILES[namespace])
    schema.validate(root)
    return {
        re.sub(r"\{.*?\}", "", error.message).partition(" Expected")[0]
        for error in schema.error_log
    }


def find_problems(source, translation, format, arguments, counts):
    """Return a message for each check that `translation` fails, and update `counts`."""
    problems = []
    if can_open(source, format):
        counts[f"opened by python-{format}"] += 1
        if not can_open(translation, format):
            problems.append(f"python-{format} cannot open it")
    if translation == source:
        return problems
    counts["changed"] += 1
    if not arguments.skip_structure:
        problems += find_differences(source, translation)
    if arguments.schemas:
        for name, *roots in iter_changed_parts(source, translation):
            expected, actual = (list_schema_errors(root, arguments.schemas) for root in roots)
            problems += [f"{name}: {error}" for error in actual - expected]
    return problems


def create_translate_function(arguments):
    if not arguments.model:
        return lambda lines: [LineTranslation(shuffle_line(line, arguments.seed)) for line in lines]
    translator = tulkur.Translator(
        arguments.model,
        source_language=arguments.source,
        target_language=arguments.target,
        threads=1,
    )
    return lambda lines: [
        best for best, *_ in translator.stream(lines, warn=False, beam=arguments.beam)
    ]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--schemas", type=Path, help="directory with wml.xsd and pml.xsd")
    parser.add_argument(
        "--skip-structure", action="store_true", help="for a target with another direction"
    )
    parser.add_argument("--output-directory", type=Path, help="receives each translation")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    translate_lines = create_translate_function(arguments)
    paths = [file for path in arguments.paths for file in [path, *sorted(path.rglob("*"))]]
    counts = Counter(files=0, refused=0, broken=0)
    cpu_seconds = 0.0
    for path in paths:
        if not (format := FORMATS.get(path.suffix.lower())):
            continue
        counts["files"] += 1
        source = path.read_bytes()
        try:
            start_time = time.process_time()
            document = Document(
                source, format, arguments.source, arguments.target, DocumentSettings()
            )
            cpu_seconds += time.process_time() - start_time
            translations = translate_lines(document.lines)
            start_time = time.process_time()
            result = document.apply(translations)
            cpu_seconds += time.process_time() - start_time
        except TulkurError as error:
            counts["refused"] += 1
            if can_open(source, format):
                counts["refused, but opened by its parser"] += 1
                print(f"{path}: refused: {error}")
            continue
        counts.update(asdict(result.statistics))
        counts.update(f"flag {flag}" for _, flags in result.flagged_units for flag in flags)
        problems = find_problems(source, result.text, format, arguments, counts)
        if document.apply(list(map(LineTranslation, document.lines))).text != source:
            problems.append("a rewrite without changes returns another file")
        if problems:
            counts["broken"] += 1
            print(path, *(problem[:160] for problem in problems[:4]), sep="\n  ")
        if arguments.output_directory:
            arguments.output_directory.mkdir(parents=True, exist_ok=True)
            (arguments.output_directory / path.name).write_bytes(result.text)
    print(
        ", ".join(f"{name}: {count}" for name, count in counts.items() if count or name == "broken")
    )
    print(f"CPU time without translation: {cpu_seconds:.1f} s")
    return 1 if counts["broken"] else 0


if __name__ == "__main__":
    sys.exit(main())
