"""Models that CTranslate2's own converters wrote, against CTranslate2's output."""

import json
import random
import struct

import ctranslate2
import numpy as np
import pytest
import tokenizers
from binary_models import (
    OPENNMT_SPECIAL_TOKENS,
    WIDTH,
    convert_opennmt_model,
    list_sentencepiece_pieces,
    train_sentencepiece,
)
from factories import get_toy_tokenizer, make_random_model, make_toy_pairs
from sentencepiece import SentencePieceProcessor

import tulkur
from tulkur import Translator, TulkurError
from tulkur.checkpoints import hub
from tulkur.checkpoints.converters import fairseq_languages
from tulkur.checkpoints.converters.ctranslate2_binary import read_model_binary
from tulkur.checkpoints.registry import load_model
from tulkur.networks.framing import Framing

PAIRS = make_toy_pairs(4)
TOKENS = [*OPENNMT_SPECIAL_TOKENS, *list_sentencepiece_pieces()]
PROCESSOR = SentencePieceProcessor(model_proto=train_sentencepiece())


def split_pieces(text):
    return PROCESSOR.encode(text, out_type=str)


def assert_equal_scores(directory, split_source=split_pieces, split_target=split_pieces, **options):
    """Compare the log-probability of each target token, after any prefix, with CTranslate2's."""
    pairs = options.pop("pairs", PAIRS)
    peer = ctranslate2.Translator(str(directory), compute_type="float32", intra_threads=1)
    results = peer.score_batch(
        [split_source(source) for source, _ in pairs], [split_target(target) for _, target in pairs]
    )
    translator = Translator(directory, precision="float32", threads=1, **options)
    for actual, result in zip(translator.token_scores(pairs), results, strict=True):
        assert len(result.log_probs) - len(actual) in (0, 1)
        assert list(actual) == pytest.approx(result.log_probs[-len(actual) :], abs=1e-3)


def write_opennmt_model(directory, source_tokens=TOKENS, **options):
    convert_opennmt_model(directory, source_tokens, TOKENS, **options)
    (directory / "spm.model").write_bytes(train_sentencepiece())
    return directory


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def serialize_binary(variables, version, spec_name="TransformerSpec", revision=7):
    """Write float32 weights and integer options as the earlier converters did."""

    def pack_string(text):
        return struct.pack("<H", len(text) + 1) + text.encode() + b"\0"

    content = struct.pack("<I", version) + pack_string(spec_name)
    content += struct.pack("<2I", revision, len(variables))
    for name, value in variables.items():
        content += pack_string(name) + struct.pack(f"<B{value.ndim}I", value.ndim, *value.shape)
        if version >= 4:
            type_id = ["float32", "int8", "int16", "int32"].index(value.dtype.name)
            content += struct.pack("<BI", type_id, value.nbytes)
        else:
            content += struct.pack("<BI", value.itemsize, value.size)
        content += value.tobytes()
    return content + (bytes(4) if version >= 3 else b"")


@pytest.fixture
def directory(tmp_path):
    return write_opennmt_model(tmp_path / "converted")


@pytest.mark.parametrize(
    "options",
    [
        *({"quantization": name} for name in ("float16", "bfloat16", "int8", "int16")),
        {"quantization": "int8_bfloat16", "pos_ffn_activation_fn": "gelu"},
        {"max_relative_positions": 3},
        {"multiquery": True, "add_qkvbias": False, "pos_ffn_activation_fn": "silu"},
        {"source_tokens": TOKENS[:2] + TOKENS[4:]},  # without </s>
    ],
    ids=lambda options: " ".join(map(str, next(iter(options.items()))))[:30],
)
def test_opennmt_models_score_as_in_ctranslate2(tmp_path, options):
    assert_equal_scores(write_opennmt_model(tmp_path, **options))


def test_a_text_vocabulary_may_have_other_line_ends_and_final_blank_lines(directory):
    expected = load_model(directory).source
    (directory / "shared_vocabulary.json").unlink()
    lines = (token + ["\n", "\r\n", " \n"][index % 3] for index, token in enumerate(TOKENS))
    (directory / "shared_vocabulary.txt").write_bytes(
        "".join([*lines, "\n \n"]).encode("utf-8-sig")
    )
    assert load_model(directory).source == expected


