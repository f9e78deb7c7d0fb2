"""Training one model on several directions."""

from collections import Counter

import httpx
import pytest
from factories import make_random_model, make_toy_pairs
from toy_tasks import SMALL_TRANSFORMER, TRAINING_OPTIONS, compute_accuracy

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.formats.corpus import Corpus
from tulkur.training.corpora import open_corpora
from tulkur.training.dataset import Shard
from tulkur.training.multilingual import scan_directions
from tulkur.training.run_directory import TrainingDirectory
from tulkur.training.settings import TrainingSettings
from tulkur.training.step import StepRunner

OPTIONS = TRAINING_OPTIONS | {"network": SMALL_TRANSFORMER, "vocabulary_size": 900}
SHORT_OPTIONS = OPTIONS | {"updates": 2}
FRENCH_LETTERS = str.maketrans("lmnoprs", "tuvwxyz")


def make_lines(count, seed=0):
    """Return the same sentences in three toy languages, by language code."""
    english, german = map(list, zip(*make_toy_pairs(count, seed, 4), strict=True))
    return {"en": english, "de": german, "fr": [line.translate(FRENCH_LETTERS) for line in german]}


def write_corpus(directory, source, target, count=60, seed=0, stem="train"):
    lines = make_lines(count, seed)
    paths = [directory / f"{stem}-{source}-{target}.{code}" for code in (source, target)]
    for path, code in zip(paths, (source, target), strict=True):
        path.write_text("\n".join(lines[code]) + "\n")
    return paths


def write_tmx(path, *codes):
    lines = make_lines(60)
    units = "".join(
        "<tu>"
        + "".join(
            f'<tuv xml:lang="{code}"><seg>{lines[code[:2]][index]}</seg></tuv>' for code in codes
        )
        + "</tu>"
        for index in range(60)
    )
    path.write_text(f'<tmx version="1.4"><header srclang="{codes[0]}"/><body>{units}</body></tmx>')
    return path


def list_directions(training, validation=(), **options):
    corpora = open_corpora(training, validation, None, TrainingSettings(**options))
    return list(map(str, corpora.directions))


