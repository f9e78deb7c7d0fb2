"""Default hyperparameters depend on the corpus, the hardware and the budget."""

from tulkur.training.hyperparameters import (
    Hardware,
    choose_network_config,
    choose_vocab_size,
    resolve_hyperparameters,
)
from tulkur.training.settings import TrainingSettings

LAPTOP = Hardware(gpu_count=0, core_count=2)
SERVER = Hardware(gpu_count=1, core_count=16)
SMALL_CORPUS_TOKENS = 400_000
LARGE_CORPUS_TOKENS = 10**8


def choose_config(time, hardware, corpus_tokens):
    vocab_size = choose_vocab_size(corpus_tokens)
    return choose_network_config(TrainingSettings(time=time), hardware, vocab_size, corpus_tokens)


def choose_hyperparameters(time, hardware, corpus_tokens):
    config = choose_config(time, hardware, corpus_tokens)
    return resolve_hyperparameters(TrainingSettings(time=time), hardware, config, corpus_tokens)


def test_a_larger_network_needs_both_compute_and_data():
    laptop_config = choose_config("20m", LAPTOP, LARGE_CORPUS_TOKENS)
    assert laptop_config.width < choose_config("1d", SERVER, LARGE_CORPUS_TOKENS).width
    assert choose_config("1d", SERVER, 100_000).width == 128


def test_regularization_increases_with_the_epoch_count():
    many_epochs = choose_hyperparameters("2h", LAPTOP, SMALL_CORPUS_TOKENS)
    assert choose_hyperparameters("5m", LAPTOP, SMALL_CORPUS_TOKENS).r_drop == 0
    assert many_epochs.r_drop > 0
    assert choose_hyperparameters("20m", LAPTOP, LARGE_CORPUS_TOKENS).dropout == 0
    assert many_epochs.dropout > 0
