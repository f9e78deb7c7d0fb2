"""Speed and accuracy of sentence vectors: Tulkur, CTranslate2 int8 and sentence-transformers.

Each system goes from raw text to unit vectors on the same cores. The peers get sentences sorted by
length, and their batch size and thread counts are tuned on a sample. The errors are against
sentence-transformers in float32. It needs the `sentence-transformers` package.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import ctranslate2
import numpy as np
import torch
from common import print_result, read_data_lines
from sentence_transformers import SentenceTransformer

import tulkur
from tulkur.checkpoints.encoder_registry import locate_encoder
from tulkur.settings import count_available_cores

MODELS = {
    "labse": "sentence-transformers/LaBSE",
    "minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
SENTENCE_COUNTS = {"labse": 96, "minilm": 384}
LANGUAGES = ("eng", "deu", "rus", "zho")
CTRANSLATE2_BATCH_SIZES = (2, 4, 8, 16)
PYTORCH_BATCH_SIZES = (4, 16)
TOKEN_SAMPLE_SIZE = 32


def read_sentences(count):
    """Return `count` news sentences, evenly spread over the test set and the languages."""
    sentences = [
        line for language in LANGUAGES for line in read_data_lines(f"ntrex/ntrex.{language}")
    ]
    return [sentences[index * len(sentences) // count] for index in range(count)]


def encode_with_ctranslate2(encoder, reference, batch_size, sentences):
    """Return unit vectors, with the tokenizer and the head of the `reference` model."""
    ids = reference.tokenizer(sentences, truncation=True)["input_ids"]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    _, pooling, *projections = reference
    pooled = np.empty((len(ids), reference[0].auto_model.config.hidden_size), np.float32)

    def encode_batch(indices):
        output = encoder.forward_batch([ids[index] for index in indices])
        for index, states in zip(indices, np.asarray(output.last_hidden_state), strict=True):
            is_cls = pooling.pooling_mode == "cls"
            pooled[index] = states[0] if is_cls else states[: len(ids[index])].mean(axis=0)

    with ThreadPoolExecutor(encoder.num_encoders) as executor:
        list(executor.map(encode_batch, batched(order, batch_size, strict=False)))
    features = {"sentence_embedding": torch.from_numpy(pooled)}
    with torch.inference_mode():
        for module in projections:
            features = module(features)
        return torch.nn.functional.normalize(features["sentence_embedding"]).numpy()


def list_ctranslate2_runners(directory, reference, thread_count):
    """Return a function for each (workers, threads, batch size) to try."""
    runners = {}
    for worker_count, intra_count in {(thread_count, 1), (1, thread_count)}:
        encoder = ctranslate2.Encoder(
            str(directory),
            compute_type="int8",
            inter_threads=worker_count,
            intra_threads=intra_count,
        )
        for batch_size in CTRANSLATE2_BATCH_SIZES:
            runner = partial(encode_with_ctranslate2, encoder, reference, batch_size)
            runners[worker_count, intra_count, batch_size] = runner
    return runners


def measure_run(clock, runner, sentences):
    """Return the seconds on `clock` and the result of `runner(sentences)`."""
    start_time = clock()
    vectors = runner(sentences)
    return clock() - start_time, vectors


def select_fastest(clock, runners, sentences):
    """Return the key of the fastest of `runners`."""
    for runner in runners.values():
        runner(sentences[:2])  # warm-up
    return min(runners, key=lambda key: measure_run(clock, runners[key], sentences)[0])


def compute_token_cosines(encoder, reference, sentences):
    """Return the cosine between each int8 token vector and that of `transformers`."""
    cosines = []
    word_lists = [sentence.split() for sentence in sentences if sentence.count(" ") > 3]
    for words, result in zip(word_lists, encoder.encode_words(word_lists), strict=True):
        inputs = reference.tokenizer(" ".join(words), return_tensors="pt")
        with torch.inference_mode():
            outputs = reference[0].auto_model(**inputs, output_hidden_states=True)
        expected = outputs.hidden_states[encoder.layer][0, 1:-1]
        if len(expected) == len(result.token_vectors):  # else a subword spans two words
            actual = torch.from_numpy(result.token_vectors)
            cosines.append(torch.cosine_similarity(actual, expected).numpy())
    return np.concatenate(cosines)


def compare_systems(model_name, arguments):
    """Print each system's speed and errors for one model, and the ratio to the faster peer."""
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    model_directory = locate_encoder(MODELS[model_name])
    converted_directory = arguments.work / model_name
    if not converted_directory.exists():
        converter = ctranslate2.converters.TransformersConverter(str(model_directory))
        converter.convert(str(converted_directory), quantization="int8")
    sentences = read_sentences(arguments.sentences or SENTENCE_COUNTS[model_name])
    encoder = tulkur.Encoder(model_directory, precision="int8", threads=arguments.threads)
    reference = SentenceTransformer(str(model_directory), device="cpu")
    candidates = {
        "sentence-transformers": {
            size: partial(reference.encode, batch_size=size, normalize_embeddings=True)
            for size in PYTORCH_BATCH_SIZES
        },
        "CTranslate2": list_ctranslate2_runners(converted_directory, reference, arguments.threads),
        "Tulkur": {"default": encoder.encode},
    }
    configs = {
        system: select_fastest(clock, runners, sentences[::2])
        for system, runners in candidates.items()
    }
    runs = {system: [] for system in candidates}
    for _ in range(arguments.repeats):
        for system, config in configs.items():
            runs[system].append(measure_run(clock, candidates[system][config], sentences))
    _, expected = runs["sentence-transformers"][0]
    speeds = {}
    for system, system_runs in runs.items():
        speeds[system] = len(sentences) / min(seconds for seconds, _ in system_runs)
        _, vectors = system_runs[0]
        pair_errors = np.abs(vectors @ vectors.T - expected @ expected.T)
        print_result(
            f"{model_name}, {system}",
            sentences_per_second=speeds[system],
            config=configs[system],
            min_cosine_to_float32=float((vectors * expected).sum(axis=1).min()),
            mean_pair_cosine_error=float(pair_errors.mean()),
            max_pair_cosine_error=float(pair_errors.max()),
        )
    cosines = compute_token_cosines(encoder, reference, read_sentences(TOKEN_SAMPLE_SIZE))
    print_result(
        model_name,
        ratio=speeds.pop("Tulkur") / max(speeds.values()),
        mean_token_cosine=float(cosines.mean()),
        min_token_cosine=float(cosines.min()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="Directory for converted models.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sentences", type=int, help="Number of sentences.")
    parser.add_argument("--threads", type=int, default=count_available_cores())
    parser.add_argument("--repeats", type=int, default=2, help="Timed runs; the best one counts.")
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, on a busy host.")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for model_name in arguments.models:
        compare_systems(model_name, arguments)


if __name__ == "__main__":
    main()
