"""Translate resource files, and check each result with the parser that its applications use.

    apt-get install aapt android-framework-res default-jdk-headless gnustep-base-runtime ruby
    python benchmarks/resource_syntax.py --to ru DIRECTORY...
    python benchmarks/resource_syntax.py -m google-t5/t5-small --to de FILE...

Without a model, a scripted translator marks each word, reverses the placeholders, and inserts
characters that need quoting. The parsers are Python's json and plistlib, PyYAML and Ruby's Psych,
aapt2, java.util.Properties, and GNUstep's sfparse; none of Tulkur's takes part. A file passes if:

- its parser accepts the output;
- the output has the source's keys in order, and the target language's plural categories;
- values other than strings are equal, and each string has the source's placeholders and tags;
- the source's comments and line ends are all there;
- translating the source again into that output changes nothing.

The exit status is 1 if a file fails.
"""

import argparse
import json
import plistlib
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml
from babel import Locale

from tulkur import Translator, TulkurError
from tulkur.formats.document import RESOURCE_FORMATS, detect_format, encode_document
from tulkur.formats.inline_markup import DocumentStatistics, LineTranslation
from tulkur.text.placeholders import find_spans
from tulkur.text.settings import DocumentSettings
from tulkur.translation.documents import parse_file

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
MARK = "ж"
SPECIAL_TEXT = """ l'é "q": #1 & \\ 😀"""
PLURAL_KEY = re.compile(rf"(.*_|)({'|'.join(CATEGORIES)})")
SYNTAX = re.compile(
    r"\{\{[^{}]+\}\}|[%$]?\{\w+\}|\$t\([^()]*\)|\$[A-Za-z]\w*\$|\$\d(?!\d)|</?[a-zA-Z][\w:]*(?=[\s/>])"
    r"|%(?:\d+\$)?#@\w+@|(?<![\d%])%(?:\d+\$)?[.\d]*l*[sdfu@]|https?://[\w./-]*\w"
)
COMMENTS = {
    "yaml": re.compile(r"(?m)^\s*#.*"),
    "properties": re.compile(r"(?m)^\s*[#!].*"),
    "strings": re.compile(r"(?ms)^\s*(?:/\*.*?\*/|//[^\n]*)"),
    "android": re.compile(r"(?s)<!--.*?-->"),
    "stringsdict": re.compile(r"(?s)<!--.*?-->"),
}
JAVA_PROGRAM = """
import java.io.*;
import java.text.MessageFormat;
import java.util.*;
import java.util.stream.IntStream;

class Dump {
    public static void main(String[] paths) throws IOException {
        for (String path : paths) {
            var bundle = new PropertyResourceBundle(new FileInputStream(path));
            var dump = new PrintWriter(path + ".dump", "UTF-8");
            for (String key : new TreeSet<>(bundle.keySet())) {
                String value = bundle.getString(key);
                String arguments = "";
                try {
                    Object[] values = IntStream.range(701, 721).boxed().toArray();
                    String text = MessageFormat.format(value, values);
                    arguments = Arrays.stream(values).filter(v -> text.contains(v.toString()))
                        .toList().toString();
                } catch (IllegalArgumentException error) {}
                dump.print(key + "\\0" + value + "\\0" + arguments + "\\0");
            }
            dump.close();
        }
    }
}
"""
RUBY_PROGRAM = """
require "yaml"
def describe(value)
  return value.values.flat_map { describe(_1) } if value.is_a?(Hash)
  return value.flat_map { describe(_1) } if value.is_a?(Array)
  value.is_a?(String) ? [] : [value]
end
source, output = ARGV.map { describe(YAML.unsafe_load_file(_1)) }
abort "Psych reads other non-string values" if source != output
"""


def run_program(*arguments: str | Path) -> str:
    """Return the program's output, or raise ValueError with its first error."""
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if process.returncode:
        raise ValueError(f"{arguments[0]}: {(process.stderr or process.stdout)[:200]}")
    return process.stdout + process.stderr


def translate_by_script(line: str) -> str:
    """Mark each word, reverse the variables, and add `SPECIAL_TEXT` after the first word."""
    spans = find_spans(line)
    variables = [line[start:end] for start, end, _ in spans if line.startswith("{z", start)]
    pieces = []
    offset = 0
    for start, end, _ in spans:
        code = variables.pop() if line.startswith("{z", start) else line[start:end]
        pieces += [line[offset:start], code]
        offset = end
    pieces.append(line[offset:])
    pieces[::2] = [re.sub(r"\b[^\W\d_]+\b", rf"\g<0>{MARK}", text) for text in pieces[::2]]
    return "".join(pieces).replace(f"{MARK} ", f"{MARK}{SPECIAL_TEXT} ", 1)


