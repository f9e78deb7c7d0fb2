"""The input files of `everything.py`: a small set, and one of ten times the typical size."""

import gzip
import html
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

from common import (
    MARIAN_MODEL,
    WORK,
    get_data_path,
    read_data_lines,
    write_distinct_pairs,
    write_lines,
)

import tulkur


class WorkloadSize(NamedTuple):
    """The sizes of a workload's inputs."""

    sentence_count: int  # to translate or score
    paragraph_count: int  # in a document
    pair_count: int  # in a corpus


class DocumentTemplate(NamedTuple):
    """A document format. `paragraph` takes a sentence in three parts, and the paragraph number."""

    header: str
    paragraph: str
    footer: str


SIZES = {"small": WorkloadSize(10, 10, 1000), "large": WorkloadSize(20_000, 5000, 100_000)}
DOCUMENTS = {
    "md": DocumentTemplate("", "{0} **{1}** {2}\n", ""),
    "html": DocumentTemplate("<html><body>", "<p>{0} <b>{1}</b> {2}</p>", "</body></html>"),
    "srt": DocumentTemplate("", "{3}\n00:00:01,000 --> 00:00:02,000\n{0} {1}\n{2}\n", ""),
    "po": DocumentTemplate("", 'msgctxt "{3}"\nmsgid "{0} {1} %s {2}"\nmsgstr ""\n', ""),
    "xlf": DocumentTemplate(
        '<xliff version="1.2"><file source-language="en"><body>',
        '<trans-unit id="{3}"><source>{0} <g id="1">{1}</g> {2}</source></trans-unit>',
        "</body></file></xliff>",
    ),
}


def repeat_to_length(items, length):
    """Return a list of `length` elements that cycles through `items`."""
    return list(islice(cycle(items), length))


def get_corrector_directory():
    """Return the directory of a small corrector, and train it on first use."""
    directory = WORK / "corrector"
    if not (directory / "corrector.json").exists():
        tulkur.train_corrector(directory, text=get_data_path("multi30k/train.en"), updates=400)
    return directory


class Workload:
    """The input files of one size. The expensive ones are created on first use."""

    def __init__(self, size_name):
        self.directory = WORK / size_name
        self.directory.mkdir(parents=True, exist_ok=True)
        self.size = SIZES[size_name]
        self.sentence_count = self.size.sentence_count
        self.output_path = self.directory / "out"
        self.source_lines = repeat_to_length(
            read_data_lines("multi30k/train.en"), self.sentence_count
        )
        target_lines = repeat_to_length(read_data_lines("multi30k/train.de"), self.sentence_count)
        self.text = [self.source_lines, target_lines]
        self.pairs = list(zip(self.source_lines, target_lines, strict=True))
        self.source = self._write_file("text.en", self.source_lines)
        self.target = self._write_file("text.de", target_lines)
        glossary_rows = ["dog,Köter", "bicycle,Drahtesel", "street,Gasse"]
        self.terms = self._write_file("terms.csv", glossary_rows)

    def _write_file(self, filename, text_lines):
        return write_lines(self.directory / filename, text_lines)

    def _translate_source(self, filename, *flags):
        from tulkur.cli.main import build_app

        output_path = self.directory / filename
        arguments = ["translate", "-m", MARIAN_MODEL, "-i", self.source, "-o", output_path]
        build_app()([*map(str, arguments), *flags], result_action="return_value")
        return output_path

    @cached_property
    def output(self):
        """The path of the translation of `source`."""
        return self._translate_source("output.de")

    @cached_property
    def n_best(self):
        """The path of the 4-best lists for `source`."""
        return self._translate_source("output.nbest", "--n-best", "4")

    @cached_property
    def corpus(self):
        """The source and target paths of a parallel corpus without duplicates."""
        return write_distinct_pairs("europarl", self.size.pair_count, self.directory)

    @cached_property
    def m2(self):
        """The path of an M2 file that repeats the CoNLL-2014 test set."""
        text = gzip.decompress(get_data_path("conll/test2014.m2").read_bytes()).decode().strip()
        blocks = repeat_to_length(text.split("\n\n"), self.sentence_count)
        return self._write_file("gold.m2", (f"{block}\n" for block in blocks))

    def write_document(self, suffix):
        """Write a document in the format `suffix`, and return its path."""
        template = DOCUMENTS[suffix]
        paragraphs = []
        for number, line in enumerate(self.source_lines[: self.size.paragraph_count], 1):
            escaped_line = html.escape(line.replace('"', ""), quote=False)
            paragraphs.append(template.paragraph.format(*escaped_line.split(" ", 2), number))
        parts = filter(None, (template.header, *paragraphs, template.footer))
        return self._write_file(f"document.{suffix}", parts)

    def write_repeated_data(self, name):
        """Write the data file `name`, repeated to the sentence count, and return the path."""
        repeated_lines = repeat_to_length(read_data_lines(name), self.sentence_count)
        return self._write_file(name.replace("/", "-"), repeated_lines)
