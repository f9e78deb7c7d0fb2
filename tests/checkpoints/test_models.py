"""Other toolkits' models give their own toolkits' answers, or a clear error."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml
from factories import VARIANTS, make_random_model, make_toy_pairs
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from tulkur import Translator, TulkurError, evaluate
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.utils.lines import read_lines

PAIRS = make_toy_pairs(6)
SOURCES = [source for source, _ in PAIRS]


def subwords(lines, **options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=40, minloglevel=2, **options
    )
    return model.getvalue()


def randomize_weights(network):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in [*network.named_parameters(), *network.named_buffers()]:
            if "embed_positions" not in name:
                weight.copy_(torch.randn_like(weight) * 0.3 + ("norm.weight" in name))
    return network.eval()


def marian_mt(directory, separate=False):
    """A directory laid out as OPUS-MT's are, written by `transformers`."""
    tables = []
    for name, lines in zip(
        ("source", "target"), zip(*make_toy_pairs(200), strict=True), strict=True
    ):
        (directory / f"{name}.spm").write_bytes(model := subwords(lines))
        tables.append(SentencePieceProcessor(model_proto=model).id_to_piece(list(range(3, 40))))
    for name, pieces in zip(
        ("vocab", "target_vocab"), tables if separate else [tables[0] + tables[1]], strict=False
    ):
        pieces = ["</s>", "<unk>", ">>deu<<", ">>fra<<", *dict.fromkeys(pieces), "<pad>"]
        (directory / f"{name}.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
    files = [str(directory / name) for name in ("source.spm", "target.spm", "vocab.json")]
    files += [str(directory / "target_vocab.json")] * separate
    tokenizer = transformers.MarianTokenizer(*files, separate_vocabs=separate)
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 24}
    config = transformers.MarianConfig(
        vocab_size=len(pieces),
        d_model=16,
        activation_function="swish",
        scale_embedding=True,
        pad_token_id=len(pieces) - 1,
        decoder_start_token_id=len(pieces) - 1,
        eos_token_id=0,
        forced_eos_token_id=None,
        share_encoder_decoder_embeddings=not separate,
        **{f"{stack}_{name}": n for stack in ("encoder", "decoder") for name, n in sizes.items()},
    )
    network = randomize_weights(transformers.MarianMTModel(config))
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return network, tokenizer


def t5(directory, **options):
    lines = [side for pair in make_toy_pairs(200) for side in pair]
    (directory / "spiece.model").write_bytes(
        subwords(lines, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    )
    tokenizer = transformers.T5Tokenizer.from_pretrained(directory, extra_ids=0)
    sizes = {"d_model": 16, "d_kv": 8, "num_heads": 3, "d_ff": 24, "num_layers": 2}
    config = transformers.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes, **options)
    network = randomize_weights(transformers.T5ForConditionalGeneration(config))
    network.save_pretrained(directory)
    return network, tokenizer


def assert_same_answers(directory, network, tokenizer, prefix=""):
    actual = Translator(
        directory, precision="float32", beam=1, max_length=8, min_length=0, stop_loops=False
    )
    for source, target in PAIRS:
        inputs = tokenizer(prefix + source, text_target=target, return_tensors="pt")
        with torch.no_grad():
            expected = -network(**inputs).loss.item()
        (scores,) = actual.token_scores([(prefix + source, target)])
        assert len(scores) == inputs.labels.shape[1]
        assert np.mean(scores) == pytest.approx(expected, abs=1e-4)
        banned = [[tokenizer.pad_token_id]]
        ids = network.generate(inputs.input_ids, max_new_tokens=8, bad_words_ids=banned)[0]
        expected = tokenizer.decode(ids, skip_special_tokens=True)
        # An empty translation is replaced by its source.
        assert actual.translate(prefix + source).split() == (expected.split() or source.split())