def read_shard_pairs(run_directory, shard_index):
    directory = TrainingDirectory(run_directory)
    tokenizer = load_model(directory.initial_model_directory).source
    return [
        (
            tokenizer.decode(example.source[1:-1].tolist()),
            tokenizer.decode(example.target[:-1].tolist()),
        )
        for example in Shard(directory.get_shard_stem(shard_index))
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilingual")
    german, french = (write_corpus(directory, "en", code, 1500) for code in ("de", "fr"))
    options = OPTIONS | {"updates": 300, "both_directions": True}
    return tulkur.train(german, directory / "run", corpora=[french], **options)


@pytest.mark.parametrize("direction", ["en:de", "en:fr", "de:en", "fr:en"])
def test_the_target_language_selects_the_direction(run, direction):
    source, target = direction.split(":")
    lines = make_lines(30, seed=5)
    pairs = list(zip(lines[source], lines[target], strict=True))
    translator = Translator(run.model, target_language=target, precision="float32", threads=1)
    assert compute_accuracy(translator.translate(lines[source]), pairs) > 0.8
    assert run.validation[f"cross-entropy {direction}"] < 0.5


def test_scores_depend_on_the_target_language(run):
    lines = make_lines(1, seed=5)
    pairs = [(lines["en"][0], lines["fr"][0])]
    french_score, german_score = (
        Translator(run.model, target_language=code, precision="float32").score(pairs)[0]
        for code in ("fr", "de")
    )
    assert french_score > german_score + 2


def test_untrained_and_ambiguous_directions_raise(run):
    description = "de to en; en to de, fr; fr to en"
    assert load_model(run.model).describe()["directions"] == description
    for languages in (
        {"target_language": "it"},
        {"source_language": "de", "target_language": "fr"},
    ):
        with pytest.raises(TulkurError, match=description):
            Translator(run.model, precision="float32", **languages)
    translator = Translator(run.model, precision="float32")
    with pytest.raises(TulkurError, match="several directions"):
        translator.translate("abc")
    with pytest.raises(TulkurError, match="several directions"):
        translator.score([("abc", "def")])


def test_the_server_offers_exactly_the_trained_directions(run, serving):
    lines = make_lines(1, seed=5)
    with serving(run.model, precision="float32") as server:
        trained, untrained = (
            httpx.post(
                f"{server.url}/translate",
                json={"q": lines[source][0], "source": source, "target": "fr"},
            )
            for source in ("en", "de")
        )
    assert trained.json()["translatedText"] == lines["fr"][0]
    assert untrained.status_code == 400


def test_no_held_out_sentence_is_trained_in_any_direction(run):
    validation_pairs = list(Corpus(TrainingDirectory(run.model).validation_path))
    held_out = {side for pair in validation_pairs for side in pair[:2]}
    assert len(validation_pairs) == 4 * 75
    assert len(held_out) == 3 * 75  # both corpora hold out the same English sentences
    for shard_index in range(4):
        pairs = read_shard_pairs(run.model, shard_index)
        assert len(pairs) > 1400
        assert not held_out & {side for pair in pairs for side in pair}


def test_separate_corpora_of_opposite_directions_hold_out_the_same_pairs(tmp_path):
    files = [write_corpus(tmp_path, "en", "de"), write_corpus(tmp_path, "de", "en")]
    settings = TrainingSettings()
    _, held_out = scan_directions(open_corpora(files, [], None, settings), settings)
    assert held_out["en", "de"] == [(target, source) for source, target in held_out["de", "en"]]


def test_a_direction_without_a_validation_corpus_gets_held_out_pairs(tmp_path):
    german, french = (write_corpus(tmp_path, "en", code) for code in ("de", "fr"))
    valid = write_corpus(tmp_path, "de", "en", 7, seed=1, stem="valid")
    result = tulkur.train(german, tmp_path / "run", corpora=[french], valid=valid, **SHORT_OPTIONS)
    assert TrainingDirectory(result.model).read_manifest()["validation_directions"] == [
        {"direction": ["en", "de"], "pairs": 7},
        {"direction": ["en", "fr"], "pairs": 3},
    ]
    scores = result.validation
    mean = (scores["cross-entropy en:de"] + scores["cross-entropy en:fr"]) / 2
    assert scores["cross-entropy"] == pytest.approx(mean)


@pytest.mark.parametrize(("temperature", "expected_ratio"), [(1, 16), (2, 4), (4, 2)])
def test_temperature_applies_to_the_vocabulary_sample(tmp_path, temperature, expected_ratio):
    files = [write_corpus(tmp_path, "en", "de", 800), write_corpus(tmp_path, "en", "fr", 50)]
    settings = TrainingSettings(language_temperature=temperature)
    statistics, _ = scan_directions(open_corpora(files, [], None, settings), settings)
    german_lines = set(make_lines(800)["de"])
    counts = Counter(target in german_lines for _, target in statistics.sample)
    assert counts[True] / counts[False] == pytest.approx(expected_ratio, rel=0.02)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    german = write_corpus(tmp_path, "en", "de", 450)
    french = write_corpus(tmp_path, "en", "fr", 50)
    valid_corpora = [write_corpus(tmp_path, "en", code, 3, 1, "valid") for code in ("de", "fr")]
    options = OPTIONS | {"corpora": [french], "valid_corpora": valid_corpora, "case_noise": 0.5}
    options |= {"updates": 8, "valid_every": 3, "dropout": 0.1}
    run_train_step = StepRunner.run_train_step
    tag_counts = Counter()

    def count_tags(runner, batch, *arguments):
        tag_counts.update(
            runner.model.source.tokens[example.source[0]] for example in batch.examples
        )
        return run_train_step(runner, batch, *arguments)

    def fail_at_update_5(runner, batch, *arguments):
        if batch.update == 5:
            raise KeyboardInterrupt
        return run_train_step(runner, batch, *arguments)

    monkeypatch.setattr(StepRunner, "run_train_step", fail_at_update_5)
    with pytest.raises(KeyboardInterrupt):
        tulkur.train(german, tmp_path / "resumed", **options)
    monkeypatch.setattr(StepRunner, "run_train_step", count_tags)
    expected, actual = (
        (tulkur.train(german, tmp_path / name, **options).model / "model.safetensors").read_bytes()
        for name in ("uninterrupted", "resumed")
    )
    assert actual == expected
    assert tag_counts.keys() == {">>de<<", ">>fr<<"}
    assert tag_counts[">>de<<"] / tag_counts[">>fr<<"] == pytest.approx(3, rel=0.05)
    renamed = [french[0], french[1].rename(tmp_path / "renamed.it")]
    with pytest.raises(TulkurError, match="corpus languages changed"):
        tulkur.train(
            german,
            tmp_path / "resumed",
            **options | {"corpora": [renamed], "valid_corpora": valid_corpora[:1]},
        )


def test_one_target_language_needs_no_token(tmp_path):
    german, french = (write_corpus(tmp_path, code, "en") for code in ("de", "fr"))
    result = tulkur.train(german, tmp_path / "run", corpora=[french], **SHORT_OPTIONS)
    translator = Translator(result.model, precision="float32")
    assert (translator.prompt.prefix, translator.languages) == ("", (None, "en"))
    with pytest.raises(TulkurError, match="de to en; fr to en"):
        translator.with_languages("it", "en")


def test_fine_tuning_adds_directions(run, tmp_path):
    options = TRAINING_OPTIONS | {"updates": 1}
    german_to_french = write_corpus(tmp_path, "de", "fr")
    result = tulkur.train(german_to_french, tmp_path / "a", init=run.model, **options)
    directions = load_model(result.model).describe()["directions"]
    assert directions == "de to en, fr; en to de, fr; fr to en"
    save_model(make_random_model(), tmp_path / "bilingual")
    result = tulkur.train(
        german_to_french,
        tmp_path / "b",
        init=tmp_path / "bilingual",
        both_directions=True,
        **options,
    )
    translator = Translator(result.model, source_language="fr", precision="float32")
    assert translator.prompt.prefix == ">>de<< "


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.en a.de", ("en", "de")),
        ("a.en-de.EN.gz a.en-de.de.gz", ("en", "de")),
        ("a.en.txt a.pt_BR.txt", ("en", "pt")),
        ("a.pt_PT a.pt_BR", ("pt-PT", "pt-BR")),
        ("a.eng_Latn a.zho_Hant", ("en", "zh-Hant")),
        *((names, None) for names in ("a.src a.tgt", "a.ori a.cor", "a.in a.out", "a.txt b.txt")),
        *((names, None) for names in ("a.en b.en", "a b", "a.source a.target", "a.1 a.2")),
    ],
)
def test_languages_from_suffixes(tmp_path, names, expected):
    paths = [tmp_path / name for name in names.split()]
    for path in paths:
        path.touch()
    assert Corpus(paths).detect_languages() == expected


