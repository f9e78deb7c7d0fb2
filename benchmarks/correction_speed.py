"""The speed of speculative decoding, noise and M2. $WORK holds the runs of `correction.py`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import ctranslate2
from common import (
    TULKUR,
    call_with_timing,
    get_data_path,
    measure_command,
    print_result,
    read_data_lines,
    run_tasks,
    write_lines,
)

import tulkur
from tulkur.checkpoints.registry import load_model
from tulkur.formats.corpus import Corpus
from tulkur.settings import count_available_cores

WORK = Path(os.environ.get("WORK", "work"))


def time_tulkur(translator, sentences, draft):
    """Return the seconds to translate one sentence at a time, and the outputs."""
    translator.translate(sentences[:5], draft=draft, warn=False)
    return call_with_timing(
        list, (translator.translate(sentence, draft=draft, warn=False) for sentence in sentences)
    )


def time_ctranslate2(model, exported_path, sentences, thread_count):
    """Return the seconds for greedy search on one sentence at a time, and the outputs."""
    sentencepiece = model.source.sentencepiece
    translator = ctranslate2.Translator(
        str(exported_path), compute_type="int8", intra_threads=thread_count
    )

    def translate_sentence(sentence):
        subwords = sentencepiece.encode(model.source_prefix + sentence, out_type=str)
        (result,) = translator.translate_batch(
            [subwords], beam_size=1, max_decoding_length=3 * len(subwords) + 3
        )
        return sentencepiece.decode(result.hypotheses[0])

    translate_sentence(sentences[0])
    return call_with_timing(list, map(translate_sentence, sentences))


def time_command(*arguments):
    seconds, _ = measure_command(arguments)
    return seconds


# The name of each function below is a task name on the command line.


def drafts():
    """Decode CoNLL-2014 sentences one at a time in int8. T5 is also compared with CTranslate2."""
    sentences = [pair.source for pair in Corpus(get_data_path("conll/test2014.m2"))][::13]
    for name in ("annotated", "t5"):
        model = load_model(WORK / name / "models/seed-1")
        translator = tulkur.Translator(model, beam=1, split=False)
        greedy_seconds, greedy_outputs = time_tulkur(translator, sentences, draft=False)
        seconds, outputs = time_tulkur(translator, sentences, draft=True)
        print_result(
            name,
            ms=1000 * seconds / len(sentences),
            to_greedy=greedy_seconds / seconds,
            same=greedy_outputs == outputs,
        )
    with TemporaryDirectory() as directory:
        exported_path = tulkur.export(model, directory, "ctranslate2")
        peer_seconds, peer_outputs = min(
            time_ctranslate2(model, exported_path, sentences, thread_count)
            for thread_count in {1, count_available_cores()}
        )
    identical_count = sum(map(str.__eq__, peer_outputs, outputs, strict=True))
    print_result("  CTranslate2", ratio=peer_seconds / seconds, same_outputs=identical_count)


def noise():
    """Time the `confusions` command, and the whole `noise` command on one core."""
    sentences = read_data_lines("mono-en/news.en") * 3
    with TemporaryDirectory() as directory:
        text_path = write_lines(Path(directory, "text"), sentences)
        sets_path = Path(directory, "sets")
        seconds = time_command(*TULKUR, "confusions", text_path, "-o", sets_path)
        print_result("20,000 confusion sets", seconds=seconds)
        seconds = time_command(
            "taskset", "-c", "0", *TULKUR, "noise", text_path, "--confusions", sets_path
        )
    print_result("noise", sentences_a_second=round(len(sentences) / seconds))


def m2():
    """Time `evaluate m2` on a real output, and on one whose longest line is a repetition loop."""
    outputs = read_data_lines("conll/outputs/test2014.uedin19-restricted")
    reference_path = get_data_path("conll/test2014.m2")
    longest_line = max(outputs, key=len)
    looping_outputs = outputs.copy()
    looping_outputs[outputs.index(longest_line)] = " ".join(longest_line.split()[:5] * 100)
    cases = {"warm-up": outputs, "M2": outputs, "M2 with a loop": looping_outputs}
    with TemporaryDirectory() as directory:
        for name, hypotheses in cases.items():
            path = write_lines(Path(directory, "output"), hypotheses)
            seconds = time_command(*TULKUR, "evaluate", "m2", path, "--ref", reference_path)
            print_result(name, seconds=seconds)


if __name__ == "__main__":
    run_tasks(__doc__, drafts, noise, m2)