def test_a_hub_repository_is_downloaded_with_its_weights(directory, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download_snapshot(repository, revision, allow_patterns):
        for pattern in allow_patterns:
            for path in directory.glob(pattern):
                path.copy_into(snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments, **options: None)
    assert load_model("publisher/converted").checksum() == load_model(directory).checksum()


def test_source_flags_are_followed(directory):
    update_config(directory, add_source_bos=True, add_source_eos=True, decoder_start_token="</s>")
    assert_equal_scores(directory)


@pytest.mark.parametrize(("merge", "width"), [("concat", 8), ("sum", WIDTH)])
def test_source_features_become_factors(tmp_path, merge, width):
    write_opennmt_model(tmp_path, feat_merge=merge, feature_width=width)
    pairs = [
        (" ".join(f"{word}|{'AB'[len(word) % 2]}" for word in source.split()), target)
        for source, target in PAIRS
    ]

    def split_source(text):
        words = (word.split("|") for word in text.split())
        return [f"{piece}￨{tag}" for word, tag in words for piece in split_pieces(word)]

    assert_equal_scores(tmp_path, split_source, pairs=pairs)


@pytest.mark.parametrize(("version", "revision"), [(2, 2), (3, 3), (4, 4), (5, 6)])
def test_earlier_versions_score_as_in_ctranslate2(directory, version, revision):
    variables = read_model_binary(directory / "model.bin").variables
    variables = {name: value for name, value in variables.items() if value.ndim}
    variables = {name: value for name, value in variables.items() if "position" not in name}
    for name in ["num_heads"] if revision < 5 else ["encoder/num_heads", "decoder/num_heads"]:
        variables[name] = np.array(4, np.int8)
    if version == 5:
        variables |= {
            "with_source_eos": np.array(1, np.int8),
            "with_target_bos": np.array(0, np.int8),
        }
    if revision == 2:
        del variables["num_heads"]
    spec_name = "TransformerBase" if revision == 2 else "TransformerSpec"
    (directory / "model.bin").write_bytes(serialize_binary(variables, version, spec_name, revision))
    (directory / "config.json").unlink()
    (directory / "shared_vocabulary.json").unlink()
    # OpenNMT-tf omits <unk>, which then has the last id.
    tokens = ["<blank>", "<s>", "unused", *TOKENS[3:-1]]
    (directory / "shared_vocabulary.txt").write_bytes("\r\n".join([*tokens, ""]).encode())
    assert_equal_scores(directory)


def test_a_converted_marian_model_scores_as_in_ctranslate2(tmp_path):
    tokenizer = get_toy_tokenizer()
    marian_directory = tulkur.export(make_random_model("marian"), tmp_path / "marian", "marian")
    with np.load(marian_directory / "model.npz") as archive:
        arrays = dict(archive)
    options = arrays["special:model.yml"].tobytes()
    options = (
        b"transformer-no-projection: false\ntransformer-guided-alignment-layer: last\n" + options
    )
    np.savez(tmp_path / "model.npz", **arrays | {"special:model.yml": np.frombuffer(options, "i1")})
    lines = (f"'{token.replace("'", "''")}': {n}\n" for n, token in enumerate(tokenizer.tokens))
    (tmp_path / "vocab.yml").write_text("".join(lines), "utf-8")
    directory = tmp_path / "converted"
    converter = ctranslate2.converters.MarianConverter(
        tmp_path / "model.npz", [tmp_path / "vocab.yml"]
    )
    converter.convert(str(directory))

    def split_text(text):
        return tokenizer.sentencepiece.encode(text, out_type=str)

    with pytest.raises(TulkurError, match=r"no tokenizer lies beside model\.bin"):
        load_model(directory)
    assert_equal_scores(directory, split_text, split_text, vocabs=[marian_directory / "source.spm"])
    assert load_model(directory / "model.bin", [marian_directory]).config.positions == "sinusoidal"


@pytest.mark.parametrize(
    ("tags", "start_token", "source_template", "target_prefix"),
    [
        (fairseq_languages.NLLB_CODES, "</s>", "eng_Latn {} </s>", "deu_Latn"),
        (["__en__", "__de__", "__fr__"], "</s>", "__en__ {} </s>", "__de__"),
        (fairseq_languages.MBART50_CODES, "</s>", "en_XX {} </s>", "de_DE"),
        (fairseq_languages.MBART25_CODES, None, "{} </s> en_XX", "de_DE"),
    ],
    ids=["NLLB", "M2M100", "mBART-50", "mBART-25"],
)
def test_language_codes_select_the_tags(
    tmp_path, tags, start_token, source_template, target_prefix
):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *TOKENS[4:], *tags]
    convert_opennmt_model(tmp_path, tokens, tokens)
    (tmp_path / "sentencepiece.bpe.model").write_bytes(train_sentencepiece())
    update_config(tmp_path, decoder_start_token=start_token, model_type="m2m_100")
    assert_equal_scores(
        tmp_path,
        lambda text: source_template.format(" ".join(split_pieces(text))).split(),
        lambda text: [target_prefix, *split_pieces(text)],
        source_language="en",
        target_language="de",
    )


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_a_tokenizer_json_is_checked_against_the_vocabulary(tmp_path, is_byte_level):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    style = "ByteLevel" if is_byte_level else "Metaspace"
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, style)()
    backend.decoder = getattr(tokenizers.decoders, style)()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=50, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], initial_alphabet=["Ġ"]
    )
    backend.train_from_iterator([line for pair in PAIRS for line in pair], trainer)
    tokens = list(map(backend.id_to_token, range(backend.get_vocab_size())))
    convert_opennmt_model(tmp_path, tokens, tokens)
    backend.save(str(tmp_path / "tokenizer.json"))
    update_config(tmp_path, decoder_start_token="</s>")
    bos_tokens = ["<s>"] if is_byte_level else []
    assert_equal_scores(
        tmp_path,
        lambda text: [*bos_tokens, *backend.encode(text).tokens, "</s>"],
        lambda text: backend.encode(text).tokens,
    )
    (tmp_path / "shared_vocabulary.json").write_text(json.dumps([*tokens[:-1], "other"]))
    with pytest.raises(TulkurError, match="belong to different models"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("t5", {"scale_attention": True}),
        ("marian", {"embedding_norm": True, "first_position": 2, "tied": "none"}),
        ("shaw", {"head_width": 16, "heads": 2}),
    ],
)
@pytest.mark.parametrize(
    "framing", [Framing(), Framing(source_bos_token=5, target_bos_token=6, omits_source_eos=True)]
)
def test_an_export_is_imported_unchanged(tmp_path, variant, changes, framing):
    model = make_random_model(variant, **changes)
    model.config = model.config.replace(framing=framing)
    imported = load_model(tulkur.export(model, tmp_path, "ctranslate2"))
    assert imported.config == model.config
    assert imported.source is imported.target
    assert imported.checksum() == model.checksum()