def test_languages_from_headers_and_options(tmp_path):
    german = write_tmx(tmp_path / "de.tmx", "en-US", "de-DE")
    french = write_corpus(tmp_path, "en", "fr")
    both = write_tmx(tmp_path / "both.tmx", "en", "de", "fr")
    assert list_directions([german, french]) == ["en:de", "en:fr"]
    assert list_directions([german], both_directions=True) == ["en:de", "de:en"]
    assert list_directions([both, both], corpus_langs=["de:fr", "en:de"]) == ["de:fr", "en:de"]
    assert list_directions([german, french], corpus_langs=["auto", "en:br"]) == ["en:de", "en:br"]


def test_one_direction_and_manual_tokens_are_not_multilingual(tmp_path):
    german = write_corpus(tmp_path, "en", "de")
    unknown = tmp_path / "pairs.tsv"
    unknown.write_text("one two\tthree four\n")
    assert list_directions([german, write_tmx(tmp_path / "a.tmx", "en-GB", "de"), unknown]) == []
    french = write_corpus(tmp_path, "en", "fr")
    french[0].write_text(">>fr<< abc\n" * 60)
    assert list_directions([german, french]) == []
    with pytest.raises(TulkurError, match="already start with a language token"):
        list_directions([german, french], both_directions=True)


@pytest.mark.parametrize(
    ("training", "validation", "options", "message"),
    [
        ("de fr unknown", "", {}, "languages of .*pairs.tsv are unknown.*corpus_langs"),
        ("unknown", "", {"both_directions": True}, "are unknown"),
        ("de fr", "unknown", {}, "are unknown.*valid_langs"),
        ("de fr", "unknown", {"valid_langs": ["en:it"]}, "en:it, which is not one of"),
        ("de fr", "", {"langs": ("en", "de")}, "suffixes are en:de and en:fr"),
        ("de fr", "", {"langs": ("en", "de"), "both_directions": True}, "suffixes are"),
        ("de fr", "", {"corpus_langs": ["en:de"]}, "1 values for 2 corpora"),
        ("de", "", {"corpus_langs": ["en-de"]}, "expected a pair such as en:de"),
        ("de", "", {"both_directions": True, "source_prefix": "x"}, "applies to every corpus"),
        ("de", "", {"both_directions": True, "language_model": True}, "monolingual"),
        ("de", "", {"new_language": ["gsw:de"]}, "needs .*init"),
    ],
)
def test_invalid_languages_raise(tmp_path, training, validation, options, message):
    files = {code: write_corpus(tmp_path, "en", code) for code in ("de", "fr")}
    files["unknown"] = tmp_path / "pairs.tsv"
    files["unknown"].write_text("one two\tthree four\n")
    file_lists = ([files[name] for name in names.split()] for names in (training, validation))
    with pytest.raises(TulkurError, match=message):
        list_directions(*file_lists, **options)