def load_android(path: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "values", "strings.xml")
        copy.parent.mkdir()
        copy.write_bytes(path.read_bytes())
        run_program("aapt2", "compile", "--legacy", "-o", directory, copy)

    def get_content(element: ElementTree.Element) -> Any:
        if element.get("translatable") == "false":
            return ElementTree.tostring(element)  # bytes, so that they must be equal
        if element.tag == "plurals":
            return {item.get("quantity"): get_content(item) for item in element}
        if element.tag == "string-array":
            return [get_content(item) for item in element]
        if element.tag not in ("string", "item") or (element.text or "").startswith(("@", "?")):
            return ElementTree.tostring(element)
        children = (ElementTree.tostring(child, "unicode") for child in element)
        return (element.text or "") + "".join(children)

    root = ElementTree.parse(path).getroot()
    return {f"{element.tag} {element.attrib}": get_content(element) for element in root}


def load_properties(path: Path) -> dict[str, Any]:
    """Read the dump of `dump_properties`, with the arguments that MessageFormat shows."""
    fields = path.with_name(f"{path.name}.dump").read_bytes().decode().split("\0")
    entries = zip(fields[0::3], fields[1::3], fields[2::3], strict=False)
    return {key: {"text": value, "shown arguments": shown} for key, value, shown in entries}


def dump_properties(paths: Sequence[Path], directory: Path) -> None:
    (directory / "Dump.java").write_text(JAVA_PROGRAM)
    run_program("java", "-XX:TieredStopAtLevel=1", directory / "Dump.java", *paths)


def load_strings(path: Path) -> dict[Any, str]:
    """Parse the file with GNUstep, and return the text between its values as well."""
    if "seems ok" not in run_program("sfparse", path):
        raise ValueError(f"sfparse rejects {path}")
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    pieces = re.split(r'(?m)(?<==) *"((?:[^"\\]|\\.)*)"(?= *;)', text)
    return {tuple(pieces[0::2]): "", **dict(enumerate(pieces[1::2]))}


def load_xcstrings(path: Path, language: str) -> Any:
    """Return the catalog, with the localization of `language` under a fixed key."""
    catalog = json.loads(path.read_bytes())
    for key, entry in catalog["strings"].items():
        localizations = entry.pop("localizations", {})
        source = localizations.get(catalog["sourceLanguage"]) or {"stringUnit": {"value": key}}
        entry["others"] = json.dumps({c: v for c, v in localizations.items() if c != language})
        entry["others"] = entry["others"].encode()
        entry["localization"] = remove_states(localizations.get(language, source))
    return catalog


def remove_states(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: remove_states(child) for key, child in value.items() if key != "state"}


def compare_values(source: Any, output: Any, path: str, categories: set[str]) -> Iterator[str]:
    """Yield a description of each difference other than translated text and plural forms."""
    if type(source) is not type(output):
        yield f"{path}: {source!r:.60} became {output!r:.60}"
    elif isinstance(source, dict):
        yield from compare_mappings(source, output, path, categories)
    elif isinstance(source, list) and len(source) == len(output):
        for index, pair in enumerate(zip(source, output, strict=True)):
            yield from compare_values(*pair, f"{path}[{index}]", categories)
    elif isinstance(source, str):
        if find_syntax(source) != find_syntax(output):
            yield f"{path}: {source!r:.200} became {output!r:.200}"
    elif source != output:
        yield f"{path}: {source!r:.60} became {output!r:.60}"


def find_syntax(text: str) -> Any:
    """Return the placeholders and tags, without argument numbers. Variants may repeat them."""
    codes = Counter(re.sub(r"^%\d+\$", "%", code) for code in SYNTAX.findall(text))
    if re.search(r"\{\s*\w+\s*,\s*(?:plural|select|choice)", text):
        # The braces of a variant enclose text; benchmarks/message_syntax.py checks these messages.
        return set(re.findall(r"\{\s*(\w+)\s*,\s*(?:plural|select|choice)", text))
    return codes


def compare_mappings(
    source: dict[Any, Any], output: dict[Any, Any], path: str, categories: set[str]
) -> Iterator[str]:
    if "shown arguments" in source:
        is_pattern = "'" not in source["text"].replace("''", "") and "{" in source["text"]
        if is_pattern and source["shown arguments"] != output["shown arguments"]:
            yield f"{path}: MessageFormat reads other arguments in {output['text']!r:.200}"
        yield from compare_values(source["text"], output["text"], path, categories)
        return
    source_keys = {key: key for key in output if key in source}
    optional_keys = set()
    for key in source:
        match = PLURAL_KEY.fullmatch(str(key))
        if not match or match[2] != "other":
            continue
        if f"{match[1]}one" not in source and not path.startswith(".plurals"):
            continue
        forms = {match[1] + name for name in CATEGORIES}
        if not match[1] and {k for k in source if not k.startswith("NSString")} - forms:
            continue
        expected_keys = {match[1] + name for name in categories}
        if (output.keys() & forms) - {f"{match[1]}zero"} != expected_keys - {f"{match[1]}zero"}:
            yield f"{path}: plural forms {sorted(output.keys() & forms)}"
        optional_keys |= forms
        for form in output.keys() & forms:
            is_own_form = form in source and not any(
                compare_values(source[form], output[form], path, categories)
            )
            source_keys[form] = form if is_own_form else key
    if [k for k in source if k not in optional_keys] != [
        k for k in output if k not in optional_keys
    ]:
        yield f"{path}: the keys or their order changed"
    for key, source_key in source_keys.items():
        is_metadata = key in ("placeholders", "NSStringFormatValueTypeKey") or (
            str(key).startswith("@") and key != "@@locale"
        )
        if is_metadata and source[key] != output[key]:
            yield f"{path}.{key}: metadata changed"
        yield from compare_values(source[source_key], output[key], f"{path}.{key}", categories)


