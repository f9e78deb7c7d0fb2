"""Decoding, training and half precision on a GPU. No model is downloaded.

Models are kept in $WORK. DEVICE=cpu SCALE=0.02 checks the script itself without a GPU.
"""

import math
import os
import subprocess
from dataclasses import replace
from itertools import chain
from statistics import median

import ctranslate2
import numpy as np
import torch
import transformers
from common import (
    TULKUR,
    WORK,
    call_with_timing,
    get_corpus_paths,
    print_result,
    read_data_lines,
    run_tasks,
)
from model_shapes import NLLB_600M_CONFIG
from training import (
    compute_bleu,
    compute_tokenized_bleu,
    read_log_records,
    read_split,
    run_training,
)

import tulkur
from tulkur.checkpoints.native import save_model
from tulkur.checkpoints.registry import load_model
from tulkur.ops.parameters import LINEAR_ROLES
from tulkur.training.batches import BatchStream, partition_examples
from tulkur.training.dataset import Shard

DEVICE = os.environ.get("DEVICE", "cuda")
SCALE = float(os.environ.get("SCALE", 1))
PEAK_TFLOPS = float(os.environ.get("PEAK_TFLOPS", 989))  # dense bfloat16 of an H100 or H200 SXM
HALF_PRECISION = "float16" if DEVICE == "cuda" else "float32"
BATCH_TOKENS = 16_384 if DEVICE == "cuda" else 512
PAD_ID = 1
IGNORED_LABEL = -100
os.environ.setdefault("TULKUR_TRITON", "1")  # fail rather than measure the fallback


def scale_count(count):
    return max(1, round(count * SCALE))


def train_base_model():
    """Return a trained model, so that its translations have realistic lengths."""
    flags = f"--preset base --time {scale_count(60)}s --device {DEVICE} --vocabulary-size 32000"
    return run_training("europarl", "gpu-base", flags)


def load_translator(model, precision=HALF_PRECISION, device=DEVICE):
    return tulkur.Translator(model, device=device, precision=precision, beam=4, split=False)


def make_peer_translator(engine, tokenizer, batch_size):
    """Queue all length-sorted batches at once, each with our length limit for its first source."""

    def translate(sources):
        if len(sources) == 1:  # avoids SentencePiece's thread pool
            subwords = [tokenizer.encode(sources[0], out_type=str)]
        else:
            subwords = tokenizer.encode(sources, out_type=str)
        order = sorted(range(len(sources)), key=lambda index: -len(subwords[index]))
        futures = {}
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            batch_futures = engine.translate_batch(
                [subwords[index] for index in indices],
                asynchronous=True,
                beam_size=4,
                max_decoding_length=max(16, 3 * len(subwords[indices[0]]) + 3),
            )
            futures.update(zip(indices, batch_futures, strict=True))
        return [tokenizer.decode(futures[i].result().hypotheses[0]) for i in range(len(sources))]

    return translate


def time_best_of_three(translate, calls):
    """Return the seconds of the fastest round, and its translations."""
    seconds, outputs = min(call_with_timing(list, map(translate, calls)) for _ in range(3))
    return seconds, list(chain(*outputs))


def pad_vocabulary(model_directory, vocab_size):
    """Return a copy of a model with tied embeddings, with added tokens that it never generates."""
    model = load_model(model_directory)
    added_count = vocab_size - model.config.target_vocabulary
    weights = model.weights | {
        "embedding": np.pad(model.weights["embedding"], ((0, added_count), (0, 0))),
        "output.bias": np.pad(model.weights["output.bias"], (0, added_count), constant_values=-100),
    }
    config = model.config.replace(source_vocabulary=vocab_size, target_vocabulary=vocab_size)
    output_directory = WORK / f"{model_directory.name}-padded"
    save_model(replace(model, config=config, weights=weights), output_directory)
    return output_directory


def decoding():
    compare_decoding(train_base_model())


def decoding_nllb():
    """Decode with the layers and the vocabulary size of NLLB-600M."""
    flags = f"--preset big --network.layers 12 --time {scale_count(60)}s --device {DEVICE}"
    model = run_training("europarl", "gpu-nllb", f"{flags} --vocabulary-size 32000")
    compare_decoding(pad_vocabulary(model, NLLB_600M_CONFIG["vocab_size"]))


def compare_decoding(model):
    """Time text to text. On both sides the first round includes compilation and capture."""
    sources = read_data_lines("newstest/newstest2013.en")[: scale_count(3000)]
    single_calls = [[source] for source in sources[: scale_count(100)]]
    tokenizer = load_model(model).source.sentencepiece
    exported = str(tulkur.export(model, WORK / "gpu-ctranslate2", "ctranslate2", overwrite=True))
    translate = load_translator(model).translate
    seconds, output = time_best_of_three(translate, [sources])
    latency = time_best_of_three(translate, single_calls)[0] / len(single_calls)
    print_result("Tulkur", sentences_per_second=len(sources) / seconds, latency_ms=1000 * latency)
    best_peer_seconds = math.inf
    for stream_count in (1, 2, 4, 8)[: scale_count(4)]:
        engine = ctranslate2.Translator(
            exported, DEVICE, compute_type=HALF_PRECISION, inter_threads=stream_count
        )
        for batch_size in (64, 128, 256, 512, 1024)[: scale_count(5)]:
            translate_with_peer = make_peer_translator(engine, tokenizer, batch_size)
            peer_seconds, peer_output = time_best_of_three(translate_with_peer, [sources])
            best_peer_seconds = min(best_peer_seconds, peer_seconds)
            print_result(
                f"CTranslate2, {stream_count} streams, batch size {batch_size}",
                sentences_per_second=len(sources) / peer_seconds,
            )
        if stream_count == 1:
            peer_latency = time_best_of_three(translate_with_peer, single_calls)[0]
            peer_latency /= len(single_calls)
            print_result("CTranslate2", latency_ms=1000 * peer_latency)
        del engine, translate_with_peer
    texts = {"sources": sources, "tulkur": output, "ctranslate2": peer_output}
    print_result(
        "word counts", **{name: len(" ".join(text).split()) for name, text in texts.items()}
    )
    print_result("agreement", bleu=compute_bleu(output, peer_output))
    print_result("speedup", throughput=best_peer_seconds / seconds, latency=peer_latency / latency)


