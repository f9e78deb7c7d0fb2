"""Exports run in their own engines, and what Marian trains runs here."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import get_toy_tokenizer, make_random_model, make_toy_pairs, write_sides

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints.converters.marian_names import map_recurrent_weights
from tulkur.checkpoints.registry import load_model
from tulkur.checkpoints.weight_mapping import export_weights
from tulkur.text.tokenizer import WordLevelTokenizer

PAIRS = make_toy_pairs(6)
MARIAN = shutil.which(os.environ.get("PYMARIAN", "pymarian"))
needs_marian = pytest.mark.skipif(not MARIAN, reason="needs pymarian, or $PYMARIAN")
FOR_MARIAN = {
    "pre-norm": ("default", {"tied": "output"}),
    "post-norm": ("marian", {"bias": False, "norm": "rms", "decoder_feed_forward": 40}),
    "ssru": ("ssru", {"tied": "none"}),
    "average": ("average", {}),
    "average, post-norm": ("average, post-norm", {"tied": "inputs"}),
    "two sources": ("default", {"sources": 2}),
    "language model": ("default", {"encoder_layers": 0}),
    "rnn": ("rnn", {"tied": "none"}),
    "deep rnn": ("deep rnn", {}),
    "nematus": (
        "rnn",
        {"norm": "layer-nematus", "tied": "none", "encoder_transition": 2, "base_transition": 3},
    ),
    "lstm, two sources": ("lstm, two sources", {"norm": "layer"}),
    "rnn language model": ("rnn language model", {}),
}


def score_in_tulkur(model, **options):
    translator = Translator(model, precision="float32", **options)
    sources = translator.engine.model.config.sources
    return translator.score(("\t".join([s, t][:sources]), t) for s, t in PAIRS)


def score_in_marian(directory, vocabulary):
    source, target = write_sides(directory, PAIRS, "scored")
    sides = [*[source, target][: len(load_model(directory).config.encoders)], target]
    command = [MARIAN, "score", "-m", directory / "model.npz", "-t", *sides, "--cpu-threads", "1"]
    output = subprocess.check_output(
        [*command, "-v", *[vocabulary] * len(sides), "-w", "64", "--quiet"]
    )
    return list(map(float, output.split()))


@pytest.mark.parametrize("name", FOR_MARIAN)
def test_a_model_comes_back_from_marians_format(tmp_path, name):
    model = make_random_model(FOR_MARIAN[name][0], **FOR_MARIAN[name][1])
    assert score_in_tulkur(tulkur.export(model, tmp_path, "marian")) == pytest.approx(
        score_in_tulkur(model), abs=1e-3
    )


@needs_marian
@pytest.mark.parametrize("name", FOR_MARIAN)
def test_marian_runs_an_export(tmp_path, name):
    model = make_random_model(FOR_MARIAN[name][0], **FOR_MARIAN[name][1])
    model.metadata["right_to_left"] = name in ("rnn", "two sources")
    external_scores = score_in_marian(
        tulkur.export(model, tmp_path, "marian"), tmp_path / "target.spm"
    )
    assert external_scores == pytest.approx(score_in_tulkur(model), abs=5e-3)


@needs_marian
@pytest.mark.parametrize(
    "flags",
    [
        "--type s2s",
        "--type s2s --best-deep --enc-depth 2 --dec-depth 2",
        "--type s2s --enc-cell lstm --dec-cell lstm --enc-depth 2 --tied-embeddings-all",
        "--type amun --layer-normalization",
        "--type nematus --enc-cell gru-nematus --dec-cell gru-nematus --layer-normalization"
        " --enc-depth 2 --dec-depth 2 --enc-cell-depth 2 --dec-cell-base-depth 3",
        "--type transformer --transformer-decoder-autoreg rnn --dec-cell ssru --right-left",
    ],
)
def test_what_marian_trains_scores_the_same_here(tmp_path, flags):
    (vocabulary := tmp_path / "vocab.spm").write_bytes(get_toy_tokenizer().subwords)
    flags += " --dim-emb 16 --dim-rnn 24 --transformer-dim-ffn 32 --transformer-heads 2 -w 100"
    flags += " --after-batches 20 --mini-batch 8 --learn-rate 0.02 --cpu-threads 1 --quiet"
    files = ["-m", tmp_path / "model.npz", "-v", vocabulary, vocabulary]
    subprocess.run(
        [
            MARIAN,
            "train",
            *files,
            "-t",
            *write_sides(tmp_path, make_toy_pairs(200)),
            *flags.split(),
        ],
        check=True,
    )
    assert score_in_tulkur(tmp_path) == pytest.approx(
        score_in_marian(tmp_path, vocabulary), abs=5e-3
    )


def test_nematus_opens_with_its_json_files_and_no_pickle(tmp_path):
    words = WordLevelTokenizer(
        ["</s>", "<unk>", *(f"w{n}" for n in range(get_toy_tokenizer().size - 2))]
    )
    model = replace(make_random_model("nematus"), source=words, target=words)
    arrays = export_weights(model.weights, map_recurrent_weights(model.config, "nematus"))
    arrays = {name: w[0] if len(w) == 1 else w for name, w in arrays.items()}
    assert {
        "encoder_r_2_Ux_drt_1_lns",
        "decoder_U_nl_drt_1",
        "decoder_2_Wx",
        "Wemb2",
    } <= arrays.keys()
    np.savez(
        tmp_path / "model.npz", **arrays, history_errs=np.array([None]), decoder_c_tt=np.ones(1)
    )
    for name, tokenizer in (("words", words), ("tags", model.factors[0])):
        table = {
            piece: n for n, piece in enumerate(["eos", "UNK", *tokenizer.pieces[2:], "cut off"])
        }
        (tmp_path / f"{name}.json").write_text(json.dumps(table))
    options = {"dim_word": 22, "dim": 19, "enc_depth": 2, "dec_depth": 2, "factors": 3}
    options |= {"enc_recurrence_transition_depth": 2, "dec_base_recurrence_transition_depth": 3}
    options |= {"layer_normalisation": True, "dec_deep_context": True}
    options["dictionaries"] = [
        f"/elsewhere/{name}.json" for name in ("words", "tags", "tags", "words")
    ]
    (tmp_path / "model.npz.json").write_text(json.dumps(options))
    pair = [("w1|a|b w7|c|x", "w3 w4")]
    assert Translator(tmp_path).score(pair) == Translator(model).score(pair)
    (tmp_path / "model.npz.json").write_text(json.dumps(options | {"encoder": "lstm"}))
    with pytest.raises(TulkurError, match="encoder: lstm"):
        load_model(tmp_path)


def translate_greedily(model):
    return Translator(
        model, precision="float32", beam=1, max_length=8, min_length=0, stop_loops=False
    ).translate(s for s, _ in PAIRS)


@pytest.mark.parametrize("changes", [{}, {"tied": "none", "positions": "learned", "bias": False}])
def test_transformers_runs_an_export(tmp_path, changes):
    import transformers

    tulkur.export(model := make_random_model("marian", **changes), tmp_path, "huggingface")
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for (source, target), score, text in zip(
        PAIRS, score_in_tulkur(model), translate_greedily(model), strict=True
    ):
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        with torch.no_grad():
            assert -network(**inputs).loss.item() * inputs.labels.shape[1] == pytest.approx(
                score, abs=1e-2
            )
        ids = network.generate(inputs.input_ids, max_new_tokens=8, num_beams=1)[0, 1:].tolist()
        expected = model.target.decode(ids)
        # A translation without words is replaced by its source.
        assert text == (expected if any(map(str.isalnum, expected)) else source)
    assert score_in_tulkur(tmp_path) == pytest.approx(score_in_tulkur(model), abs=1e-2)


@pytest.mark.parametrize("variant", ["default", "marian", "t5", "wide heads"])
def test_ctranslate2_runs_an_export(tmp_path, variant):
    import ctranslate2

    model = make_random_model(variant, **{"relative_buckets": 32, "relative_distance": 128})
    engine = ctranslate2.Translator(str(tulkur.export(model, tmp_path, "ctranslate2")))
    sources, targets = (
        model.source.sentencepiece.encode(list(side), out_type=str)
        for side in zip(*PAIRS, strict=True)
    )
    external_scores = [sum(result.log_probs) for result in engine.score_batch(sources, targets)]
    assert external_scores == pytest.approx(score_in_tulkur(model), abs=1e-2)


@pytest.mark.parametrize(
    ("variant", "format", "named"),
    [
        ("default", "huggingface", "pre-norm"),
        ("ssru", "ctranslate2", "decoder ssru"),
        ("rnn", "huggingface", "type rnn"),
        ("t5", "marian", "relative positions"),
        ("hard attention", "marian", "hard attention"),
        ("two sources with factors", "marian", "source factors"),
    ],
)
def test_what_a_format_cannot_express_is_named_and_nothing_is_written(
    tmp_path, variant, format, named
):
    with pytest.raises(TulkurError, match=named):
        tulkur.export(make_random_model(variant), tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing_unasked(toy_run, tulkur_command, tmp_path):
    command = ("export", "-m", toy_run, "--format", "marian", "--out")
    assert tulkur_command(*command, tmp_path).returncode == 0
    assert translate_greedily(tmp_path) == translate_greedily(toy_run)
    with pytest.raises(TulkurError, match="overwrite=True"):
        tulkur.export(toy_run, tmp_path, "marian")
    with pytest.raises(TulkurError, match="same directory"):
        tulkur.export(toy_run, toy_run, "huggingface", overwrite=True)