def test_aliased_weights_do_not_share_memory(tmp_path):
    model = make_random_model()
    model.weights["decoder.norm.weight"] = model.weights["encoder.norm.weight"]
    weights = load_model(tulkur.export(model, tmp_path, "ctranslate2")).weights
    assert not np.shares_memory(weights["decoder.norm.weight"], weights["encoder.norm.weight"])
    assert all(weight.flags.writeable for weight in weights.values())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("decoder/layer_0/self_attention/rotary_dim", np.int32(0), "rotary position"),
        ("decoder/alibi", np.int8(1), "it uses decoder/alibi"),
        ("decoder/num_heads", np.int16(4), "num_heads differs"),
        ("decoder/scale_outputs", np.float32(3), "unsupported scale_outputs=3"),
        ("decoder/projection/weight", np.ones((9, WIDTH), np.int8), "no matching"),
        ("decoder/embeddings/weight", np.ones(9, np.float32), "expected a matrix"),
    ],
)
def test_an_unsupported_variable_is_named(directory, name, value, message):
    variables = read_model_binary(directory / "model.bin").variables | {name: np.asarray(value)}
    (directory / "model.bin").write_bytes(serialize_binary(variables, 6))
    with pytest.raises(TulkurError, match=message):
        load_model(directory)


def test_other_specifications_and_mismatched_vocabularies_are_named(directory):
    (directory / "shared_vocabulary.json").write_text(json.dumps(TOKENS[:-1]))
    with pytest.raises(TulkurError, match=f"{len(TOKENS) - 1} tokens for {len(TOKENS)}"):
        load_model(directory)
    (directory / "model.bin").write_bytes(serialize_binary({}, 6, "WhisperSpec"))
    with pytest.raises(TulkurError, match="specification is 'WhisperSpec'"):
        load_model(directory)


def test_truncated_and_damaged_binaries_raise_only_tulkur_errors(tmp_path):
    write_opennmt_model(tmp_path, quantization="int8")
    path = tmp_path / "model.bin"
    original = path.read_bytes()
    for size in (0, 3, 30, len(original) // 2, len(original) - 1):
        path.write_bytes(original[:size])
        with pytest.raises(TulkurError, match="damaged or cut short"):
            load_model(tmp_path)
    generator = random.Random(0)
    name_offsets = [
        index for index in range(len(original)) if original.startswith(b"coder/", index)
    ]
    error_count = 0
    for _ in range(120):
        content = bytearray(original)
        index = min(generator.choice(name_offsets) + generator.randrange(-4, 60), len(content) - 1)
        content[index] = generator.randrange(256)
        path.write_bytes(content)
        try:
            load_model(tmp_path)
        except TulkurError:
            error_count += 1
    assert error_count > 60
