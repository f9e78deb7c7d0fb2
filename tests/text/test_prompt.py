"""A model accepts the directions that it can translate, and refuses the others."""

from dataclasses import replace

import pytest
from factories import get_toy_tokenizer, make_random_model, make_toy_pairs, write_sides

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.converters.t5 import TASK
from tulkur.checkpoints.registry import load_model
from tulkur.text.prompt import PromptFormat
from tulkur.text.tokenizer import WordLevelTokenizer
from tulkur.training.held_out import CorpusStatistics
from tulkur.training.settings import TrainingSettings
from tulkur.training.task import record_task
from tulkur.training.vocabulary import learn_vocabulary

T5_TASKS = {
    "summarization": "summarize: ",
    "translation_en_to_de": "translate English to German: ",
    "translation_en_to_fr": "translate English to French: ",
}
T5_METADATA = {"origin": "Hugging Face T5", "task": TASK, "task_prefixes": T5_TASKS}


def build_format(codes="", prefix="", **metadata):
    vocabulary = WordLevelTokenizer(["</s>", "<unk>", *(f">>{code}<<" for code in codes.split())])
    return PromptFormat.from_metadata(metadata, vocabulary, prefix)


def tag_pairs(pairs):
    return [
        (f">>{'fr' if index % 2 else 'de'}<< {source}", target)
        for index, (source, target) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    ("source", "target"), [("en", "is"), ("de", "en"), (None, "ja"), ("fr", None)]
)
def test_t5_refuses_a_direction_that_its_config_lacks(source, target):
    with pytest.raises(TulkurError, match="it translates en to de, fr"):
        build_format(**T5_METADATA).resolve(source, target)


@pytest.mark.parametrize(("source", "target"), [("en", "de"), ("eng", "de-AT"), (None, "German")])
def test_t5_gets_the_task_of_its_config(source, target):
    prompt = build_format(**T5_METADATA).resolve(source, target)
    assert prompt.split_line("Hello") == ("Hello", "translate English to German: ")
    assert (prompt.source_language, prompt.target_language.base) == ("en", "de")


def test_t5_without_a_direction_needs_a_task_on_each_line():
    prompt = build_format(**T5_METADATA).resolve()
    task = "translate English to French: "
    assert prompt.split_line(f"{task}One. Two.") == ("One. Two.", task)
    assert prompt.split_line("summarize: One.") == ("summarize: One.", "")
    assert prompt.split_line(" ") == (" ", "")
    assert prompt.split_line("Hello", require_direction=False) == ("Hello", "")
    with pytest.raises(
        TulkurError, match=r"several directions \(en to de, fr\).*`target_language`"
    ):
        prompt.split_line("Hello")


def test_an_explicit_prefix_is_never_checked():
    prompt = build_format(**T5_METADATA).resolve(None, None, "translate English to Icelandic: ")
    assert (prompt.source_language, prompt.target_language) == ("en", "is")
    assert build_format("de fr").resolve("xx", "is", "").split_line("Hello") == ("Hello", "")


def test_t5_without_listed_tasks_refuses_only_what_it_cannot_spell():
    vocabulary = WordLevelTokenizer(["</s>", "<unk>", "English", "español"])
    prompt_format = PromptFormat.from_metadata({"task": TASK}, vocabulary, "")
    assert prompt_format.resolve("es", "en").prefix == "translate Spanish to English: "
    with pytest.raises(TulkurError, match="letters of Japanese"):
        prompt_format.resolve("en", "ja")


