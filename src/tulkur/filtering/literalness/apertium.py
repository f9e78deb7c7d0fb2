"""Translates and analyzes with an Apertium language pair. Lines do not affect each other."""

import os
import re
import shlex
import shutil
import subprocess
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tulkur.errors import TulkurError
from tulkur.filtering.literalness.analysis import AnalyzedSentence
from tulkur.text.words import fold_word, split_words

_RESERVED_CHARACTER = re.compile(r"[\\^$/<>@\[\]{}]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_ESCAPED_CHARACTER = re.compile(r"\\(.)")
_UNIT_OR_BLANK = re.compile(r"\^((?:\\.|[^\\$])*)\$|((?:\\.|[^\\^])+)")
_UNIT_FIELD = re.compile(r"(?:\\.|[^\\/])+")
_TAG_OR_MARK = re.compile(r"(?<!\\)<[^<>]*>|^\*|(?<=.)#")
_LINE_END = "[][\n]"  # without it and a NUL, words move from one line to the next
Command = list[str]


def _escape_line(text: str) -> str:
    text = unicodedata.normalize("NFC", _CONTROL_CHARACTER.sub(" ", text))
    return _RESERVED_CHARACTER.sub(r"\\\g<0>", text)


def _unescape_text(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(r"\1", text)


class ApertiumMode:
    """One direction of a language pair, such as spa-ita, that is installed or in `directory`."""

    def __init__(self, name: str, directory: Path | None) -> None:
        program = shutil.which("apertium")
        if not program:
            raise TulkurError("--apertium needs the apertium program; install it with the pair")
        default_directory = (
            os.environ.get("APERTIUM_DATADIR")
            or Path(program).resolve().parents[1] / "share/apertium"
        )
        self.name = name
        self.directory = (directory or Path(default_directory)).resolve()
        self.mode_path = self.directory / "modes" / f"{name}.mode"
        available_modes = sorted(path.stem for path in self.mode_path.parent.glob("*.mode"))
        if name not in available_modes:
            raise TulkurError(
                f"Apertium has no mode {name} in {self.directory}. "
                f"Available modes: {', '.join(available_modes) or 'none'}. Install the pair, or "
                "name the directory of the compiled pair with --apertium-dir."
            )

    def find_reverse_mode(self) -> ApertiumMode | None:
        """Return the mode for the opposite direction, if the pair has one."""
        languages = self.name.split("-")[:2]
        name = "-".join(reversed(languages))
        if not self.mode_path.with_name(f"{name}.mode").is_file():
            return None
        return ApertiumMode(name, self.directory)

    def translate(self, texts: Sequence[str]) -> list[str]:
        """Return the translation of each text, with Apertium's marks for unknown words."""
        command = ["apertium", "-d", str(self.directory), "-z", "-f", "none", self.name]
        return list(map(_unescape_text, self.run_pipeline([command], texts)))

    def build_tagger_pipeline(self) -> list[Command] | None:
        """Return the mode's commands up to its tagger, or None if it has no tagger."""
        commands: list[Command] = []
        for stage in self.mode_path.read_text("utf-8").split(" | "):
            program, *arguments = (word for word in shlex.split(stage) if word not in ("$1", "$2"))
            if Path(program).name == "apertium-tagger":
                return [*commands, [program, "-z", "-p", *arguments]]  # -p keeps surface forms
            commands.append([program, "-z", *arguments])
        return None

    def run_pipeline(self, commands: list[Command], texts: Sequence[str]) -> list[str]:
        """Pipe `texts` through `commands`, and return the output for each text.

        Raises:
            TulkurError: If a program is missing, or the number of outputs is wrong.
        """
        stream = "".join(f"{_escape_line(text)}{_LINE_END}\0" for text in texts).encode()
        error_output = b""
        for command in commands:
            try:
                process = subprocess.run(
                    command, input=stream, capture_output=True, cwd=self.directory
                )
            except FileNotFoundError:
                raise TulkurError(
                    f"Apertium's {self.name} needs {command[0]}; install it"
                ) from None
            stream = process.stdout
            error_output += process.stderr
        # Apertium exits with status 0 even if it loses text, so the outputs must be counted.
        outputs = [
            segment.replace(_LINE_END, "")
            for segment in stream.decode(errors="replace").split("\0")
            if _LINE_END in segment
        ]
        if len(outputs) != len(texts):
            raise TulkurError(
                f"Apertium's {self.name} returned {len(outputs)} lines for {len(texts)}. "
                "Check that the pair and its tools (such as cg3) are installed. "
                f"{error_output.decode(errors='replace')[:300]}"
            )
        return outputs


class ApertiumAnalyzer:
    """An `Analyzer` whose words are Apertium's lexical units, so `a pesar de` is one word."""

    def __init__(self, mode: ApertiumMode, tagger_pipeline: list[Command]) -> None:
        self.mode = mode
        self.tagger_pipeline = tagger_pipeline
        self.lemma_source = f"Apertium's {mode.name}"

    def analyze_sentences(self, texts: Sequence[str]) -> list[AnalyzedSentence]:
        """Return the words, lemmas and tags of each text."""
        if not texts:
            return []
        return list(map(_parse_tagger_output, self.mode.run_pipeline(self.tagger_pipeline, texts)))

    def get_match_key(self, lemma: str) -> str:
        """Return `lemma` itself: Apertium's lemmas must match exactly."""
        return lemma


def _parse_tagger_output(stream: str) -> AnalyzedSentence:
    """Parse lexical units of the form `^surface/analysis$`, and the blanks between them."""
    words = []
    lemmas = []
    analyses = []
    for unit, blank in _UNIT_OR_BLANK.findall(stream):
        fields = _UNIT_FIELD.findall(unit)
        if fields:
            surface_form, *readings = fields
            analysis = readings[0] if readings else surface_form
            words.append(_unescape_text(surface_form))
            lemmas.append(fold_word(_unescape_text(_TAG_OR_MARK.sub("", analysis))))
            analyses.append(analysis)
        for word in split_words(_unescape_text(blank)):  # punctuation that Apertium skips
            words.append(word)
            lemmas.append(fold_word(word))
            analyses.append("")
    return AnalyzedSentence(words, lemmas, analyses)
