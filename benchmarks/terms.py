"""Glossary terms and confidence.

`presence` needs `pip install HanTa`, a German lemmatizer that shares nothing with Tulkur's matcher.
The rules were developed on the odd lines of the terminology set, and the confidence was fitted to
newstest2013 and Multi30k's validation set. LINES_TO_USE limits each set. With WORK, outputs are
reused.
"""

import json
import os
import re
from functools import partial

import numpy as np
from common import MARIAN_MODEL, T5, WORK, print_result, read_data_lines, run_tasks
from sacrebleu.metrics import CHRF

import tulkur

LINE_COUNT = int(os.environ.get("LINES_TO_USE", 10_000))
REVIEWED_FRACTION = 0.2
WORST_FRACTION = 0.1
CONFIDENCE_CASES = [
    (T5, "newstest/newstest2014"),
    (MARIAN_MODEL, "multi30k/test2016"),
]


def load_translator(model):
    return tulkur.Translator(model, source_language="en", target_language="de", threads=1)


def read_cached(name, compute):
    """Return the JSON value in `WORK`, after storing the result of `compute` if there is none."""
    path = WORK / f"{name.replace('/', '-')}-{LINE_COUNT}.json"
    if not path.exists():
        path.write_text(json.dumps(compute(), ensure_ascii=False, indent=0), "utf-8")
    return json.loads(path.read_text("utf-8"))


def has_term(tagger, term, text):
    """Return whether `text` has the words of `term` in a row, by lemma or in a compound noun."""
    analyses = tagger.tag_sent(re.findall(r"\w+|\S", text))
    particles = [word for word, _, tag in analyses if tag == "PTKVZ"]

    def is_match(term_word, word, lemma, tag):
        spellings = {word.lower(), lemma.lower(), *(particle + lemma for particle in particles)}
        expected = {term_word.lower(), tagger.analyze(term_word)[0].lower()}
        is_compound = term_word[0].isupper() and tag in ("NN", "NE")
        return not expected.isdisjoint(spellings) or (
            is_compound and any(term_word.lower() in spelling for spelling in spellings)
        )

    term_words = re.findall(r"\w+|\S", term)
    return any(
        all(is_match(word, *analyses[start + offset]) for offset, word in enumerate(term_words))
        for start in range(len(analyses) - len(term_words) + 1)
    )


def translate_with_terms(rows):
    """Translate each row without and with its own glossary."""
    translator = load_translator(T5)
    plain = translator.translate([row["en"] for row in rows], warn=False)
    results = []
    for row, plain_text in zip(rows, plain, strict=True):
        ((best,),) = translator.stream([row["en"]], glossary=row["proper"], warn=False)
        results.append({"plain": plain_text, "output": best.text, "flags": best.flags})
    return results


def presence():
    """The even lines of the WMT25 terminology set, each with its required terms as the glossary."""
    from HanTa.HanoverTagger import HanoverTagger

    tagger = HanoverTagger("morphmodel_ger.pgz")
    rows = list(map(json.loads, read_data_lines("terminology/wmt25.en-de.jsonl")))
    rows = rows[1::2][:LINE_COUNT]
    results = read_cached("terminology", lambda: translate_with_terms(rows))
    rows = [row | result for row, result in zip(rows, results, strict=True)]
    term_count = sum(len(set(row["proper"].values())) for row in rows)
    for name in ("de", "plain", "output"):
        for row in rows:
            terms = set(row["proper"].values())
            row[f"{name}_missing"] = [
                term for term in terms if not has_term(tagger, term, row[name])
            ]
        print_result(
            {"de": "reference", "plain": "without terms", "output": "with terms"}[name],
            terms=term_count,
            present_percent=100
            - 100 * sum(len(row[f"{name}_missing"]) for row in rows) / term_count,
            chrF=CHRF()
            .corpus_score([row[name] for row in rows], [[row["de"] for row in rows]])
            .score,
        )
    complete = [row for row in rows if not row["plain_missing"]]
    changed = [row for row in complete if row["output"] != row["plain"]]
    print_result("sentences that had their terms", count=len(complete), changed=len(changed))
    for row in changed:
        print("changed:", row["proper"], row["en"], row["plain"], row["output"], sep="\n  ")
    for row in rows:
        if row["output_missing"]:
            print("missing:", row["proper"], row["en"], row["output"], row["flags"], sep="\n  ")


def translate_with_confidence(model, sources):
    results = load_translator(model).stream(sources, warn=False)
    return [(best.text, best.confidence) for best, *_ in results]


def confidence():
    """How many of the worst tenth by chrF are among the fifth with the lowest confidence."""
    for model, name in CONFIDENCE_CASES:
        sources = read_data_lines(f"{name}.en")[:LINE_COUNT]
        references = read_data_lines(f"{name}.de")[:LINE_COUNT]
        results = read_cached(name, partial(translate_with_confidence, model, sources))
        metric = CHRF()
        scores = [
            metric.sentence_score(text, [reference]).score
            for (text, _), reference in zip(results, references, strict=True)
        ]
        confidences = np.array([value for _, value in results])
        worst = np.argsort(scores)[: round(WORST_FRACTION * len(scores))]
        reviewed = confidences.argsort()[: round(REVIEWED_FRACTION * len(scores))]
        print_result(
            name,
            lines=len(scores),
            worst_reviewed_percent=100 * np.isin(worst, reviewed).mean(),
            below_half_percent=100 * (confidences < 0.5).mean(),
            worst_below_half_percent=100 * (confidences[worst] < 0.5).mean(),
        )


if __name__ == "__main__":
    run_tasks(__doc__, presence, confidence)
