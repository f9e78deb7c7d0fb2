"""The words that the aligner's links refer to."""

from tulkur.text.words import split_words


def test_split_words_handles_clitics_numbers_and_unspaced_scripts():
    assert len(split_words("猫" * 200_000)) == 200_000
    words = split_words("L'homme isn't well-known: 3,5 km... 他来 カメラ हिन्दी")
    assert " ".join(words) == "L' homme isn 't well-known : 3,5 km ... 他 来 カメラ हिन्दी"
