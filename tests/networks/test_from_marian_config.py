"""A Marian configuration file selects the network."""

import codecs
import json

import pytest
from factories import write_sides
from toy_tasks import make_translation_pairs

import tulkur
from tulkur.training.settings import TrainingSettings, merge_config_file

S2S_CONFIG = """\
type: s2s
dim-emb: 16
dim-rnn: 24
enc-cell: lstm
dec-cell: lstm
after: 3u
learn-rate: 1e-3
tied-embeddings: true
mini-batch-fit: true
workspace: 9000
sync-sgd: true
"""


def test_config_is_applied_and_ignored_keys_are_logged(tmp_path, caplog):
    config_path = tmp_path / "config.YML"
    config_path.write_bytes(codecs.BOM_UTF8 + S2S_CONFIG.replace("\n", "\r\n").encode())
    corpus = write_sides(tmp_path, make_translation_pairs(200, 0))
    result = tulkur.train(corpus, tmp_path / "run", config=config_path, threads=1)
    network = json.loads((result.model / "config.json").read_text())["network"]
    assert result.updates == 3
    assert (network["cell"], network["state"], network["tied"]) == ("lstm", 24, "output")
    assert "mini-batch-fit, workspace." in caplog.text


def test_task_preset_is_expanded(tmp_path):
    config_path = tmp_path / "config.yml"
    config_path.write_text("task: transformer-base\ntransformer-heads: 4\n")
    settings = TrainingSettings(**merge_config_file({}, config_path, TrainingSettings, "train"))
    assert settings.network["heads"] == "4"
    assert (settings.warmup, settings.schedule) == (16000, "inverse-sqrt")


def test_unsupported_key_is_reported(tmp_path):
    config_path = tmp_path / "config.yml"
    config_path.write_text("type: transformer\ntransformer-ffn-depth: 3\n")
    with pytest.raises(tulkur.TulkurError, match="transformer-ffn-depth"):
        merge_config_file({}, config_path, TrainingSettings, "train")
