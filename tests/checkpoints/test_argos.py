"""Argos packages, against the calls to CTranslate2 that Argos Translate makes."""

import json
import random
import shutil
import zipfile

import ctranslate2
import pytest
from binary_models import train_sentencepiece, write_argos_package, zip_package
from factories import make_toy_pairs, write_sides
from sentencepiece import SentencePieceProcessor

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.model_files import list_model_files
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.search.settings import SearchSettings
from tulkur.text.moses_tokenizer import MosesBpeTokenizer

PAIRS = make_toy_pairs(4)
PROCESSOR = SentencePieceProcessor(model_proto=train_sentencepiece())
BPE_CODES = (
    "#version: 0.2\nl o\nlo w</w>\ne r</w>\nlo w\na a\n& q\n&q u\n&qu o\n&quo t\n&quot ;</w>\n"
)
BPE_PIECES = "low low@@ er l@@ aa@@ a@@ a I t &apos;@@ s &quot; , .".split()


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return write_argos_package(tmp_path_factory.mktemp("argos") / "translate-en_de-1_9")


def score_in_ctranslate2(package, prefix=()):
    """Return the token log-probabilities of each target in PAIRS, after `prefix`."""
    peer = ctranslate2.Translator(str(package / "model"), compute_type="float32", intra_threads=1)
    sources, targets = (
        PROCESSOR.encode(list(side), out_type=str) for side in zip(*PAIRS, strict=True)
    )
    results = peer.score_batch(sources, [[*prefix, *target] for target in targets])
    return [pytest.approx(result.log_probs[len(prefix) :], abs=1e-3) for result in results]


def score_in_tulkur(model):
    return list(map(list, Translator(model, precision="float32", threads=1).token_scores(PAIRS)))


def test_every_form_of_a_package_is_the_same_model(package, tmp_path):
    expected = score_in_ctranslate2(package)
    archive = zip_package(package, tmp_path / "en_de.argosmodel")
    for path in (archive, package, package.parent, package / "model"):
        assert score_in_tulkur(path) == expected
    files = sorted(path for path in package.rglob("*") if path.is_file())
    assert list_model_files([package]) == list_model_files([package / "model"]) == files
    assert list(tmp_path.iterdir()) == [archive]


def test_greedy_search_equals_that_of_ctranslate2(package):
    translator = Translator(package, precision="float32", threads=1)
    model = translator.engine.model
    sources = [source for source, _ in PAIRS]
    settings = SearchSettings(beam=1, max_length=12, stop_loops=False)
    source_ids = [[*model.source.encode(source), model.source.eos_id] for source in sources]
    peer = ctranslate2.Translator(str(package / "model"), compute_type="float32", intra_threads=1)
    results = peer.translate_batch(
        PROCESSOR.encode(sources, out_type=str), beam_size=1, max_decoding_length=12
    )
    for hypotheses, result in zip(
        translator.engine.search(source_ids, settings), results, strict=True
    ):
        assert [model.target.tokens[index] for index in hypotheses[0].ids] == result.hypotheses[0]


def test_metadata_gives_the_languages_and_the_target_prefix(tmp_path):
    prefix = PROCESSOR.id_to_piece(10)
    metadata = {"from_code": "pb", "to_code": "zt", "target_prefix": prefix}
    package = write_argos_package(tmp_path / "package", metadata=metadata)
    assert score_in_tulkur(package) == score_in_ctranslate2(package, [prefix])
    assert load_model(package).prompt_format.describe_directions() == "pt-BR to zh-Hant"
    with pytest.raises(TulkurError, match="does not translate to de"):
        Translator(package, precision="float32", target_language="de")


def test_fine_tuning_starts_from_the_packages_scores(tmp_path):
    package = write_argos_package(tmp_path / "package", max_relative_positions=3)
    corpus = write_sides(tmp_path, make_toy_pairs(60))
    options = {"valid": write_sides(tmp_path, PAIRS, "valid"), "init": package, "threads": 1}
    options |= {"precision": "float32", "batch_tokens": 256}
    tulkur.train(corpus, tmp_path / "run", updates=1, learning_rate=1e-9, **options)
    assert score_in_tulkur(tmp_path / "run") == score_in_ctranslate2(package)


def test_moses_and_bpe_split_text_as_argos_does(tmp_path):
    package = write_argos_package(tmp_path / "package", bpe=(BPE_CODES, BPE_PIECES))
    save_model(load_model(zip_package(package, tmp_path / "bpe.argosmodel")), tmp_path / "saved")
    tokenizer = load_model(tmp_path / "saved").source
    ids = tokenizer.encode("“low” low, lower aaaa.")
    pieces = "&quot; low &quot; low , low@@ er aa@@ a@@ a .".split()
    assert [tokenizer.pieces[index] for index in ids] == pieces
    assert tokenizer.decode(ids) == '"low" low, lower aaaa.'
    assert tokenizer.find_word_starts(ids) == [0, 1, 2, 3, 4, 5, 7, 10]


def test_bpe_codes_without_a_version_end_a_word_with_a_symbol():
    tokenizer = MosesBpeTokenizer("l o\nlo w\n", ["</s>", "<unk>", *BPE_PIECES], "en")
    assert [tokenizer.pieces[index] for index in tokenizer.encode("low")] == ["low"]
    assert tokenizer.decode(tokenizer.encode("a" * 20_000)) == "a" * 20_000
    with pytest.raises(ValueError, match="line 2 is not two subwords"):
        MosesBpeTokenizer("l o\nlow\n", ["</s>", "<unk>"], "en")


@pytest.mark.parametrize(
    ("name", "size", "compression", "message"),
    [
        ("padding", 70 * 2**20, zipfile.ZIP_DEFLATED, "over the limit"),
        ("a/" * 300, 0, zipfile.ZIP_STORED, "more than 512 characters"),
        ("padding", 1, zipfile.ZIP_BZIP2, "compression method 12"),
    ],
    ids=["size", "name", "method"],
)
def test_an_archive_beyond_the_limits_is_refused(
    package, tmp_path, name, size, compression, message
):
    path = zip_package(package, tmp_path / "en_de.argosmodel")
    with zipfile.ZipFile(path, "a", compression, compresslevel=1) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(TulkurError, match=message):
        load_model(path)


def test_other_archives_and_package_types_are_named(package, tmp_path):
    with pytest.raises(TulkurError, match="not an Argos package"):
        load_model(zip_package(package / "model", tmp_path / "other.zip"))
    copy = shutil.copytree(package, tmp_path / "copy")
    (copy / "metadata.json").write_text(json.dumps({"type": "sbd"}))
    with pytest.raises(TulkurError, match="has the type 'sbd'"):
        load_model(copy)


def test_a_damaged_archive_is_reported_or_loads_unchanged(package, tmp_path):
    path = zip_package(package, tmp_path / "en_de.argosmodel")
    expected = load_model(path).checksum()
    original = path.read_bytes()
    path.write_bytes(original[:-30])
    with pytest.raises(TulkurError, match="damaged or cut short"):
        load_model(path)
    generator = random.Random(0)
    for _ in range(100):
        content = bytearray(original)
        # The directory of an archive is at its end.
        content[-generator.randrange(1, generator.choice([500, len(content)]))] ^= 0xFF
        path.write_bytes(content)
        try:
            assert load_model(path).checksum() == expected
        except TulkurError as error:
            assert str(path) in str(error)
