"""Capitals, tags, glossary terms and localisation files, with imported models and one of ours.

OURS names an English-German model of ours. NEWS names the test set; the rules were developed on
newstest2013.
"""

import os
import random
import re
import subprocess
import tempfile
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import polib
from common import (
    MARIAN_MODEL,
    T5,
    call_with_timing,
    get_data_path,
    print_result,
    read_data_lines,
    run_tasks,
)

import tulkur

NEWS = os.environ.get("NEWS", "newstest/newstest2014")
CAPTIONS = "multi30k/val" if "NEWS" in os.environ else "multi30k/test2016"
COUNT = int(os.environ.get("LINES_TO_USE", 1000))
MODELS = {"t5": (T5, NEWS), "marian": (MARIAN_MODEL, CAPTIONS)}
MODELS |= {"ours": (os.environ["OURS"], CAPTIONS)} if "OURS" in os.environ else {}
PLACEHOLDER = re.compile(r"%(?:\d+\$)?[-+#0]?\d*(?:\.\d+)?l*[sdiuf@]|</?\w+[^<>]*>|\$?\{\w*\}")


def load_translator(name, **options):
    return tulkur.Translator(MODELS[name][0], source_language="en", target_language="de", **options)


@cache
def load_case(name):
    sources, references = (
        read_data_lines(f"{MODELS[name][1]}.{side}")[:COUNT] for side in ("en", "de")
    )
    return sources, references, load_translator(name).translate(sources, warn=False)


@cache
def fit_aligner():
    paths = (f"{corpus}/train.{{}}" for corpus in ("tatoeba-en-de", "multi30k"))
    paths = [*paths, *(f"newstest/newstest{year}.{{}}" for year in (2012, 2015, 2016, 2018))]
    sides = (
        [line for path in paths for line in read_data_lines(path.format(s))] for s in ("en", "de")
    )
    return tulkur.Aligner.fit(list(zip(*sides, strict=True)))


def compute_chrf(output, references):
    return tulkur.evaluate("chrf", output, [references]).score


def find_word_pairs(source, target):
    """Long words that our aligner links one to one, and that each sentence has once."""
    (alignment,) = fit_aligner().align([(source, target)], threads=1)
    words = (alignment.source, alignment.target)
    links = alignment.links
    left = Counter((i for i, _ in links))
    right = Counter((j for _, j in links))
    pairs = [(words[0][i], words[1][j]) for i, j in links if left[i] == right[j] == 1]
    once = [(e, f) for e, f in pairs if source.count(e) == target.count(f) == 1]
    return [(e, f) for e, f in once if min(len(e), len(f)) > 4 and (e + f).isalpha()]


def capitals():
    for name in MODELS:
        sources, references, plain = load_case(name)
        references = [line.upper() for line in references]
        figures = {}
        for label, on in (("without", False), ("with", True)):
            translator = load_translator(name, recase=on, stop_loops=on)
            results = [best for best, *_ in translator.stream(map(str.upper, sources), warn=False)]
            figures[f"chrF {label}"] = compute_chrf(
                [result.text.upper() for result in results], references
            )
            figures[f"stopped {label}"] = sum(result.truncated for result in results)
        ordinary = compute_chrf([line.upper() for line in plain], references)
        print_result(f"{name} capitals", **figures, ordinary_case=ordinary)


def find_phrase_pairs(source, target):
    """Three words that are linked to a run of words, and to nothing else."""
    (alignment,) = fit_aligner().align([(source, target)], threads=1)
    pairs = []
    for start in range(len(alignment.source) - 2):
        items = [(i, j) for i, j in alignment.links if start <= i < start + 3]
        if len({i for i, _ in items}) == 3:
            run = sorted({j for _, j in items})
            sides = (alignment.source[start : start + 3], alignment.target[run[0] : run[-1] + 1])
            if len(run) == len(sides[1]) and sum(j in run for _, j in alignment.links) == len(
                items
            ):
                pairs += [tuple(map(" ".join, sides))] * "".join(sides[0] + sides[1]).isalpha()
    return [(e, f) for e, f in pairs if source.count(e) == target.count(f) == 1]