@pytest.mark.parametrize("separate", [False, True])
def test_marian_mt_agrees_with_transformers(tmp_path, separate):
    assert_same_answers(tmp_path, *marian_mt(tmp_path, separate), prefix=">>fra<< ")


@pytest.mark.parametrize("form", ["bin", "shards", "bfloat16"])
def test_other_weight_files(tmp_path, form):
    network, tokenizer = marian_mt(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if form == "bin":
        torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    elif form == "shards":
        network.save_pretrained(tmp_path, max_shard_size="10KB")
    else:
        network.bfloat16().save_pretrained(tmp_path)
        network = transformers.MarianMTModel.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_answers(tmp_path, network, tokenizer, prefix=">>fra<< ")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    ],
)
def test_t5_agrees_with_transformers(tmp_path, options):
    network, tokenizer = t5(tmp_path, **options)
    assert_same_answers(tmp_path, network, tokenizer)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "spiece.model").unlink()
    assert_same_answers(tmp_path, network, tokenizer)


def test_relative_buckets_agree_with_transformers():
    from tulkur.networks.positions import compute_relative_buckets

    compute_buckets = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    for both_ways in (False, True):
        expected = compute_buckets(torch.arange(-128, 129), both_ways, 32, 128)
        assert compute_relative_buckets(32, 128, both_ways).tolist() == expected.tolist()


def test_the_target_language_is_a_token_on_every_sentence(tmp_path):
    marian_mt(tmp_path)
    plain = Translator(tmp_path)
    first = SOURCES[0] + "."
    second = SOURCES[1].capitalize()
    expected = " ".join(plain.translate([f">>deu<< {first}", f">>deu<< {second}"]))
    assert plain.translate(f">>deu<< {first} {second}") == expected
    assert Translator(tmp_path, target_language="deu").translate(f"{first} {second}") == expected
    with pytest.raises(TulkurError, match="deu, fra"):
        plain.translate(f">>xyz<< {first}")