def build_peer_network(config):
    shape = {"d_model": config.width, "vocab_size": config.target_vocabulary}
    for stack in ("encoder", "decoder"):
        shape[f"{stack}_layers"] = getattr(config, f"{stack}_layers")
        shape[f"{stack}_ffn_dim"] = getattr(config, f"{stack}_feed_forward")
        shape[f"{stack}_attention_heads"] = config.heads
    peer_config = transformers.MarianConfig(
        **shape, pad_token_id=PAD_ID, decoder_start_token_id=PAD_ID, use_cache=False
    )
    return transformers.MarianMTModel(peer_config).to(DEVICE).train()


def pad_sequences(sequences, value):
    tensors = [torch.tensor(sequence.tolist()) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value).to(DEVICE)


def measure_peer_training(network, batches):
    """Return the median target tokens per second of eager training, in the better of two rounds."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)

    def run_update(source, target):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = network(source, attention_mask=source != PAD_ID, labels=target).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def measure_batch(batch):
        source = pad_sequences([example.source for example in batch], PAD_ID)
        target = pad_sequences([example.target for example in batch], IGNORED_LABEL)
        seconds, _ = call_with_timing(run_update, source, target)
        return sum(len(example.target) for example in batch) / seconds

    return max(median(map(measure_batch, batches)) for _ in range(2))


def sample_batches(run_directory, batch_count):
    shard = Shard(run_directory / "training/corpus-0")
    stream = BatchStream([shard], None, lambda example, _: example, BATCH_TOKENS, 1)
    position = 0
    batches = []
    for _ in range(batch_count):
        batch, position = stream.read_batch(position)
        batches.append(batch)
    return batches


def count_flops_per_target_token(config, examples):
    """Count the linear layers and the output projection, forward and backward, without padding."""
    source_ratio = sum(len(e.source) for e in examples) / sum(len(e.target) for e in examples)
    multiplication_count = config.target_vocabulary * config.width
    for name, spec in config.get_parameter_specs().items():
        if spec.role in LINEAR_ROLES:
            reads_source = name.startswith("encoder") or ".key_value." in name
            multiplication_count += math.prod(spec.shape) * (source_ratio if reads_source else 1)
    return 6 * multiplication_count


def compare_training(preset):
    flags = f"--preset {preset} --batch-tokens {BATCH_TOKENS} --updates {20 + scale_count(180)}"
    flags += " --r-drop 0 --dropout 0.1 --optimizer adam --metric cross-entropy --valid-every 1000"
    run_directory = run_training("europarl", f"gpu-{preset}-speed", f"{flags} --device {DEVICE}")
    rates = [
        entry["tokens_per_second"] for entry in read_log_records(run_directory) if "loss" in entry
    ]
    rate = median(rates[1:])
    config = load_model(run_directory).config
    batches = sample_batches(run_directory, 3 + scale_count(21))
    examples = sorted(chain(*batches), key=lambda e: (len(e.target), len(e.source)))
    tflops = rate * count_flops_per_target_token(config, examples) / 1e12
    print_result(
        f"Tulkur {preset}", tokens_per_second=rate, tflops=tflops, mfu=tflops / PEAK_TFLOPS
    )
    peer_rate = measure_peer_training(
        build_peer_network(config), partition_examples(examples, len(batches))
    )
    print_result(
        f"transformers {preset}, sorted", tokens_per_second=peer_rate, speedup=rate / peer_rate
    )


def train_base():
    compare_training("base")


def train_tiny():
    compare_training("tiny")


def train_big():
    compare_training("big")


def multi30k():
    flags = f"--time {scale_count(100)}s --device {DEVICE} --overwrite"
    training_seconds, model = call_with_timing(run_training, "multi30k", "gpu-multi30k", flags)
    source_path, _ = get_corpus_paths("multi30k", "test")
    _, references = read_split("multi30k", "test")
    command = [*TULKUR, "translate", "-m", model, "-i", source_path, "--beam", "5"]
    decoding_seconds, output = call_with_timing(subprocess.check_output, command, encoding="utf-8")
    score = compute_tokenized_bleu(output.splitlines(), references).score
    print_result("multi30k", tokenized_bleu=score, seconds=training_seconds + decoding_seconds)


def half():
    model = train_base_model()
    sources, references = (side[: scale_count(1000)] for side in read_split("europarl", "test"))
    for device, precision in (("cpu", "float32"), (DEVICE, HALF_PRECISION), (DEVICE, "bfloat16")):
        output = load_translator(model, precision, device).translate(sources)
        print_result(f"{device} {precision}", bleu=compute_bleu(output, references))


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE, flush=True)
    run_tasks(__doc__, decoding, decoding_nllb, half, train_base, train_tiny, train_big, multi30k)