def tags():
    """Words are wrapped. It is right if the tags wrap just what they became without tags."""
    for name, find in product(MODELS, (find_word_pairs, find_phrase_pairs)):
        generator = random.Random(0)
        cases = []
        for source, reference, plain in zip(*load_case(name), strict=True):
            if pairs := find(source, plain):
                word, translated = generator.choice(pairs)
                cases.append((source.replace(word, f"<b>{word}</b>"), translated, plain, reference))
        sources, words, plain, references = zip(*cases, strict=True)
        seconds, output = call_with_timing(load_translator(name).translate, sources, warn=False)
        right = sum(f"<b>{word}</b>" in line for word, line in zip(words, output, strict=True))
        untagged = [re.sub("</?b>", "", line) for line in output]
        quality = {
            "chrF": compute_chrf(untagged, references),
            "untagged": compute_chrf(plain, references),
        }
        print_result(
            f"{name} {find.__name__}",
            cases=len(cases),
            right=right / len(cases),
            **quality,
            s=seconds,
        )


def glossary():
    """The terms are nouns that the references always translate alike, wherever they occur."""
    for name in MODELS:
        sources, references, plain = load_case(name)
        results = {
            pair
            for both in zip(sources, references, strict=True)
            for pair in find_word_pairs(*both)
        }
        source_words = [set(re.findall(r"\w+", line.lower())) for line in sources]
        terms = {
            e.lower(): f
            for e, f in sorted(results)
            if f.istitle()
            and all(f in r for s, r in zip(source_words, references, strict=True) if e.lower() in s)
        }
        terms = dict(random.Random(0).sample(sorted(terms.items()), len(terms) // 2))
        seconds, output = call_with_timing(
            load_translator(name, glossary=terms).translate, sources, warn=False
        )
        expected = [
            (index, terms[word])
            for index, items in enumerate(source_words)
            for word in items & terms.keys()
        ]
        chosen = {index for index, _ in expected}
        figures = {}
        for label, text in (("before", plain), ("after", output)):
            figures[f"present {label}"] = sum(
                t.lower() in text[index].lower() for index, t in expected
            ) / len(expected)
            figures[f"chrF {label}"] = compute_chrf(
                *([side[index] for index in chosen] for side in (text, references))
            )
        others = {*range(len(sources))} - chosen
        changed = sum(plain[index] != output[index] for index in others)
        print_result(
            f"{name} glossary",
            expected=len(expected),
            **figures,
            others=len(others),
            changed=changed,
            s=seconds,
        )


def iter_xliff_pairs(path):
    def content(element):
        inner = "".join(f"<{e.tag.rpartition('}')[2]} {e.attrib}>" for e in element.iter())
        return inner.partition(">")[2] + " ".join(element.itertext())

    for unit in ElementTree.parse(path).iterfind(".//{*}trans-unit"):
        source = unit.find("{*}seg-source")
        source = unit.find("{*}source") if source is None else source
        if (target := unit.find("{*}target")) is not None:
            yield content(source), content(target)


def files():
    names = ["gettext.en-de.po", "xcode.en-de.xliff", "matecat.en-fr.xlf", "trados.sdlxliff"]
    for name in MODELS:
        translator = load_translator(name)
        for file in names:
            with tempfile.TemporaryDirectory() as directory:
                out = Path(directory, file)
                figures = {}
                source = get_data_path(f"tm-files/{file}")
                seconds, _ = call_with_timing(
                    translator.translate_file, source, out, retranslate=True
                )
                if file.endswith(".po"):
                    check = ["msgfmt", "--check", "--use-fuzzy", "-o", os.devnull, out]
                    figures["msgfmt"] = subprocess.run(check).returncode
                    pairs = [(e.msgid, e.msgstr or e.msgstr_plural[0]) for e in polib.pofile(out)]
                else:
                    pairs = list(iter_xliff_pairs(out))
            results = [[sorted(PLACEHOLDER.findall(side)) for side in pair] for pair in pairs]
            figures |= {
                "with codes": sum(map(any, results)),
                "broken": sum(a != b for a, b in results),
            }
            print_result(f"{name} {file}", units=len(pairs), **figures, s=seconds)


if __name__ == "__main__":
    run_tasks(__doc__, capitals, tags, glossary, files)
