"""BART, mBART, M2M100, NLLB, mT5 and MADLAD agree with `transformers` in every layout."""

import json
import shutil
from functools import cache
from itertools import starmap

import numpy as np
import pytest
import torch
from factories import make_toy_pairs, write_sides
from family_models import FAMILIES, Reference, write_family
from safetensors.torch import load_file

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.extension import add_language, add_tokens
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.training.batches import pack_examples
from tulkur.training.dataset import Example
from tulkur.training.micro_batch import convert_to_model_order

PAIRS = make_toy_pairs(4)
SOURCES = [source for source, _ in PAIRS]
GREEDY = {"beam": 1, "max_length": 6, "min_length": 0, "stop_loops": False}
TAGGED_FAMILIES = ["nllb", "m2m100", "mbart50", "madlad"]
OLDER_TOKENIZER_FILES = ["*.model", "vocab.json", "merges.txt"]


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return cache(lambda name: write_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_directory(get_directory, tmp_path):
    return lambda name: shutil.copytree(get_directory(name), tmp_path / name)


def create_translator(name, model, **options):
    defaults = {"precision": "float32", "threads": 1, "protect": False}
    return Translator(model, **defaults | FAMILIES[name].languages | GREEDY | options)


def assert_same_scores(translator, reference, pairs=PAIRS):
    for pair, scores in zip(pairs, translator.token_scores(pairs), strict=True):
        assert scores == pytest.approx(reference.score(*pair), abs=1e-3)


def remove_files(directory, patterns):
    for pattern in patterns:
        for path in directory.glob(pattern):
            path.unlink()


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_and_greedy_search_agree_with_transformers(name, get_directory):
    translator = create_translator(name, get_directory(name))
    reference = Reference(name, get_directory(name))
    assert_same_scores(translator, reference)
    sources = [translator.encode_pair(*pair)[0] for pair in PAIRS]
    suppressed_ids = translator.engine.model.suppressed_token_ids.tolist()
    expected = reference.generate(SOURCES, 6, suppressed_ids)
    assert len(set(map(tuple, expected))) > 1
    for batch_size in (1, 4):
        settings = translator.decoding.replace(batch_size=batch_size)
        assert [best.ids for (best,) in translator.engine.search(sources, settings)] == expected


@pytest.mark.parametrize("name", ["nllb", "mbart25", "bart"])
def test_int8_agrees_with_float32(name, get_directory):
    def score(precision):
        translator = create_translator(name, get_directory(name), precision=precision)
        return np.concatenate(list(translator.token_scores(PAIRS)))

    assert np.abs(score("int8") - score("float32")).mean() < 0.1


@pytest.mark.parametrize(
    ("name", "removed_files"),
    [(name, ["tokenizer.json"]) for name in FAMILIES]
    + [(name, OLDER_TOKENIZER_FILES) for name in FAMILIES if name != "m2m100"],
)
def test_either_tokenizer_format_suffices_and_is_saved(name, removed_files, copy_directory):
    directory = copy_directory(name)
    expected = load_model(directory)
    remove_files(directory, removed_files)
    imported = load_model(directory)
    save_model(imported, directory / "native")
    for model in (imported, load_model(directory / "native")):
        assert model.config == expected.config
        assert model.source.tokens == expected.source.tokens
        assert model.source.language_tokens == expected.source.language_tokens
        assert model.suppressed_token_ids.tolist() == expected.suppressed_token_ids.tolist()
        for text in SOURCES:
            assert model.source.encode(text) == expected.source.encode(text)
            assert model.source.decode(model.source.encode(text)) == text
        ids = model.source.encode("a </s> <pad> de_DE deu_Latn __de__ <mask>")
        assert model.source.special_token_ids.union([model.source.eos_id]).isdisjoint(ids)


@pytest.mark.parametrize("name", ["nllb", "m2m100", "mbart50", "bart", "mt5"])
def test_added_tokens_agree_with_transformers(name, tmp_path):
    directory = write_family(name, tmp_path / name, added_tokens=["Tulkur"])
    pairs = [(f"{source} Tulkur", f"Tulkur {target}") for source, target in PAIRS]
    save_model(load_model(directory), tmp_path / "native")
    translator = create_translator(name, tmp_path / "native")
    assert_same_scores(translator, Reference(name, directory), pairs)
    tokenizer = translator.engine.model.target
    assert tokenizer.decode(tokenizer.encode(pairs[0][0])) == pairs[0][0]


def test_a_half_precision_checkpoint_with_every_copy_of_the_embedding_loads(copy_directory):
    directory = copy_directory("nllb")
    expected = load_model(directory)
    tensors = {
        name: tensor.half() for name, tensor in load_file(directory / "model.safetensors").items()
    }
    for module in ("lm_head", "model.encoder.embed_tokens", "model.decoder.embed_tokens"):
        tensors[f"{module}.weight"] = tensors["model.shared.weight"]
    tensors["model.encoder.embed_positions.weights"] = torch.zeros(130, 32)
    remove_files(directory, ["model.safetensors"])
    torch.save(tensors, directory / "pytorch_model.bin")
    for name, weight in load_model(directory).weights.items():
        assert weight == pytest.approx(expected.weights[name], abs=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_loads_the_export(name, get_directory, tmp_path):
    model = load_model(get_directory(name))
    directory = tulkur.export(model, tmp_path / "export", "huggingface")
    assert_same_scores(create_translator(name, model), Reference(name, directory))
    reimported = load_model(directory)
    assert (reimported.config, reimported.source) == (model.config, model.source)


@pytest.mark.parametrize(
    ("name", "code", "expected_tag"),
    [
        ("nllb", "de", "deu_Latn"),
        ("nllb", "pt_BR", "por_Latn"),
        ("nllb", "zh", "zho_Hans"),
        ("nllb", "zh-TW", "zho_Hant"),
        ("nllb", "ar", "arb_Arab"),
        ("nllb", "fa", "pes_Arab"),
        ("nllb", "no", "nob_Latn"),
        ("nllb", "ace_Arab", "ace_Arab"),
        ("m2m100", "German", "__de__"),
        ("m2m100", "__fr__", "__fr__"),
        ("m2m100", "nso", "__ns__"),
        ("mbart50", "pt-BR", "pt_XX"),
        ("mbart50", "zh", "zh_CN"),
        ("mbart50", "ja_XX", "ja_XX"),
        ("madlad", "zh-TW", "<2zh_Hant>"),
        ("madlad", "<2zh>", "<2zh>"),
    ],
)
def test_ordinary_codes_select_the_tag(name, code, expected_tag, get_directory):
    model = load_model(get_directory(name))
    prompt = model.prompt_format.resolve("en", code)
    assert expected_tag in [model.source.tokens[i] for i in model.source.encode(prompt.prefix)]
    assert prompt.target_language.is_valid


@pytest.mark.parametrize(
    ("name", "languages", "message"),
    [
        ("nllb", ("en", "germann"), r"no language germann; the closest are deu_Latn \(German\)"),
        ("nllb", ("Klingon", "de"), "no language Klingon; its languages are ace_Arab, "),
        ("mbart50", ("en", "zh-TW"), r"the closest are zh_CN \(Chinese\)"),
        ("m2m100", (None, "de"), "needs `source_language`; its languages are af, am"),
        ("m2m100", (None, None), "needs `source_language` and `target_language`"),
        ("madlad", (None, None), "any language to de, fr, zh, zh_Hant.*target_language"),
        ("madlad", (None, "is"), "it translates any language to de, fr"),
    ],
)
def test_an_unknown_or_missing_language_is_an_error(name, languages, message, get_directory):
    prompt_format = load_model(get_directory(name)).prompt_format
    with pytest.raises(TulkurError, match=message):
        prompt_format.resolve(*languages).split_line("text")


def test_one_batch_holds_several_directions(get_directory):
    translator = create_translator("nllb", get_directory("nllb"), beam=3)
    lines = [SOURCES[0], f">>fr<< {SOURCES[0]}", f">>en<< >>is<< {SOURCES[0]}"]
    expected = [
        translator.with_languages(*languages).translate(SOURCES[0], warn=False)
        for languages in [("en", "de"), ("en", "fr"), ("is", "en")]
    ]
    assert translator.translate(lines, warn=False) == expected
    assert len(set(expected)) > 1


def test_the_forced_bos_token_is_the_default_target(copy_directory):
    directory = copy_directory("mbart50")
    tag_id = load_model(directory).source.language_tokens[">>fr_XX<<"]
    (directory / "generation_config.json").write_text(json.dumps({"forced_bos_token_id": tag_id}))
    prompt_format = load_model(directory).prompt_format
    assert prompt_format.resolve("de").prefix == ">>fr_XX<< >>de_DE<< "
    assert prompt_format.resolve("de", "en").prefix == ">>en_XX<< >>de_DE<< "


@pytest.mark.parametrize("name", ["nllb", "mbart50", "mbart25", "bart"])
def test_attention_columns_are_the_source_tokens(name, get_directory):
    translator = create_translator(name, get_directory(name))
    reference = Reference(name, get_directory(name))
    reference.network.set_attn_implementation("eager")
    source_ids, target_ids = translator.encode_pair(*PAIRS[0])
    _, (attention,) = translator.engine.score_targets([(source_ids, target_ids)], attention=True)
    encoder_ids = reference.encode(SOURCES[0])
    decoder_ids = torch.tensor([reference.start_ids + target_ids[:-1]])
    output = reference.network(encoder_ids, decoder_input_ids=decoder_ids, output_attentions=True)
    text_length = len(translator.engine.model.source.encode(SOURCES[0])) + 1
    first_position = 0 if name == "mbart25" else 1
    expected = output.cross_attentions[-1][0].mean(0)[-len(target_ids) :, first_position:]
    assert attention[:, -text_length:] == pytest.approx(
        expected[:, :text_length].detach().numpy(), abs=1e-4
    )


@pytest.mark.parametrize("name", ["nllb", "bart", "madlad"])
def test_masked_spans_survive(name, get_directory):
    translator = create_translator(name, get_directory(name), protect=True)
    ((best,),) = translator.stream([f"<b>{SOURCES[0]}</b> {SOURCES[1]} ☃ %s"], alignment=True)
    assert [best.text.count(span) for span in ("<b>", "</b>", "☃", "%s")] == [1] * 4
    assert best.links


@pytest.mark.parametrize("name", TAGGED_FAMILIES)
@pytest.mark.parametrize("removed_files", [[], ["*.model"]])
def test_an_added_language_starts_as_the_related_one(name, removed_files, copy_directory):
    directory = copy_directory(name)
    if name != "m2m100":
        remove_files(directory, removed_files)
    model = add_language(load_model(directory), "gsw", "de")
    save_model(add_tokens(model, ["ŋ"], [model.source.unk_id]), directory / "native")
    translator = create_translator(name, directory / "native")
    assert translator.with_languages("en", "gsw").score(PAIRS) == translator.score(PAIRS)
    tokenizer = translator.engine.model.source
    assert tokenizer.decode(tokenizer.encode("aŋa ŋ")) == "aŋa ŋ"
    assert tokenizer.language_tokens == model.source.language_tokens
    with pytest.raises(TulkurError, match="already has gsw"):
        add_language(model, "gsw", "de")


@pytest.mark.parametrize("name", ["nllb", "mbart25", "bart", "madlad"])
def test_a_training_batch_has_the_special_tokens(name, get_directory):
    model = load_model(get_directory(name))
    translator = create_translator(name, model)
    examples = [
        convert_to_model_order(Example(*map(np.int32, ids), np.zeros(0, np.float32)), model)
        for ids in starmap(translator.encode_pair, PAIRS)
    ]
    packed = pack_examples(examples, model.config)
    reference = Reference(name, get_directory(name))
    assert packed.sources[0].tokens.ids.tolist() == [
        token_id for source in SOURCES for token_id in reference.encode(source)[0].tolist()
    ]
    target_lists = [model.target.encode(target) for _, target in PAIRS]
    assert packed.decoder_input.ids.tolist() == [
        token_id
        for ids in target_lists
        for token_id in reference.start_ids
        + ids
        + ([model.target.eos_id] if name == "mbart25" else [])
    ]
    assert packed.target[packed.weights > 0].tolist() == [
        token_id for ids in target_lists for token_id in [*ids, model.target.eos_id]
    ]


@pytest.mark.parametrize("name", ["nllb", "mbart25", "bart", "madlad"])
def test_fine_tuning_raises_the_scores_and_records_the_direction(name, get_directory, tmp_path):
    corpus = write_sides(tmp_path, make_toy_pairs(60))
    tulkur.train(
        corpus,
        tmp_path / "run",
        init=get_directory(name),
        langs=("en", "de"),
        updates=12,
        learning_rate=3e-3,
        warmup=1,
        threads=1,
    )
    tuned = Translator(tmp_path / "run", precision="float32", threads=1, protect=False)
    assert tuned.languages == ("en", "de")
    original = create_translator(name, get_directory(name))
    assert tuned.encode_pair(*PAIRS[0]) == original.encode_pair(*PAIRS[0])
    assert sum(tuned.score(PAIRS)) > sum(original.score(PAIRS)) + 10


def test_bart_loads_without_an_embedding_for_its_mask_token(copy_directory):
    directory = copy_directory("bart")
    expected = load_model(directory).source
    path = directory / "tokenizer.json"
    content = json.loads(path.read_bytes())
    (mask,) = (token for token in content["added_tokens"] if token["content"] == "<mask>")
    vocabulary = content["model"]["vocab"]
    vocabulary["<unused>"] = mask["id"]
    vocabulary["<mask>"] = mask["id"] = expected.size
    path.write_text(json.dumps(content))
    actual = load_model(directory).source
    assert actual.size == expected.size
    assert actual.encode(SOURCES[0]) == expected.encode(SOURCES[0])
