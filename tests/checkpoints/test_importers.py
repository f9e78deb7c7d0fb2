"""The importer that the manual shows works as it stands."""

import io
import re
from pathlib import Path

import pytest
import torch
from factories import make_toy_pairs
from sentencepiece import SentencePieceTrainer

from tulkur import Translator, TulkurError
from tulkur.checkpoints import importers
from tulkur.checkpoints.converters.marian_config import SUPPORTED_FIELDS
from tulkur.checkpoints.export_support import check_supported_fields
from tulkur.networks.transformer import TransformerConfig

MANUAL = Path(__file__).parents[2] / "docs" / "importers.md"


def test_a_new_family_takes_one_file(tmp_path):
    import transformers

    pairs = make_toy_pairs(50)
    subwords = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(side for pair in pairs for side in pair),
        model_writer=subwords,
        vocab_size=40,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (tmp_path / "spiece.model").write_bytes(subwords.getvalue())
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    options = {f"{stack}_{name}": sizes[name] for stack in ("encoder", "decoder") for name in sizes}
    torch.manual_seed(0)
    config = transformers.PegasusConfig(vocab_size=143, d_model=16, init_std=0.3, **options)
    network = transformers.PegasusForConditionalGeneration(config).eval()
    network.save_pretrained(tmp_path)
    with pytest.raises(TulkurError, match=r"pegasus is not supported; expected one of .*marian"):
        Translator(tmp_path)

    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1], {})
    try:
        translator = Translator(tmp_path, precision="float32")
    finally:
        del importers.get_importers()["pegasus"]
    for pair, score in zip(pairs[:3], translator.score(pairs[:3]), strict=True):
        source, target = (torch.tensor([ids]) for ids in translator.encode_pair(*pair))
        with torch.no_grad():
            expected = -network(source, labels=target).loss.item() * target.shape[1]
        assert score == pytest.approx(expected, abs=1e-2)


def test_an_exporter_refuses_a_field_that_it_does_not_list():
    config = TransformerConfig.preset("tiny", 100)
    check_supported_fields("Marian", config, SUPPORTED_FIELDS)
    with pytest.raises(TulkurError, match="Marian cannot express scale_output=True"):
        check_supported_fields("Marian", config.replace(scale_output=True), SUPPORTED_FIELDS)
