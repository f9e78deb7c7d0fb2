"""What the model cannot reproduce bypasses it, and tags return with the structure they had."""

import random
import re
import unicodedata
from collections import Counter

import pytest
from factories import SOURCE_WORDS, get_toy_tokenizer, make_random_model
from scripted import make_lossy_vocabulary, make_scripted_translator, translate_line

from tulkur import Translator
from tulkur.text.tokenizer import WordLevelTokenizer

# These always return. A model may read the others, and then their loss is only flagged.
MASKED_CONTENT = """2½ ¾ 10⁶ −18 ₹450 → ♪ § ≤ ± m² µg C:\\Temp\\a 田中太郎 محمد Dvořák Łódź 😀
👩🏽‍🔬 %s %1$d {name} {{x}} ${HOME} $count `a<b` https://a.fo/b?c=1 me@a.fo
&amp; <br/> <x/>""".split()
CHECKED_CONTENT = {"1,200": "200", "3.14": "14", "$5": "5", "7%": "7", "~/x": "~", "a_b": "_"}
CHECKED_CONTENT["Москва"] = "Москва"


def copy_text(text):
    return text


def make_line(generator, words):
    """Return a line of words, content and nested tags, and the content that it has."""
    content = generator.sample([*MASKED_CONTENT, *CHECKED_CONTENT], generator.randint(0, 4))
    items = [*generator.choices(words, k=generator.randint(2, 9)), *content]
    generator.shuffle(items)
    for number in range(generator.randint(0, 3)):
        start = generator.randrange(len(items))
        end = generator.randint(start + 1, len(items))
        items[start:end] = [f"<t{number}>{' '.join(items[start:end])}</t{number}>"]
    return " ".join(items) + generator.choice(["", ".", "?"]), content


def get_tag_parents(text):
    """Return each pair's parent. Asserts that pairs nest, and that none is empty."""
    parents = {}
    stack = [(None, 0)]
    for tag in re.finditer(r"<(/?)(t\d)>", text):
        if tag[1]:
            name, start = stack.pop()
            assert name == tag[2] and text[start : tag.start()].strip(), text
        else:
            assert tag[2] not in parents, text
            parents[tag[2]] = stack[-1][0]
            stack.append((tag[2], tag.end()))
    assert len(stack) == 1, text
    return parents


def assert_nothing_lost_silently(translator, words, line_count):
    generator = random.Random(0)
    lines, contents = zip(*(make_line(generator, words) for _ in range(line_count)), strict=True)
    results = translator.stream(lines, warn=False)
    for line, content, (result,) in zip(lines, contents, results, strict=True):
        assert get_tag_parents(result.text) == get_tag_parents(line), (line, result)
        for item in content:
            if item in CHECKED_CONTENT:
                assert result.flags or CHECKED_CONTENT[item] in result.text, (line, result)
            else:
                assert item in result.text, (line, result)


@pytest.mark.parametrize(
    ("line", "model_input"),
    [
        ("Stir in 2½ spoons of honey.", "Stir in 23 spoons of honey."),
        ("Bake it for ¾ of an hour, or 23 min.", "Bake it for 24 of an hour, or 23 min."),
        ("It has 10⁶ cells.", "It has 23 cells."),
        ("Store them at −18 °C.", "Store them at 18 X1."),
        ("The gap must be < 3 mm.", "The gap must be 3 mm."),
        ("The ticket costs ₹450 today.", "The ticket costs 450 today."),
        ("Use <5 mg if x > 3", "Use 5 mg if x > 3"),
        ("♪ The river runs ♪", "The river runs"),
        ("Choose File → Save, see § 5.", "Choose File X1 Save, see 5."),
        ("It is in C:\\Users\\me now.", "It is in X1 now."),
        ("Ask 田中太郎 or محمد علي.", "Ask X1 or X2."),
        ("Dvořák met Łukasz.", "Dvorák met Lukasz."),
        ("Acme™ wins", "Acme wins"),
        ("Open the file %s%s.", "Open the file X1."),
        ("You use v{major}.{minor} now.", "You use X1 now."),
        ("It is %e in $count for { $name }.", "It is X1 in X2 for X3."),
        ("Run `make test` or :ref:`guide`.", "Run X1 or X2."),
        ("Drink H<sub>2</sub>O and <b>%s</b>.", "Drink X1 and X2."),
        ("<u>O</u>pen the file<sup>1</sup>", "Open the file"),
        ("Click <b>New...</b> to start", "Click New to start"),
        ('Take "<i>this</i>" (<b>twice</b>) 😀!', 'Take "this" (twice)!'),
        ("one<br/>two", "one two"),
        ("X1 is not %s", "X1 is not X2"),
    ],
)
def test_the_model_reads_only_what_it_can_reproduce(line, model_input):
    translator = make_scripted_translator(copy_text)
    assert translator.translate(line) == line
    assert translator.inputs[0] == model_input


@pytest.mark.parametrize(
    ("line", "model_input"),
    [
        ("I don’t say “no” – ever", 'I don\'t say "no" - ever'),
        ("An inter\xadna\xadtional word", "An international word"),
        (unicodedata.normalize("NFD", "The bär"), "The bär"),
    ],
)
def test_typography_is_normalized_for_the_model(line, model_input):
    translator = make_scripted_translator(copy_text)
    assert translator.translate(line) == translator.inputs[0] == model_input


