"""Fits the coefficients of the translation memory's guide, and prints them.

It maximizes the likelihood of reference translations under teacher forcing. The cases mix models,
languages and memories that help a lot, a little or not at all. No case reads a test set.
"""

import random
from itertools import islice

import numpy as np
import torch
from common import MARIAN_MODEL, T5, WORK, print_result, read_data_lines

import tulkur
from tulkur.formats.corpus import write_pairs
from tulkur.search.guidance import GuidedStep
from tulkur.translation.candidates import Request
from tulkur.translation.memory.encoding import encode_match
from tulkur.translation.memory.guide import Features, create_guide
from tulkur.translation.memory.parsing import align_sentences
from tulkur.translation.memory.translation_memory import FuzzyMatch
from tulkur.translation.results import MemoryMatch

MAX_REFERENCE_LENGTH = 80
MIN_KEPT_LOG_PROBABILITY = -7  # a less probable occurrence without context has almost no weight
MIN_LOG_PROBABILITY = -25  # of a reference token, so that outliers do not dominate
ITERATION_COUNT = 100


def read_pairs(stem, target_language):
    """Return the pairs of a data set whose source is English."""
    sides = (read_data_lines(f"{stem}.{language}") for language in ("en", target_language))
    return list(zip(*sides, strict=True))


def split_software_docs():
    """Return the training pairs as a memory, pairs for fitting, and pairs for checking BLEU."""
    pairs = read_pairs("software-docs-en-de/train", "de")
    generator = random.Random(0)
    held_out_indices = set(generator.sample(range(len(pairs)), 2500))
    held_out = [pairs[index] for index in sorted(held_out_indices)]
    generator.shuffle(held_out)
    memory = [pair for index, pair in enumerate(pairs) if index not in held_out_indices]
    return memory, held_out[:2000], held_out[2000:]


def list_cases():
    """Return each case's model, target language, memory, pairs and sentence count."""
    software, software_pairs, _ = split_software_docs()
    tatoeba, europarl, multi30k = (
        (read_pairs(f"{name}/train", language)[:50_000], read_pairs(f"{name}/{split}", language))
        for name, language, split in (
            ("tatoeba-en-de", "de", "dev"),
            ("europarl-en-fr", "fr", "dev"),
            ("multi30k", "de", "val"),
        )
    )
    return {
        "software": (T5, "de", software, software_pairs, 1200),
        "software, small memory": (T5, "de", software[:3000], software_pairs[1000:], 200),
        "software, weak model": (MARIAN_MODEL, "de", software, software_pairs[1500:], 100),
        "news": (T5, "de", software, read_pairs("newstest/newstest2013", "de"), 150),
        "tatoeba": (T5, "de", *tatoeba, 400),
        "europarl": (T5, "fr", *europarl, 200),
        "multi30k": (MARIAN_MODEL, "de", *multi30k, 300),
    }


def iter_sentence_steps(translator, pairs):
    """Yield for each steered sentence a list with a tuple for each reference token.

    The tuple has the features [occurrences, features], whether each occurrence proposes the
    reference token, and the model's log-probability of that token.
    """
    memory = translator.pipeline.memory
    segmenter = translator.pipeline.segmenter
    (scorer,) = translator.engine.workers.members[0]
    for pair in pairs:
        for source, target in align_sentences(*pair, translator.languages) or [pair]:
            segments = segmenter.split(source, split_sentences=True).segments
            if len(segments) != 1 or memory.find_exact_match(source):
                continue
            (segment,) = segments
            matches = tuple(memory.find_fuzzy_matches(segment.masked.source))
            reference = FuzzyMatch(MemoryMatch(source, target, 100, ""), 1, 1)
            ids = encode_match(segmenter, segment.masked, reference).target_ids
            if not matches or len(ids) > MAX_REFERENCE_LENGTH:
                continue
            guide = create_guide(segmenter, Request(segment, (0, 0), fuzzy_matches=matches))
            scorer.clear()
            scorer.start([segment.ids])
            hidden = scorer.step(np.int32([0, *ids]), np.int32([len(ids) + 1]), True)
            steps = []
            log_probabilities = scorer.log_probabilities(hidden)
            for position, token in enumerate([*ids, translator.engine.target.eos_id]):
                scores = log_probabilities[position]
                history = np.int32([ids[:position]])
                candidates = np.int32([[scores.argmax(), *guide.propose_tokens(history)]])
                attention = scorer.attention[[position]]
                step = GuidedStep(history, None, candidates, scores[candidates], attention, None)
                array = guide.compute_features(step)[:, 0]
                features = Features(*array)
                is_kept = features.log_probability > MIN_KEPT_LOG_PROBABILITY
                is_kept |= (features.has_context > 0) | (guide.occurrence_tokens == token)
                is_correct = guide.occurrence_tokens[is_kept] == token
                steps.append(
                    (array.T[is_kept], is_correct, max(scores[token], MIN_LOG_PROBABILITY))
                )
            yield steps


def fit_coefficients(steps):
    """Return the coefficients, and each step's gain in log-likelihood."""
    feature_arrays, label_arrays, model_scores = zip(*steps, strict=True)
    features = torch.from_numpy(np.concatenate(feature_arrays))
    is_correct = torch.from_numpy(np.concatenate(label_arrays))
    step_indices = torch.repeat_interleave(torch.tensor(list(map(len, label_arrays))))
    model_scores = torch.tensor(model_scores)
    means = features.mean(0)
    scales = features.std(0)
    means[0] = 0  # the bias
    scales[0] = 1
    features = (features - means) / scales
    parameters = torch.zeros(len(means))
    parameters[0] = -5
    parameters.requires_grad_()

    def compute_gains():
        weights = (features @ parameters).clamp(max=20).exp()
        totals = torch.ones(len(steps)).index_add(0, step_indices, weights)
        masses = model_scores.exp().index_add(0, step_indices[is_correct], weights[is_correct])
        return (masses / totals).log() - model_scores

    def compute_loss():
        optimizer.zero_grad()
        loss = -compute_gains().mean()
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=ITERATION_COUNT, line_search_fn="strong_wolfe"
    )
    optimizer.step(compute_loss)
    coefficients = parameters.detach() / scales
    coefficients[0] -= coefficients @ means
    return Features(*(round(value, 2) for value in coefficients.tolist())), compute_gains().detach()


def main():
    steps = []
    step_ranges = {}
    for name, (model, language, memory, pairs, sentence_count) in list_cases().items():
        path = WORK / f"memory-{len(memory)}-{language}.jsonl"
        write_pairs(path, memory)
        translator = tulkur.Translator(
            model, source_language="en", target_language=language, memory=path, threads=1
        )
        first_step = len(steps)
        for sentence_steps in islice(iter_sentence_steps(translator, pairs), sentence_count):
            steps += sentence_steps
        step_ranges[name] = slice(first_step, len(steps))
    coefficients, gains = fit_coefficients(steps)
    for name, step_range in step_ranges.items():
        print_result(name, tokens=len(gains[step_range]), gain=gains[step_range].mean().item())
    print(coefficients)


if __name__ == "__main__":
    main()