@pytest.mark.parametrize(
    ("model_direction", "requested_direction", "is_accepted"),
    [
        ("en de", "en fr", False),
        ("en de", "de en", False),
        ("eng deu", "fr de", False),
        ("en tll", "en de", False),
        ("en zh-CN", "en zh-TW", False),
        ("en no", "en nn", False),
        ("en-US de-DE", "en-GB de-AT", True),
        ("en no", "en nb", True),
        ("en jap", "en ja", True),
        ("zho eng", "yue en", True),
        ("en zh", "en zh-TW", True),
        ("mul en", "is en", True),
        ("gem en", "is en", True),
        ("ROMANCE en", "pt en", True),
        ("fr+fr_BE+pt en", "pt en", True),
        ("fr+fr_BE+pt en", "de en", False),
        ("src tgt", "en de", True),
    ],
)
def test_a_bilingual_model_checks_both_languages(model_direction, requested_direction, is_accepted):
    source, target = model_direction.split()
    prompt_format = build_format(source_language=source, target_language=target)
    if is_accepted:
        assert prompt_format.resolve(*requested_direction.split()).prefix == ""
    else:
        with pytest.raises(TulkurError, match="it translates"):
            prompt_format.resolve(*requested_direction.split())


@pytest.mark.parametrize(
    ("codes", "target", "expected"),
    [
        ("pob por", "pt", "por"),
        ("pob por", "pt-PT", "por"),
        ("pob por", "pt_BR", "pob"),
        ("cmn cmn_Hant cmn_Hans cmn_Latn yue", "zh", "cmn_Hans"),
        ("cmn cmn_Hant cmn_Hans cmn_Latn yue", "zh-TW", "cmn_Hant"),
        ("cmn cmn_Hant cmn_Hans cmn_Latn yue", "cmn", "cmn"),
        ("fr_BE fr fr_CA", "fra", "fr"),
        ("fr_BE fr fr_CA", "fr-CA", "fr_CA"),
        ("fr_BE fr fr_CA", "fr-CH", "fr"),
        ("srp_Latn srp_Cyrl", "sr", "srp_Cyrl"),
        ("srp_Latn hrv", "sr", "srp_Latn"),
        ("nno nob", "no", "nob"),
        ("formal informal", "formal", "formal"),
        ("deu", None, "deu"),
    ],
)
def test_the_closest_language_token_is_chosen(codes, target, expected):
    assert build_format(codes).resolve("en", target).prefix == f">>{expected}<< "


def test_several_language_tokens_need_a_target_that_one_of_them_serves():
    prompt_format = build_format("cmn_Hans yue", source_language="eng", target_language="zho")
    for target in ("de", "zh-TW"):
        with pytest.raises(TulkurError, match="it translates en to cmn_Hans, yue"):
            prompt_format.resolve("en", target)
    prompt = prompt_format.resolve()
    assert prompt.target_language is None
    assert prompt.split_line(">>zh<<Hello") == ("Hello", ">>cmn_Hans<< ")
    with pytest.raises(TulkurError, match="several directions"):
        prompt.split_line("Hello")


def test_a_translator_refuses_another_language_and_reports_canonical_codes():
    model = make_random_model()
    model.metadata = {"source_language": "eng", "target_language": "deu"}
    translator = Translator(model, beam=1, threads=1)
    assert translator.languages == ("en", "de")
    assert 'lang="de"' in translator.translate_document('<html lang="en"></html>', "html")
    with pytest.raises(TulkurError, match="it translates en to de"):
        Translator(model, source_language="en", target_language="fr")


def test_fine_tuning_gives_t5_a_new_direction_in_place_of_its_own():
    model = replace(make_random_model(), metadata=T5_METADATA)
    for options in ({"langs": ("en", "is")}, {"source_prefix": "translate English to Icelandic: "}):
        prompt_format = record_task(
            model, CorpusStatistics(10), TrainingSettings(**options), None
        ).prompt_format
        assert prompt_format.resolve().prefix == "translate English to Icelandic: "
        with pytest.raises(TulkurError, match="it translates en to is"):
            prompt_format.resolve("en", "de")