def test_cells_and_leaders_keep_their_separators():
    translator = make_scripted_translator(str.upper)
    assert translator.translate("Name\tAge \t\tCity") == "NAME\tAGE \t\tCITY"
    assert translator.translate(f"Contents{' .' * 1000} 1") == f"CONTENTS{' .' * 1000} 1"
    assert translator.translate("<li>One</li><li>Two</li>") == "<li>ONE</li><li>TWO</li>"


def test_a_line_that_the_model_cannot_read_is_copied_and_flagged():
    translator = make_scripted_translator(copy_text)
    result = translate_line(translator, "你好世界。")
    assert (result.text, result.flags, translator.inputs) == ("你好世界。", ("copied",), [])


def test_a_word_level_vocabulary_copies_unknown_words():
    vocabulary = WordLevelTokenizer(["</s>", "<unk>", "the", "dog", "der", "Hund"])
    translator = make_scripted_translator(lambda _: "der Hund", vocabulary)
    assert translator.translate("the dog Fido") == "der Hund Fido"


@pytest.mark.parametrize(
    ("line", "output", "expected"),
    [
        ("Open (%s) now.", "Jetzt ( X1 ) auf.", "Jetzt (%s) auf."),
        ("Open file%s now", "Datei X1 auf", "Datei%s auf"),
        ("Open %s now", "X1 X1 auf", "%s auf"),
        ("%s has %d of {0}", "X3 X2 hat X1", "{0} %s hat %d"),
        ("Open...", "Auf.", "Auf..."),
        ("Click <b>New...</b> now", "Now New click", "Now <b>New...</b> click"),
        ("He <a>read the <b>book</b></a>.", "book the read he.", "<a><b>book</b> the read</a> he."),
    ],
)
def test_spacing_and_order_are_restored(line, output, expected):
    assert make_scripted_translator(lambda _: output).translate(line) == expected


def test_pairs_that_share_one_target_word_are_translated_apart():
    outputs = {"Target files Filenames": "Zieldateinamen", "Target files": "Ziele"}
    translator = make_scripted_translator(lambda text: outputs.get(text, "Namen"))
    result = translate_line(translator, "<p0>Target files</p0> <s1>Filenames</s1>")
    assert (result.text, result.flags) == ("<p0>Ziele</p0> <s1>Namen</s1>", ())


def test_tags_whose_partners_are_in_other_sentences_stay_nested():
    generator = random.Random(0)

    def shuffle_words(text):
        return " ".join(generator.sample(text.split(), len(text.split())))

    translator = make_scripted_translator(shuffle_words)
    for output in translator.translate(["a </u> b <i> c <b> d </b> e"] * 30):
        assert re.sub(r"<b>.+</b>|\b[a-e]\b| ", "", output) == "</u><i>"


def test_a_target_prefix_keeps_its_tags():
    translator = make_scripted_translator(lambda _: "Jetzt sichern Sie X1")
    output = translator.translate(
        "<b>Save</b> %s <i>now</i>", prefixes="<i>Jetzt</i> <b>sichern</b>"
    )
    assert output == "<i>Jetzt</i> <b>sichern</b> Sie %s"


def test_a_copying_model_returns_any_line_unchanged():
    generator = random.Random(1)
    lines = [make_line(generator, [f"word{c}" for c in "abcdefghijklmnop"])[0] for _ in range(200)]
    lines = [line for line in lines if max(Counter(re.findall("word.", line)).values()) == 1]
    assert make_scripted_translator(copy_text).translate(lines, warn=False) == lines


@pytest.mark.parametrize("vocabulary", ["lossy", "renumbered", "byte fallback"])
def test_nothing_is_lost_whatever_the_model_writes(vocabulary):
    generator = random.Random(0)

    def mangle(text):
        return " ".join(generator.choices([*text.split(), "⟦9⟧"], k=generator.randint(0, 12)))

    if vocabulary == "byte fallback":
        tokenizer = get_toy_tokenizer()
    else:
        tokenizer = make_lossy_vocabulary(vocabulary == "renumbered")
    translator = make_scripted_translator(mangle, tokenizer)
    assert_nothing_lost_silently(translator, SOURCE_WORDS, 200)


@pytest.mark.parametrize("options", [{}, {"beam": 1}, {"sample": True}, {"mbr": 2}])
@pytest.mark.parametrize("model", ["trained", "random"])
def test_nothing_is_lost_by_our_models(toy_run, model, options):
    translator = Translator(toy_run if model == "trained" else make_random_model(), **options)
    assert_nothing_lost_silently(translator, SOURCE_WORDS, 40)


@pytest.mark.parametrize("model", ["marian", "t5"])
def test_nothing_is_lost_by_imported_models(shared, model):
    name = shared / "models/marian-multi30k" if model == "marian" else "google-t5/t5-small"
    translator = Translator(name, source_language="en", target_language="de")
    words = "the man dog runs in a red house with water and opens door".split()
    assert_nothing_lost_silently(translator, words, 60)
