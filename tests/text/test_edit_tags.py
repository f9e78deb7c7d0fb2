"""Edit tags, and the subwords that carry them."""

import random

import pytest
from encoder_models import create_tokenizer

from tulkur.text.edit_tags import KEEP, UNKNOWN, EditTag, TagVocabulary
from tulkur.text.subword_spans import find_subword_spans
from tulkur.text.tag_conversion import compute_tags, convert_tag_to_edit
from tulkur.text.token_edits import apply_token_edits


def apply_tags(words, tags):
    edits = [convert_tag_to_edit(words, index, tag) for index, tag in enumerate(tags)]
    return apply_token_edits(words, filter(None, edits))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("two city", "two cities", {1: EditTag("suffix", "y", "ies")}),
        ("he are", "he is", {1: EditTag("replace", new_text="is")}),
        ("in london", "in London", {1: EditTag("capitalize")}),
        ("any one came", "anyone came", {0: EditTag("join")}),
        ("a well known", "a well-known", {1: EditTag("join", new_text="-")}),
        ("I go often", "I often go", {1: EditTag("swap")}),
        ("see the it", "see it", {1: EditTag("delete")}),
        ("it ends", "it ends .", {2: EditTag("keep", inserted_text=".")}),
        ("People say", "The people say", {0: EditTag("lowercase", inserted_text="The")}),
        ("ran , he", "ran . He", {1: EditTag("replace", new_text="."), 2: EditTag("capitalize")}),
    ],
)
def test_each_type_of_error_gets_its_general_tag(source, target, expected):
    tags = compute_tags(source.split(), target.split())
    assert {index: tag for index, tag in enumerate(tags) if tag != KEEP} == expected


def test_applying_the_tags_of_random_pairs_gives_the_target():
    generator = random.Random(0)
    words = "a A the cat cats Cat cat-cat catcat any one anyone , . ß İ straße Straßen".split()
    for _ in range(3000):
        source, target = (generator.choices(words, k=generator.randint(0, 15)) for _ in range(2))
        tags = compute_tags(source, target)
        assert len(tags) == len(source) + 1
        assert apply_tags(source, tags) == target


@pytest.mark.parametrize(
    ("index", "tag"),
    [
        (0, EditTag("suffix", "s", "")),
        (1, EditTag("suffix", "s", "")),
        (1, EditTag("join")),
        (2, EditTag("delete")),
        (0, UNKNOWN),
    ],
)
def test_a_tag_that_does_not_fit_its_word_makes_no_edit(index, tag):
    assert convert_tag_to_edit(["cat", "is"], index, tag) is None


def test_a_tag_outside_the_vocabulary_is_split_into_its_parts():
    vocabulary = TagVocabulary([KEEP, UNKNOWN, EditTag("lowercase"), EditTag("keep", "", "", "A")])
    assert vocabulary.find_ids(EditTag("lowercase", inserted_text="A")) == [2, 3]
    assert vocabulary.find_ids(EditTag("lowercase", inserted_text="The")) == [2, 1]
    assert vocabulary.find_ids(EditTag("delete")) == [1]


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "bert"])
def test_words_are_tokenized_as_running_text(family, tmp_path):
    tokenizer = create_tokenizer(family, tmp_path).backend_tokenizer
    words = ["za", ",", '"', "ke", "\u200b", "mo", '"', "."]
    ids, starts, ends = find_subword_spans(tokenizer, words)
    assert ids == tokenizer.encode('za, "ke \u200b mo".').ids
    assert (starts < ends).all()
    assert (starts[0], starts[-1], ends[-1]) == (1, len(ids) - 1, len(ids))
    assert tokenizer.decode(ids[starts[1] : ends[1]]) == ","