def test_fine_tuning_a_multilingual_model_stores_its_token():
    model = replace(make_random_model(), metadata={"language_tokens": [">>pob<<", ">>por<<"]})
    tuned_model = record_task(model, CorpusStatistics(10), TrainingSettings(), ("en-US", "pt-BR"))
    assert tuned_model.prompt_format.resolve().prefix == ">>pob<< "
    with pytest.raises(TulkurError, match="no language token for is"):
        record_task(model, CorpusStatistics(10), TrainingSettings(langs=("en", "is")), None)


def test_a_multi_source_line_keeps_its_token():
    model = make_random_model(sources=2)
    model.metadata = {"language_tokens": [">>de<<", ">>fr<<"]}
    line = ">>fr<< one\ttwo"
    assert model.prompt_format.resolve().split_line(line) == (line, "")


def test_rare_quotations_are_not_language_tokens():
    statistics = CorpusStatistics(1000)
    statistics.language_token_counts.update({">>Ja<<": 3})
    assert record_task(make_random_model(), statistics, TrainingSettings(), None).metadata == {
        "origin": "Tulkur"
    }


def test_a_partly_tagged_corpus_keeps_its_untagged_direction():
    statistics = CorpusStatistics(1000)
    statistics.language_token_counts.update({">>fr<<": 400})
    model = record_task(make_random_model(), statistics, TrainingSettings(), ("en", "de"))
    prefixes = [model.prompt_format.resolve("en", code).prefix for code in (None, "de", "fr")]
    assert prefixes == ["", "", ">>fr<< "]
    with pytest.raises(TulkurError, match="it translates en to de, fr"):
        model.prompt_format.resolve("en", "is")


def assert_token_reaches_every_sentence(model):
    translator = Translator(model, beam=1, threads=1)
    french_translator = Translator(model, target_language="fr", beam=1, threads=1)
    first, second = (source.capitalize() + "." for source, _ in make_toy_pairs(2))
    expected = " ".join(translator.translate([f">>fr<< {first}", f">>fr<< {second}"]))
    assert translator.translate(f">>fr<< {first} {second}") == expected
    assert french_translator.translate(f"{first} {second}") == expected
    french_ids, _ = french_translator.encode_pair(first, "")
    assert french_ids[:-1] == model.source.encode(f">>fr<< {first}")


def test_training_on_tagged_lines_gives_a_multilingual_model(tmp_path):
    corpus = write_sides(tmp_path, tag_pairs(make_toy_pairs(200)))
    network = {"layers": 1, "width": 32, "heads": 2, "feed_forward": 32}
    options = {"updates": 1, "batch_tokens": 256, "metric": "cross-entropy", "threads": 1}
    tulkur.train(corpus, tmp_path / "run", network=network, **options)
    model = load_model(tmp_path / "run")
    assert list(model.source.language_tokens) == [">>de<<", ">>fr<<"]
    assert_token_reaches_every_sentence(model)
    with pytest.raises(TulkurError, match="to de, fr"):
        Translator(model, target_language="is")
    with pytest.raises(TulkurError, match="several directions"):
        Translator(model, threads=1).translate("Hello")


def test_a_model_whose_tokens_were_not_recorded_still_gets_them():
    vocabulary = learn_vocabulary(tag_pairs(make_toy_pairs(300)), get_toy_tokenizer().size)
    model = replace(make_random_model(), metadata={"origin": "Tulkur"})
    assert model.prompt_format.resolve("en", "fr").prefix == ""
    assert_token_reaches_every_sentence(replace(model, source=vocabulary, target=vocabulary))


def test_recorded_directions_restrict_and_complete_the_prompt():
    directions = [["en", "de"], ["en", "fr"], ["de", "en"]]
    prompt_format = build_format("de en fr", directions=directions)
    assert prompt_format.describe_directions() == "en to de, fr; de to en"
    assert prompt_format.resolve("de").prefix == ">>en<< "
    assert prompt_format.resolve(None, "fr-CA").source_language == "en"
    assert not prompt_format.resolve("en").is_complete
    with pytest.raises(TulkurError, match="does not translate from de to fr; it translates en to"):
        prompt_format.resolve("de", "fr")