def test_languages_alone_pick_the_opus_mt_model(tmp_path, monkeypatch):
    marian_mt(tmp_path)
    monkeypatch.setattr(
        "tulkur.checkpoints.hub.find_cached_model", {"Helsinki-NLP/opus-mt-en-de": tmp_path}.get
    )
    chosen = Translator(source_language="en", target_language="deu")
    assert chosen.translate(SOURCES) == Translator(tmp_path, target_language="deu").translate(
        SOURCES
    )


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(tmp_path):
    marian_mt(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"model.shared.weight": Touches(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(TulkurError, match="cannot load"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_model_opens_whole(tmp_path, variant):
    save_model(model := make_random_model(variant), tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.describe() == model.describe() and loaded.source == model.source
    assert loaded.factors == model.factors
    assert all(np.array_equal(loaded.weights[name], w) for name, w in model.weights.items())


@pytest.mark.parametrize(
    "make", [lambda directory: save_model(make_random_model(), directory), marian_mt, t5]
)
def test_each_missing_or_cut_file_is_a_clear_error(tmp_path, make):
    make(tmp_path)
    for path in sorted(tmp_path.iterdir()):
        if "generation" not in path.name and "token" not in path.name:
            content = path.read_bytes()
            for damage in (content[: len(content) // 2], b"", None):
                path.unlink() if damage is None else path.write_bytes(damage)
                with pytest.raises(TulkurError, match="cannot load the model"):
                    load_model(tmp_path)
            path.write_bytes(content)


def test_a_model_of_version_1_opens(tmp_path):
    save_model(model := make_random_model(positions="sinusoidal"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"version": 1}
    for (
        name
    ) in "type sources factor_vocabularies decoder average_feed_forward alignment_heads".split():
        del config["network"][name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Translator(tmp_path).score(PAIRS) == Translator(model).score(PAIRS)


def test_a_newer_format_or_another_architecture_is_named(tmp_path):
    save_model(make_random_model(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for changed, message in (
        (config | {"version": 99}, "upgrade"),
        ({"model_type": "led"}, "led"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(changed))
        with pytest.raises(TulkurError, match=message):
            load_model(tmp_path)


@pytest.fixture
def marian(shared):
    return shared / "models" / "marian-multi30k"


def multi30k(shared):
    return (list(read_lines(shared / f"data/multi30k/test2016.{s}.gz")) for s in ("en", "de"))


def test_float32_gives_marians_own_output(shared, marian):
    sources, references = (side[:150] for side in multi30k(shared))
    translator = Translator(marian, precision="float32", split=False)
    greedy, beam, scores = (
        list(read_lines(marian / f"test2016.{name}.gz"))[:150]
        for name in ("greedy", "beam4", "scores")
    )
    assert translator.translate(sources, beam=1) == greedy
    assert translator.translate(sources) == beam
    actual = translator.score(zip(sources, references, strict=True))
    assert actual == pytest.approx(list(map(float, scores)), abs=1e-3)


def test_int8_keeps_marians_bleu(shared, marian):
    sources, references = multi30k(shared)
    actual = evaluate("bleu", Translator(marian, precision="int8").translate(sources), [references])
    expected = evaluate("bleu", marian / "test2016.beam4.gz", [references])
    assert actual.score == pytest.approx(expected.score, abs=0.3)


def test_a_yml_vocabulary_numbers_pieces_as_the_spm_does(shared, marian, tmp_path):
    shutil.copy(marian / "model.npz", tmp_path)
    vocabulary = load_model(marian).source
    sources = next(multi30k(shared))[:20]
    table = {piece: index for index, piece in enumerate(vocabulary.tokens)}
    (tmp_path / "vocab.yml").write_text(yaml.dump(table, allow_unicode=True), "utf-8")
    assert load_model(tmp_path).source == vocabulary
    pieces = [" ".join(vocabulary.sentencepiece.encode(line, out_type=str)) for line in sources]
    output = Translator(tmp_path, split=False).translate(pieces)
    expected = Translator(marian, split=False).translate(sources)
    assert [vocabulary.sentencepiece.decode_pieces(line.split()) for line in output] == expected
    for side in ("source", "target"):  # as in OPUS-MT's own archives
        shutil.copy(marian / "vocab.spm", tmp_path / f"{side}.spm")
    assert Translator(tmp_path, split=False).translate(sources) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "bert"}, "bert"),
        ({"transformer-decoder-autoreg": "rnn"}, "autoreg"),
        ({"transformer-postprocess": "dhn"}, "post-processing"),
        ({"enc-depth": 3}, "encoder_l4"),
        ({"dec-depth": 5}, "decoder_l5"),
    ],
)
def test_an_unsupported_marian_model_is_refused(marian, tmp_path, change, message):
    arrays = dict(np.load(marian / "model.npz"))
    options = yaml.safe_load(arrays["special:model.yml"].tobytes().rstrip(b"\0")) | change
    arrays["special:model.yml"] = np.frombuffer(yaml.dump(options).encode() + b"\0", np.int8)
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(TulkurError, match=message):
        load_model(tmp_path, [marian / "vocab.spm"])


def test_marians_idle_flag_for_learned_positions_changes_nothing(marian, tmp_path):
    arrays = dict(np.load(marian / "model.npz"))
    options = yaml.safe_load(arrays["special:model.yml"].tobytes().rstrip(b"\0"))
    options["transformer-train-position-embeddings"] = True
    arrays["special:model.yml"] = np.frombuffer(yaml.dump(options).encode() + b"\0", np.int8)
    np.savez(tmp_path / "model.npz", **arrays)
    assert load_model(tmp_path, [marian / "vocab.spm"]).config == load_model(marian).config


def test_a_cut_marian_archive_is_refused(marian, tmp_path):
    (tmp_path / "model.npz").write_bytes((marian / "model.npz").read_bytes()[:5_000_000])
    with pytest.raises(TulkurError, match="cut short"):
        load_model(tmp_path, [marian / "vocab.spm"])
