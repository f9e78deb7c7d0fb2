"""Translate PO and XLIFF files, and check each message with the parser of its own syntax.

    npm install --prefix checkers @angular/compiler @formatjs/icu-messageformat-parser
    python benchmarks/message_syntax.py --npm-prefix checkers app.xlf docs.pot

The checks use msgfmt, docutils, fluent.syntax, markdown-it-py, Angular's compiler and FormatJS,
and none of Tulkur's message parsers. The exit status is 1 if a message lost its syntax.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import polib
from docutils import frontend, nodes, utils
from docutils.parsers import rst
from docutils.parsers.rst import roles
from fluent.syntax import FluentParser, FluentSerializer, ast, serializer, visitor
from markdown_it import MarkdownIt

ICU_SELECTOR = re.compile(r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,")
NODE_PROGRAM = """
import { readFileSync } from "node:fs";
import { Xliff } from "@angular/compiler";
import { parse, TYPE } from "@formatjs/icu-messageformat-parser";

const { syntax, language, pairs } = JSON.parse(readFileSync(0, "utf8"));
const isCategory = (key) => /^(zero|one|two|few|many|other|=.*)$/.test(key);

function* describeSelector(name, type, keys, isTarget) {
  yield `selector ${name} ${type}`;
  yield* keys.filter((key) => type === "select" || !isCategory(key)).map((key) => `key ${key}`);
  if (type === "select" || !isTarget) return;
  const { pluralCategories } = new Intl.PluralRules(language, { type }).resolvedOptions();
  yield* pluralCategories.filter((key) => !keys.includes(key)).map((key) => `missing ${key}`);
}

function* describeIcu(elements, isTarget, plural) {
  for (const element of elements) {
    if (element.options) {
      const type = element.pluralType ?? "select";
      yield* describeSelector(element.value, type, Object.keys(element.options), isTarget);
      for (const { value } of Object.values(element.options))
        yield* describeIcu(value, isTarget, element.pluralType ? element.value : plural);
    } else if (element.type !== TYPE.literal) {
      yield `argument ${element.type === TYPE.pound ? plural : element.value}`;
      yield* describeIcu(element.children ?? [], isTarget, plural);
    }
  }
}

function* describeAngular(nodes, isTarget) {
  for (const node of nodes) {
    if (node.cases) {
      const type = node.type === "plural" ? "cardinal" : node.type;
      yield* describeSelector(node.expression, type, Object.keys(node.cases), isTarget);
    } else if (node.name) yield `placeholder ${node.name}`;
    yield* describeAngular(node.children ?? Object.values(node.cases ?? {}), isTarget);
  }
}

function describe(text, isTarget) {
  try {
    if (syntax === "icu") return [...new Set(describeIcu(parse(text), isTarget))].sort().join();
    const unit = `<trans-unit id="m"><source/><target>${text}</target></trans-unit>`;
    const file = `<xliff version="1.2"><file><body>${unit}</body></file></xliff>`;
    const nodes = new Xliff().load(file, "").i18nNodesByMsgId.m;
    return [...new Set(describeAngular(nodes, isTarget))].sort().join();
  } catch {
    return null;
  }
}

