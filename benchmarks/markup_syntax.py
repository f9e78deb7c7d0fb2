"""Checks that translated HTML and Markdown keep their structure, with independent parsers.

    python benchmarks/markup_syntax.py PATH... [--model NAME] [--renderer mkdocs]

A path is a page, a directory of pages, CommonMark's `spec.txt`, or one of html5lib's
tree-construction files (`.dat`). Without `--model`, a seeded mock reorders the words and emits
syntax characters. Markdown is rendered by cmark-gfm or Python-Markdown, and HTML is parsed by
Lexbor. Two pages have the same structure if their elements, attributes and code are equal, apart
from visible attributes, heading ids and the order of the inline elements within a block.
"""

import argparse
import html
import re
import sys
import zlib
from collections import Counter
from dataclasses import asdict
from difflib import unified_diff
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import cmarkgfm
import markdown
from selectolax.lexbor import LexborHTMLParser

import tulkur
from tulkur.formats import html as html_format
from tulkur.formats import markdown as markdown_format
from tulkur.formats.inline_markup import DocumentContext, LineTranslation
from tulkur.text.languages import Language

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from shuffling import shuffle_line

FORMATS = {".md": markdown_format, ".html": html_format, ".xhtml": html_format}
FRONT_MATTER = re.compile(r"---\n.*?\n---\n", re.DOTALL)
LIQUID_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
MKDOCS_EXTENSIONS = "abbr admonition attr_list def_list footnotes md_in_html tables".split()
PYMDOWN_EXTENSIONS = """arithmatex betterem caret details emoji highlight inlinehilite keys
magiclink mark superfences tabbed tasklist tilde""".split()
CODE_TAGS = set("code kbd math pre samp script style svg textarea tt var".split())
TRANSLATED_ATTRIBUTES = set(
    "abbr alt aria-label charset content dir label lang placeholder title value xml:lang".split()
)


def read_documents(path):
    """Yield the name, format module and text of each document at `path`."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from read_documents(child)
    elif path.name == "spec.txt":
        examples = re.findall(r"(?ms)^`{32} example\n(.*?)^\.\n", path.read_text())
        for number, example in enumerate(examples, 1):
            yield f"{path}:{number}", markdown_format, example.replace("→", "\t")
    elif path.suffix == ".dat":
        tests = re.findall(r"(?ms)^#data\n(.*?)\n?^#errors", path.read_bytes().decode())
        for number, test in enumerate(tests, 1):
            yield f"{path}:{number}", html_format, test
    elif path.suffix in FORMATS:
        data = path.read_bytes()
        yield (
            str(path),
            FORMATS[path.suffix],
            data.decode(html_format.detect_encoding(data) or "utf-8"),
        )


@cache
def create_mkdocs_renderer():
    extensions = MKDOCS_EXTENSIONS + [f"pymdownx.{name}" for name in PYMDOWN_EXTENSIONS]
    if find_spec("markdown_callouts"):
        extensions.append("callouts")
    configuration = {
        "pymdownx.arithmatex": {"generic": True},
        "pymdownx.betterem": {"smart_enable": "all"},
        "pymdownx.tabbed": {"alternate_style": True},
    }
    return markdown.Markdown(extensions=extensions, extension_configs=configuration)


def render_markdown(text, renderer):
    if renderer != "commonmark" and (front_matter := FRONT_MATTER.match(text)):
        body = render_markdown(text[front_matter.end() :], renderer)
        return f"<pre>{html.escape(front_matter[0])}</pre>{body}"
    if renderer == "mkdocs":
        return create_mkdocs_renderer().reset().convert(text)
    if renderer == "jekyll":
        # A checksum stands for the value of each Liquid tag, and the statements are listed.
        statements = [tag for tag in LIQUID_TAG.findall(text) if tag.startswith("{%")]
        text = LIQUID_TAG.sub(lambda tag: str(zlib.crc32(tag[0].encode())), text)
        return f"<pre>{html.escape(' '.join(statements))}</pre>{render_markdown(text, 'gfm')}"
    options = cmarkgfm.Options.CMARK_OPT_UNSAFE
    if renderer == "gfm":
        options |= cmarkgfm.Options.CMARK_OPT_FOOTNOTES
        return cmarkgfm.github_flavored_markdown_to_html(text, options)
    return cmarkgfm.markdown_to_html(text, options)


def describe_structure(node, depth=0):
    """Return one line for each element under `node`, with runs of inline siblings sorted."""
    lines = []
    children = [child for child in node.iter() if child.is_element_node]
    for is_block, group in groupby(children, lambda child: child.tag in html_format.BLOCK_ELEMENTS):
        descriptions = []
        for child in group:
            attributes = sorted(
                (name, value or "")
                for name, value in child.attributes.items()
                if name not in TRANSLATED_ATTRIBUTES
            )
            code = child.text().split() if child.tag in CODE_TAGS else ""
            description = f"{' ' * depth}{child.tag} {attributes} {code}"
            descriptions.append([description, *describe_structure(child, depth + 1)])
        for description in descriptions if is_block else sorted(descriptions):
            lines += description
    return lines


def rewrite_document(format_module, text, translate_line, arguments):
    context = DocumentContext(
        translate_line, Language(arguments.source), Language(arguments.target)
    )
    return format_module.rewrite(text, context), context


def translate_lines(documents, arguments):
    """Return the translation of each distinct line of `documents`."""
    lines = {}
    for _, format_module, text in documents:
        rewrite_document(
            format_module,
            text,
            lambda line: LineTranslation(lines.setdefault(line, line)),
            arguments,
        )
    if not arguments.model:
        translations = [LineTranslation(shuffle_line(line, arguments.seed)) for line in lines]
    else:
        translator = tulkur.Translator(
            arguments.model,
            source_language=arguments.source,
            target_language=arguments.target,
            threads=1,
        )
        n_best_lists = translator.stream(lines, warn=False, beam=arguments.beam)
        translations = [LineTranslation(best.text, best.flags) for best, *_ in n_best_lists]
    return dict(zip(lines, translations, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument(
        "--renderer", choices=["commonmark", "gfm", "jekyll", "mkdocs"], default="commonmark"
    )
    parser.add_argument("--model")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--source", default="en")
    parser.add_argument("--target", default="de")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-directory", type=Path, help="receives each translation")
    arguments = parser.parse_args()

    documents = [document for path in arguments.paths for document in read_documents(path)]
    translations = translate_lines(documents, arguments)
    counts = Counter(documents=len(documents), broken=0)
    for name, format_module, text in documents:
        result, context = rewrite_document(format_module, text, translations.__getitem__, arguments)
        counts.update(asdict(context.statistics))
        counts.update(f"flag {flag}" for _, flags in context.flagged_lines for flag in flags)
        pages = [text, result]
        if format_module is markdown_format:
            pages = [render_markdown(page, arguments.renderer) for page in pages]
        expected, actual = (describe_structure(LexborHTMLParser(page).root) for page in pages)
        if actual != expected:
            counts["broken"] += 1
            differences = [
                line for line in unified_diff(expected, actual, n=0) if line[1] not in "-+@"
            ]
            print(name, *(line[:160] for line in differences[:4]), sep="\n  ")
        if arguments.output_directory:
            arguments.output_directory.mkdir(parents=True, exist_ok=True)
            (arguments.output_directory / name.replace("/", "_")).write_bytes(result.encode())
    print(
        ", ".join(f"{name}: {count}" for name, count in counts.items() if count or name == "broken")
    )
    return 1 if counts["broken"] else 0


if __name__ == "__main__":
    sys.exit(main())
