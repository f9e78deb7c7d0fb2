"""Compare the recurrent network and SSRU students with Marian, on Multi30k.

Runs are kept in $WORK, so a repeated task only scores them. $THREADS applies to both toolkits.
"""

import re
from statistics import median

import marian
from common import call_with_timing, get_corpus_paths, print_result, run_tasks
from training import THREADS, WORK, compute_bleu, read_log_records, read_split, run_training

import tulkur

EPOCH_COUNT = 3
BATCH_TOKENS = 1024
EMBEDDING_AND_STATE_SIZES = {"tiny": (128, 256), "base": (512, 1024)}
MARIAN_BATCH_FLAGS = (
    "--mini-batch 16 --optimize --gemm-type float32",
    "--mini-batch 64 --optimize --gemm-type float32",
    "--mini-batch 32",
)


def format_marian_flags(preset):
    embedding_size, state_size = EMBEDDING_AND_STATE_SIZES[preset]
    return (
        f"--type s2s --dim-emb {embedding_size} --dim-rnn {state_size} --enc-depth 1 --dec-depth 1 "
        f"-w 4000 --layer-normalization --dropout-rnn 0.1 {marian.SHORT_RUN}"
    )


def format_tulkur_flags(preset, update_count):
    return (
        f"--network.type rnn --preset {preset} --network.norm layer --vocabulary-size 8000 "
        f"--dropout 0.1 --batch-tokens {BATCH_TOKENS} --updates {update_count} --valid-every 10000"
    )


def train_with_marian(name, flags):
    """Return the directory of the Marian run `name`, training it if it does not exist."""
    directory = WORK / name
    if not (directory / "model.npz").exists():
        marian.train(get_corpus_paths("multi30k", "train"), directory, THREADS, flags)
    return directory


def train_marian_rnn():
    flags = f"{format_marian_flags('tiny')} --after-epochs {EPOCH_COUNT}"
    return train_with_marian("marian-s2s", flags)


def training():
    """Compare target tokens per second, with equal network, vocabulary, dropout and batch sizes."""
    for preset, update_count in (("tiny", 30), ("base", 6)):
        flags = format_marian_flags(preset)
        flags += f" --after-batches {update_count} --disp-freq {update_count // 3}"
        log = (train_with_marian(f"marian-speed-{preset}", flags) / "log").read_text()
        marian_rate = max(map(float, re.findall(r"([\d.]+) words/s", log)))
        for precision in ("auto", "float32"):
            flags = format_tulkur_flags(preset, 20 + update_count)
            flags += f" --precision {precision} --metric cross-entropy"
            records = read_log_records(
                run_training("multi30k", f"rnn-speed-{preset}-{precision}", flags)
            )
            rates = [record["tokens_per_second"] for record in records if "loss" in record]
            rate = median(rates[1:])
            label = f"{preset}, {precision}"
            print_result(label, tulkur=rate, marian=marian_rate, ratio=rate / marian_rate)


def quality():
    """Compare BLEU after equal epochs. Tulkur decodes both models, so only training differs."""
    sources, references = read_split("multi30k", "test")
    _, training_targets = read_split("multi30k", "train")
    marian_translator = tulkur.Translator(train_marian_rnn())
    tokenizer = marian_translator.engine.model.target
    token_count = sum(len(tokenizer.encode(line)) + 1 for line in training_targets)
    update_count = int(0.97 * EPOCH_COUNT * token_count / BATCH_TOKENS)
    run_directory = run_training("multi30k", "rnn", format_tulkur_flags("tiny", update_count))
    print_result(
        "rnn",
        epochs=max(record.get("epoch", 0) for record in read_log_records(run_directory)),
        tulkur=compute_bleu(tulkur.Translator(run_directory).translate(sources), references),
        marian=compute_bleu(marian_translator.translate(sources), references),
    )


def compare_greedy_translations(label, model, marian_model):
    sources, _ = read_split("multi30k", "test")
    expected = marian.decode(marian_model, sources, "-b 1 --mini-batch 1")
    translator = tulkur.Translator(model, precision="float32", beam=1, split=False, protect=False)
    actual = translator.translate(sources, warn=False)
    print_result(
        label, identical=sum(map(str.__eq__, actual, expected, strict=True)), of=len(expected)
    )


def parity():
    """Count the greedy translations that equal Marian's, for imported and for exported models."""
    ssru_flags = (
        "--transformer-decoder-autoreg rnn --dec-cell ssru --enc-depth 2 --dec-depth 1 "
        f"{marian.SHORT_RUN} --after-epochs 2"
    )
    models = {"s2s": train_marian_rnn(), "ssru": train_with_marian("marian-ssru", ssru_flags)}
    for label, model in models.items():
        compare_greedy_translations(label, model, model)
    exported_model = tulkur.export(WORK / "rnn", WORK / "rnn-export", "marian", overwrite=True)
    compare_greedy_translations("exported rnn", WORK / "rnn", exported_model)


def decoding():
    """Time beam 4 on a Marian model, without start-up. Marian gets its fastest batch settings."""
    model = train_marian_rnn()
    sources, references = read_split("multi30k", "test")
    marian_seconds = {}
    for batch_flags in MARIAN_BATCH_FLAGS:
        flags = f"-b 4 -n 1 --maxi-batch 1000 --maxi-batch-sort src {batch_flags}"
        startup_seconds, _ = call_with_timing(marian.decode, model, sources[:1], flags, THREADS)
        total_seconds, _ = call_with_timing(marian.decode, model, sources, flags, THREADS)
        marian_seconds[batch_flags] = total_seconds - startup_seconds
    translator = tulkur.Translator(model, threads=THREADS, split=False)
    translator.translate(sources[:8])
    seconds, outputs = call_with_timing(translator.translate, sources)
    best_flags = min(marian_seconds, key=marian_seconds.get)
    print_result(
        "rnn, beam 4",
        tulkur=seconds,
        marian=marian_seconds[best_flags],
        ratio=marian_seconds[best_flags] / seconds,
        int8_bleu=compute_bleu(outputs, references),
        flags=best_flags,
    )


if __name__ == "__main__":
    run_tasks(__doc__, training, quality, parity, decoding)