console.log(JSON.stringify(pairs.map(([source, target]) => {
  const expected = describe(source, false);
  return expected === null ? null : expected === describe(target, true);
})));
"""


class Message(NamedTuple):
    source: str
    target: str
    is_flagged: bool


type Results = list[tuple[Message, bool]]


def describe_rst(text: str) -> Counter[str]:
    """Return the nodes that docutils finds, with the content of those that are not prose."""

    def parse_role(name: str, raw_text: str, content: str, *_: object) -> tuple[list, list]:
        target = re.search(r"\s<([^<>]+)>$", content)
        is_prose = name in ("dfn", "emphasis", "strong")
        key = "" if is_prose else target[1] if target else content
        return [nodes.literal(raw_text, f"{name} {key}")], []

    for name in re.findall(r":([\w:.+-]+):`", text):
        roles.register_local_role(name, parse_role)
    settings = frontend.get_default_settings(rst.Parser)
    settings.report_level = 5
    document = utils.new_document("message", settings)
    rst.Parser().parse(text + ("\n\n    code" if text.endswith("::") else ""), document)
    description = Counter[str]()
    for node in document.findall(nodes.Element):
        has_code = isinstance(node, nodes.literal | nodes.title_reference | nodes.literal_block)
        content = node.astext() if has_code else ""
        description[f"{node.tagname} {node.get('refuri') or node.get('refname')} {content}"] += 1
    return description


def describe_fluent(text: str) -> set[str] | None:
    """Return the selectors and placeables of a Fluent pattern, or None if it is invalid."""
    description = set()

    class Collector(visitor.Visitor):
        def visit_Placeable(self, node: ast.Placeable) -> None:
            expression = node.expression
            if isinstance(expression, ast.SelectExpression):
                description.add(f"{serializer.serialize_expression(expression.selector)} ->")
            elif not isinstance(expression, ast.StringLiteral):
                description.add(serializer.serialize_expression(expression))
            self.generic_visit(node)

    resource = FluentParser().parse("message =\n  " + text.replace("\n", "\n  "))
    if not FluentSerializer().serialize(resource) or len(resource.body) != 1:
        return None
    Collector().visit(resource)
    return description | set(re.findall(r"</?[a-z][^<>]*>", text))


def describe_markdown(text: str) -> Counter[str]:
    html = MarkdownIt().render(text)
    return Counter(re.findall(r'(?s)<code.*?</code>|</?\w+|(?:href|src)="[^"]*"', html))


def check_with_node(syntax: str, messages: list[Message], options: argparse.Namespace) -> Results:
    """Return the result for each message whose source the parser accepts."""
    if not messages:
        return []
    pairs = [(message.source, message.target) for message in messages]
    output = subprocess.check_output(
        ["node", "--input-type=module", "--eval", NODE_PROGRAM],
        input=json.dumps({"syntax": syntax, "language": options.to, "pairs": pairs}),
        cwd=options.npm_prefix,
        text=True,
    )
    results = zip(messages, json.loads(output), strict=True)
    return [(message, is_valid) for message, is_valid in results if is_valid is not None]


def check_with_msgfmt(path: Path, entries: list[polib.POEntry]) -> Results:
    command = ["msgfmt", "--check-format", "--use-fuzzy", "--output-file=-", str(path)]
    errors = subprocess.run(command, capture_output=True, check=False).stderr.decode()
    error_lines = map(int, re.findall(rf"(?m)^{re.escape(str(path))}:(\d+):(?! warning)", errors))
    invalid_lines = {
        max((entry.linenum for entry in entries if entry.linenum <= line), default=0)
        for line in error_lines
    }
    return [
        (get_message(entry), not invalid_lines & {0, entry.linenum})
        for entry in entries
        if entry.linenum in invalid_lines
        or any(re.fullmatch(r"(?!no-).*-format", flag) for flag in entry.flags)
    ]


def get_message(entry: polib.POEntry) -> Message:
    if entry.msgid_plural:
        last_form = entry.msgstr_plural[max(entry.msgstr_plural)]
        return Message(entry.msgid_plural, last_form, entry.fuzzy)
    return Message(entry.msgid, entry.msgstr, entry.fuzzy)


def check_po(path: Path, options: argparse.Namespace) -> Iterator[tuple[str, Results]]:
    entries = [entry for entry in polib.pofile(path) if not entry.obsolete]
    yield "msgfmt", check_with_msgfmt(path, entries)
    messages = [message for message in map(get_message, entries) if message.target]
    sources = "\n".join(message.source for message in messages)
    suffixes = {Path(name).suffix for entry in entries for name, _ in entry.occurrences}
    if ICU_SELECTOR.search(sources):
        marked_up = [message for message in messages if re.search("[{<]", message.source)]
        yield "FormatJS", check_with_node("icu", marked_up, options)
    for parser_name, is_applicable, trigger, describe in (
        ("docutils", ".rst" in suffixes, r"[`*|]|_\b|::$", describe_rst),
        ("markdown-it", ".md" in suffixes, r"[`*_\[<]", describe_markdown),
        ("fluent.syntax", "{ $" in sources, "[{<]", describe_fluent),
    ):
        selected = [m for m in messages if is_applicable and re.search(trigger, m.source)]
        yield parser_name, [(m, describe(m.source) == describe(m.target)) for m in selected]


def check_xliff(path: Path, options: argparse.Namespace) -> Iterator[tuple[str, Results]]:
    def get_content(element: ElementTree.Element) -> str:
        for descendant in element.iter():
            descendant.tag = descendant.tag.rpartition("}")[2]
            descendant.attrib = {"id": descendant.get("id", "")}
        xml = ElementTree.tostring(element, encoding="unicode").rstrip()
        return xml[xml.index(">") + 1 : xml.rindex("<")]

    messages = []
    for unit in ElementTree.parse(path).iterfind(".//{*}trans-unit"):
        source = unit.find("{*}source")
        target = unit.find("{*}target")
        if source is not None and target is not None:
            is_flagged = target.get("state", "").startswith("needs-review")
            messages.append(Message(get_content(source), get_content(target), is_flagged))
    marked_up = [message for message in messages if re.search("[{<]", message.source)]
    yield "Angular", check_with_node("angular", marked_up, options)
    # Outside templates, an application substitutes the placeholders and then calls FormatJS.
    placeholder = re.compile(r'<x id="(\w+)" />')
    formatted = [
        Message(placeholder.sub(r"{\1}", source), placeholder.sub(r"{\1}", target), is_flagged)
        for source, target, is_flagged in messages
        if ICU_SELECTOR.search(source) and not source.startswith("{VAR_")
    ]
    yield "FormatJS", check_with_node("icu", formatted, options)


def report_file(path: Path, options: argparse.Namespace) -> int:
    """Print one row for each applicable parser, and return the number of failures."""
    check = check_po if path.suffix in (".po", ".pot") else check_xliff
    failure_count = 0
    for parser_name, results in check(path, options):
        if not results:
            continue
        failures = [message for message, is_valid in results if not is_valid]
        copied_count = sum(1 for message, _ in results if message.source == message.target)
        flagged_count = sum(1 for message, _ in results if message.is_flagged)
        counts = (len(results), len(results) - len(failures), copied_count, flagged_count)
        print(path.name, parser_name, *counts, sep="\t", flush=True)
        for message in failures:
            print(f"  {message.source!r}\n  {message.target!r}", file=sys.stderr)
        failure_count += len(failures)
    return failure_count


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the syntax of translated messages.")
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--to", default="de")
    parser.add_argument("--npm-prefix", type=Path, default=Path())
    parser.add_argument("--output-directory", type=Path, help="keep the translations here")
    parser.add_argument("--check-only", action="store_true", help="paths are already translated")
    options, translate_flags = parser.parse_known_args()

    print("file", "parser", "messages", "valid", "copied", "flagged", sep="\t")
    failure_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in options.paths:
            output_path = path
            if not options.check_only:
                output_path = Path(options.output_directory or temporary_directory) / path.name
                command = [sys.executable, "-m", "tulkur", "translate", "--retranslate"]
                command += ["-m", options.model, "--from", "en", "--to", options.to]
                command += ["-i", path, "-o", output_path, *translate_flags]
                subprocess.run(command, check=True)
            failure_count += report_file(output_path, options)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
