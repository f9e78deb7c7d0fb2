"""Marian's `.bin` files and shortlists, under the names that Firefox and Bergamot give them."""

import gzip
import json
import random
import shutil
import struct
from compression import zstd

import numpy as np
import pytest
from binary_models import serialize_marian_binary, serialize_shortlist, train_sentencepiece
from factories import get_toy_tokenizer, make_random_model, make_toy_pairs

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.converters.marian_binary import read_binary_arrays
from tulkur.checkpoints.model_files import list_model_files
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.checkpoints.shortlist import read_shortlist
from tulkur.search.settings import SearchSettings
from tulkur.text.tokenizer import SentencePieceTokenizer

MODEL_NAME = "model.ende.intgemm.alphas.bin"
SHORTLIST_NAME = "lex.50.50.ende.s2t.bin"
BERGAMOT_INT8 = 0x4101
ALLOWED_IDS = [400, 401, 402]


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    model = make_random_model("marian", decoder="ssru", tied="none")
    directory = tulkur.export(model, tmp_path_factory.mktemp("npz"), "marian")
    with np.load(directory / "model.npz") as archive:
        return dict(archive)


@pytest.fixture
def directory(tmp_path, arrays):
    """The three files of a Firefox model."""
    tokenizer = get_toy_tokenizer()
    content, _ = serialize_marian_binary(arrays, BERGAMOT_INT8, with_alphas=True)
    directory = tmp_path / "ende"
    directory.mkdir()
    (directory / MODEL_NAME).write_bytes(content)
    (directory / "vocab.deen.spm").write_bytes(tokenizer.subwords)
    (directory / SHORTLIST_NAME).write_bytes(serialize_shortlist([ALLOWED_IDS] * tokenizer.size))
    return directory


def get_languages(path):
    metadata = load_model(path).metadata
    return metadata.get("source_language"), metadata.get("target_language")


@pytest.mark.parametrize("intgemm_type", [None, BERGAMOT_INT8, 0x4102, 0x10001])
def test_a_binary_has_the_weights_of_its_npz(directory, arrays, intgemm_type):
    content, equivalent_arrays = serialize_marian_binary(arrays, intgemm_type)
    (directory / "model.bin").write_bytes(content)
    np.savez(directory / "model.npz", **equivalent_arrays)
    actual = load_model(directory / "model.bin")
    expected = load_model(directory / "model.npz")
    assert actual.config == expected.config
    for name, weight in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], weight, rtol=1e-6)


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstd.compress)])
def test_compressed_files_load_like_plain_ones(directory, tmp_path, suffix, compress):
    expected = load_model(directory)
    expected_entries = read_shortlist(expected.shortlist, expected, 100, 100).entries
    for path in list(directory.iterdir()):
        path.with_name(path.name + suffix).write_bytes(compress(path.read_bytes()))
    assert load_model(directory).shortlist == directory / SHORTLIST_NAME
    for path in list(directory.iterdir()):
        if path.suffix != suffix:
            path.unlink()
    save_model(load_model(directory), tmp_path / "saved")
    for path in (directory / (MODEL_NAME + suffix), tmp_path / "saved"):
        model = load_model(path)
        assert model.checksum() == expected.checksum()
        assert np.array_equal(
            read_shortlist(model.shortlist, model, 1, 1).entries, expected_entries
        )
    assert list_model_files([directory / (MODEL_NAME + suffix)]) == sorted(directory.iterdir())


def test_separate_vocabularies_are_found_by_name(tmp_path):
    model = make_random_model("marian", decoder="ssru", tied="output", source_vocabulary=60)
    model.source = SentencePieceTokenizer(train_sentencepiece())
    exported = tulkur.export(model, tmp_path / "exported", "marian")
    with np.load(exported / "model.npz") as archive:
        content, _ = serialize_marian_binary(dict(archive), BERGAMOT_INT8, with_alphas=True)
    (tmp_path / "model.enja.intgemm.alphas.bin").write_bytes(content)
    (exported / "source.spm").rename(tmp_path / "srcvocab.enja.spm")
    (exported / "target.spm").rename(tmp_path / "trgvocab.enja.spm")
    imported = load_model(tmp_path)
    assert (imported.source, imported.target) == (model.source, model.target)
    for name, weight in model.weights.items():
        np.testing.assert_allclose(imported.weights[name], weight, atol=np.abs(weight).max() / 250)


def test_search_uses_the_shortlist_beside_the_model(directory):
    source, _ = make_toy_pairs(1)[0]
    source_ids = [*get_toy_tokenizer().encode(source), 0]
    for shortlist, is_restricted in ((None, True), ("none", False)):
        translator = Translator(directory, precision="float32", shortlist=shortlist)
        (hypotheses,) = translator.engine.search([source_ids], SearchSettings(min_length=5))
        assert (set(hypotheses[0].ids) <= {*ALLOWED_IDS, *source_ids}) == is_restricted


