"""The same two pairs in each corpus format, with the irregularities of real exports."""

import json

PAIRS = [("Yes, a cat", "Ja, eine Katze"), ('He said "hi" there', "Größe; fünf")]
SOURCE_1, TARGET_1 = PAIRS[0]
SOURCE_2, TARGET_2 = PAIRS[1]
QUOTED_SOURCE_2 = '"' + SOURCE_2.replace('"', '""') + '"'


def make_tmx(*units, header='<header srclang="en-US"/>'):
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in unit.items())
        + "</tu>"
        for unit in units
    )
    return f'<?xml version="1.0"?>\n<tmx version="1.4">{header}<body>{body}</body></tmx>\n'


def make_xliff(units):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2"><file '
        f'source-language="en" target-language="de-DE"><body>{units}</body></file></xliff>\n'
    )


def make_unit(source, target, state="translated", attributes=""):
    sides = f'<source>{source}</source><target state="{state}">{target}</target>'
    return f"<trans-unit {attributes}>{sides}</trans-unit>"


CORPUS_FILES = {
    "plain.tsv": f"{SOURCE_1}\t{TARGET_1}\n{SOURCE_2}\t{TARGET_2}\n",
    "header.TSV": "My memory\t\n\nID\tSource\tTarget\n"
    f"1\t{SOURCE_1}\t{TARGET_1}\n\t\t\n2\t{QUOTED_SOURCE_2}\t{TARGET_2}",
    "quoted.tsv": f'"en"\t"de"\n"{SOURCE_1}"\t"{TARGET_1}"\n{QUOTED_SOURCE_2}\t"{TARGET_2}"\n',
    "comma.csv": f'en,de\n"{SOURCE_1}","{TARGET_1}"\n\n{QUOTED_SOURCE_2},{TARGET_2}\n',
    "semicolon.csv": "Export\nEnglish;German;\n"
    f'{SOURCE_1};{TARGET_1};\n{QUOTED_SOURCE_2};"{TARGET_2}";\n;;\n',
    "excel.csv": f'sep=;\n{SOURCE_1};{TARGET_1}\n{QUOTED_SOURCE_2};"{TARGET_2}"\n',
    "swapped.csv": "TARGET,note,SOURCE\n"
    f'"{TARGET_1}",x,"{SOURCE_1}"\n{TARGET_2},,{QUOTED_SOURCE_2}\n',
    "pairs.jsonl": "\n\n".join(
        json.dumps({"id": 1, "src": source, "tgt": target}) for source, target in PAIRS
    ),
    "nested.jsonl": "\n".join(
        json.dumps({"translation": {"en": source, "de": target}}) for source, target in PAIRS
    ),
    "pairs.en-de": f"{SOURCE_1} ||| {TARGET_1}\n{SOURCE_2} ||| {TARGET_2}\n",
    "memory.tmx": make_tmx(
        {"de-DE": TARGET_1, "EN-us": SOURCE_1},
        {"en-US": "alone"},
        {"en-GB": SOURCE_2, "de": TARGET_2},
    ),
    "one.xlf": make_xliff(
        make_unit(SOURCE_1, TARGET_1)
        + make_unit("x", "y", "needs-review-translation")
        + make_unit("x", "y", "new")
        + make_unit("x", "y", attributes='translate="no"')
        + f"<group>{make_unit(SOURCE_2, TARGET_2)}</group>"
    ),
    "two.xliff": '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de">'
    "<file><unit>"
    + "".join(
        f"<segment><source>{source}</source><target>{target}</target></segment>"
        for source, target in PAIRS
    )
    + "</unit></file></xliff>",
    "catalog.po": 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n\n'
    '#, fuzzy\nmsgid "x"\nmsgstr "y"\n\nmsgid "z"\nmsgstr ""\n\n'
    f'msgid "{SOURCE_1}"\nmsgid_plural {json.dumps(SOURCE_2)}\n'
    f'msgstr[0] "{TARGET_1}"\nmsgstr[1] "{TARGET_2}"\n',
}
