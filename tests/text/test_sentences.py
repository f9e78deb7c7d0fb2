"""Sentence boundaries."""

import pytest

from tulkur.text.sentences import find_sentence_ranges


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["The room costs 90 euros incl. VAT and breakfast."]),
        ("en", ["It takes approx. 5 hours.", "See Fig. 3 for more."]),
        ("en", ["Call System.runAs(System.Version) now.", "It ends."]),
        ("en", ["He said no.", "She was 18.", "They left."]),
        ("de", ["Sie wohnt im 3. Stock des Hauses.", "Es stammt aus dem 18. Jahrhundert."]),
        ("de", ["Das war 1987.", "Dann ging er."]),
        (None, ["Sie wohnt im 3. Stock des Hauses."]),
        ("is", ["Hann kom 17. júní.", "Hann fór."]),
        ("zh", ["他来了。", "她走了。"]),
        ("en", ["One came."] * 500),
    ],
)
def test_sentence_ranges(language, sentences):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in find_sentence_ranges(text, language)] == sentences