def check_file(source_path: Path, output_path: Path, format: str, language: str) -> list[str]:
    """Return the differences between the two files that translation does not explain."""
    loaders: dict[str, Callable[[Path], Any]] = {
        "json": lambda path: json.loads(path.read_bytes()),
        "yaml": lambda path: yaml.safe_load(path.read_bytes()),
        "android": load_android,
        "properties": load_properties,
        "strings": load_strings,
        "stringsdict": lambda path: plistlib.loads(path.read_bytes()),
        "xcstrings": lambda path: load_xcstrings(path, language),
    }
    source = loaders[format](source_path)
    output = loaders[format](output_path)
    problems = []
    if format == "yaml":
        run_program("ruby", "-e", RUBY_PROGRAM, source_path, output_path)
        if len(source) == 1 and str(*source).partition("-")[0] == "en":
            source = {language: source.popitem()[1]}
    categories = {*Locale.parse(language).plural_form.tags, "other"}
    problems += compare_values(source, output, "", categories)
    texts = [path.read_bytes().decode("latin-1") for path in (source_path, output_path)]
    if format in COMMENTS and len({tuple(COMMENTS[format].findall(text)) for text in texts}) > 1:
        problems.append("the comments changed")
    if len({frozenset(re.findall(r"\r\0?\n|\n", text)) for text in texts}) > 1:
        problems.append("the line ends changed")
    return problems


def translate_file(
    source_path: Path, output_path: Path, format: Any, language: str, translator: Translator | None
) -> DocumentStatistics:
    if translator:
        return translator.translate_file(source_path, output_path)
    document, encoding = parse_file(
        source_path.read_bytes(),
        source_path,
        output_path,
        format,
        None,
        ("en", language),
        DocumentSettings(),
    )
    result = document.apply([LineTranslation(translate_by_script(line)) for line in document.lines])
    output_path.write_bytes(encode_document(result.text, format, encoding))
    return result.statistics


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="+", type=Path, help="English files, or directories of them")
    parser.add_argument("-m", "--model", help="default: a scripted translator")
    parser.add_argument("--to", default="ru", help="target language")
    parser.add_argument("--out", type=Path, help="directory in which to keep the outputs")
    arguments = parser.parse_args()
    language = arguments.to
    translator = None
    if arguments.model:
        translator = Translator(
            arguments.model, source_language="en", target_language=language, threads=1
        )
    files = [f for path in arguments.paths for f in sorted([path, *path.rglob("*")]) if f.is_file()]
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*RESOURCE_FORMATS, "xcstrings")}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.out or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        results = []
        for index, path in enumerate(files):
            format = str(detect_format(path))
            source_path = directory / f"{index}-source-{path.name}"
            source_path.write_bytes(path.read_bytes())
            output_path = directory / f"{index}-output-{path.name}"
            output_path.unlink(missing_ok=True)
            counts[format]["files"] += 1
            try:
                statistics = translate_file(source_path, output_path, format, language, translator)
                output = output_path.read_bytes()
                translate_file(source_path, output_path, format, language, translator)
            except TulkurError as error:
                print(f"{path}: {error}")
                continue
            counts[format].update(vars(statistics))
            if output_path.read_bytes() == output:
                results.append((path, source_path, output_path, format))
            else:
                print(f"{path}: a second run changed the output")
        dump_properties(
            [path for _, *paths, format in results if format == "properties" for path in paths],
            directory,
        )
        for path, source_path, output_path, format in results:
            try:
                problems = check_file(source_path, output_path, format, language)
            except (ValueError, SyntaxError, yaml.YAMLError) as error:
                problems = [str(error)]
            for problem in problems[:5]:
                print(f"{path}: {problem}")
            if not problems:
                counts[format]["passed"] += 1
    columns = ("files", "passed", "translated", "skipped", "flagged")
    print(f"{'format':12}", *(f"{column:>10}" for column in columns))
    for format, count in counts.items():
        if count:
            print(f"{format:12}", *(f"{count[column]:10,}" for column in columns))
    sys.exit(1 if any(count["passed"] < count["files"] for count in counts.values()) else 0)


if __name__ == "__main__":
    main()