def test_a_binary_shortlist_equals_its_text_form(directory):
    model = load_model(directory)
    generator = random.Random(0)
    tokens = model.source.tokens
    word_ids = range(400, len(tokens))
    rows = [
        generator.sample(word_ids, 3) if index in word_ids[::2] else []
        for index in range(len(tokens))
    ]
    rows[400].append(model.target.unk_id)
    lines = [
        f"{tokens[target]} {tokens[source]} {1 / rank}\n"
        for source, row in enumerate(rows)
        for rank, target in enumerate(row, 1)
    ]
    (directory / "lex.s2t").write_text("".join(lines), "utf-8")
    model.shortlist.write_bytes(serialize_shortlist(rows, first=7))
    binary = read_shortlist(model.shortlist, model, 100, 100)
    text_form = read_shortlist(directory / "lex.s2t", model, 7, 100)
    assert all(map(np.array_equal, binary, text_form, strict=True))
    for source_id in (400, 401, len(tokens) - 1):
        entries = binary.entries[binary.starts[source_id] : binary.starts[source_id + 1]]
        assert entries.tolist() == [*rows[source_id][:3], source_id]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.ruen.intgemm8.bin", ("ru", "en")),
        ("model.enzh_hant.intgemm.alphas.bin", ("en", "zh-Hant")),
        ("model.intgemm.alphas.bin", (None, None)),
        ("model.best.intgemm.bin", (None, None)),
        ("model.seen.bin", (None, None)),
    ],
)
def test_languages_come_from_an_unambiguous_file_name(directory, name, expected):
    (directory / MODEL_NAME).rename(directory / name)
    assert get_languages(directory) == expected


def test_metadata_takes_precedence_over_the_file_name(directory):
    metadata = {"sourceLanguage": "en", "targetLanguage": "de-CH"}
    (directory / "metadata.json").write_text(json.dumps(metadata))
    assert get_languages(directory) == ("en", "de-CH")
    with pytest.raises(TulkurError, match="it translates en to de-CH"):
        Translator(directory, precision="float32", target_language="fr")


def test_models_in_one_directory_get_their_own_files(directory):
    for name in ("model.deen.intgemm.alphas.bin", "model.enfr.intgemm.alphas.bin"):
        shutil.copy(directory / MODEL_NAME, directory / name)
    for name in ("srcvocab.enfr.spm", "trgvocab.enfr.spm"):
        (directory / name).write_bytes(b"damaged")
    (directory / "qualityModel.ende.bin").write_bytes(b"unused")
    with pytest.raises(TulkurError, match="several models"):
        load_model(directory)
    assert load_model(directory / MODEL_NAME).shortlist == directory / SHORTLIST_NAME
    assert load_model(directory / "model.deen.intgemm.alphas.bin").shortlist is None
    with pytest.raises(TulkurError, match=r"srcvocab\.enfr\.spm is damaged"):
        load_model(directory / "model.enfr.intgemm.alphas.bin")


def test_a_bergamot_config_names_the_files(directory):
    (directory / MODEL_NAME).rename(directory / "model.intgemm.alphas.bin")
    (directory / SHORTLIST_NAME).rename(directory / "shortlist.bin")
    (directory / "unrelated.spm").write_bytes(b"unused")
    (directory / "config.intgemm8bitalpha.yml").write_text(
        "models: [model.intgemm.alphas.bin]\nvocabs: [vocab.deen.spm, vocab.deen.spm]\n"
        "shortlist: [shortlist.bin, false]\n"
    )
    info = {"srcTags": {"en": "English"}, "trgTag": "de"}
    (directory / "model_info.json").write_text(json.dumps(info))
    assert load_model(directory).shortlist == directory / "shortlist.bin"
    assert load_model(directory).config.alignment_heads == 1
    assert get_languages(directory) == ("en", "de")


def test_a_matrix_packed_for_one_processor_is_named(directory):
    content = bytearray((directory / MODEL_NAME).read_bytes())
    content[24:32] = struct.pack("<Q", 0x1801)  # the type of the first tensor
    (directory / MODEL_NAME).write_bytes(content)
    with pytest.raises(TulkurError, match="packed for one processor"):
        load_model(directory)


@pytest.mark.parametrize("name", [MODEL_NAME, SHORTLIST_NAME])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_a_truncated_file_is_reported(directory, name, compress):
    content = compress((directory / name).read_bytes())
    for size in (0, 5, 20, 100, len(content) // 2, len(content) - 1):
        (directory / name).write_bytes(content[:size])
        with pytest.raises(TulkurError, match="damaged or cut short"):
            model = load_model(directory / MODEL_NAME)
            read_shortlist(model.shortlist, model, 100, 100)


def test_damaged_headers_raise_only_tulkur_errors(directory):
    generator = random.Random(0)
    model = load_model(directory)
    readers = {
        MODEL_NAME: read_binary_arrays,
        SHORTLIST_NAME: lambda path: read_shortlist(path, model, 100, 100),
    }
    for name, read_file in readers.items():
        original = (directory / name).read_bytes()
        error_count = 0
        for _ in range(150):
            content = bytearray(original)
            content[generator.randrange(generator.choice([48, 5000]))] = generator.randrange(256)
            (directory / name).write_bytes(content)
            try:
                read_file(directory / name)
            except TulkurError:
                error_count += 1
        assert error_count > 50


def test_a_size_beyond_the_decompression_limit_is_refused(tmp_path):
    head = struct.pack("<6Q2si", 1, 1, 2, 0x404, 1, 2**40, b"W\0", 4) + bytes(8)
    (tmp_path / "model.bin.gz").write_bytes(gzip.compress(head + bytes(10**6)))
    with pytest.raises(TulkurError, match=f"invalid size {2**40}"):
        load_model(tmp_path)
