"""Time each command, library call and endpoint on a small and a large input, beside any peer.

Arguments are regular expressions that select rows. A peer that is not installed leaves its cells
empty.

A row is a name and a factory, which returns Tulkur's call followed by the peer's calls, of which
the fastest counts. Factories run only for selected rows, since they create inputs and load models.
"""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache, partial

import ctranslate
import eflomal_peer as eflomal
import httpx
import marian
import opusfilter_peer as opusfilter
import sacrebleu
import serving
from common import MARIAN_MODEL, TULKUR, WORK, call_with_timing, get_corpus_paths
from websockets.sync.client import connect
from workload import DOCUMENTS, SIZES, Workload, get_corrector_directory

import tulkur
from tulkur.checkpoints.registry import load_model
from tulkur.settings import count_available_cores
from tulkur.utils.lines import read_lines

CORE_COUNT = count_available_cores()
MODEL_FLAGS = ("-m", MARIAN_MODEL)
MARIAN_BATCH_FLAGS = [f"--mini-batch {size} --maxi-batch 100" for size in (16, 64)]
MAX_LINES_PER_REQUEST = 1000
SERVERS = ExitStack()


def is_small(workload):
    return workload.sentence_count < 100


def prepare_process(*arguments):
    return partial(subprocess.run, list(map(str, arguments)), check=True, capture_output=True)


def prepare_command(*arguments):
    return prepare_process(*TULKUR, *arguments)


def iter_translation_rows(workload):
    source = workload.source
    target = workload.target
    translate = partial(prepare_command, "translate", *MODEL_FLAGS, "-i")
    decode = partial(marian.decode, MARIAN_MODEL, workload.text[0], threads=CORE_COUNT)
    peer_decodes = [
        partial(decode, f"-b 4 -n 1 --maxi-batch-sort src {flags}") for flags in MARIAN_BATCH_FLAGS
    ]
    yield "translate", lambda: [translate(source), *peer_decodes]
    for flags in (("--n-best", 4), ("--alignment",), ("--mbr", 8), ("--glossary", workload.terms)):
        yield f"translate {flags[0]}", lambda flags=flags: [translate(source, *flags)]
    for suffix in DOCUMENTS:
        yield (
            f"translate .{suffix}",
            lambda suffix=suffix: [translate(workload.write_document(suffix))],
        )

    peer_scores = [
        partial(marian.score, MARIAN_MODEL, (source, target), CORE_COUNT, flags)
        for flags in MARIAN_BATCH_FLAGS
    ]
    yield "score", lambda: [prepare_command("score", source, target, *MODEL_FLAGS), *peer_scores]
    rescore = partial(prepare_command, "rescore", source)
    yield "rescore", lambda: [rescore(workload.n_best, *MODEL_FLAGS)]
    yield "rescore --ref", lambda: [rescore(workload.n_best, *MODEL_FLAGS, "--ref", target)]


def iter_evaluation_rows(workload):
    evaluate = partial(prepare_command, "evaluate")
    run_sacrebleu = partial(prepare_process, sys.executable, "-m", "sacrebleu", workload.target)
    for metric in ("bleu", "chrf"):
        yield (
            f"evaluate {metric}",
            lambda metric=metric: [
                evaluate(metric, workload.output, "--ref", workload.target),
                run_sacrebleu("-m", metric, "-i", workload.output),
            ],
        )
    system_output = "conll/outputs/test2014.CAMB"
    yield (
        "evaluate m2",
        lambda: [evaluate("m2", workload.write_repeated_data(system_output), "--ref", workload.m2)],
    )
    reference_flags = []
    for index in range(4):
        reference_flags += ["--ref", workload.write_repeated_data(f"jfleg/dev.ref{index}")]
    essays = workload.write_repeated_data("jfleg/dev.src")
    yield "evaluate gleu", lambda: [evaluate("gleu", essays, "--src", essays, *reference_flags)]
    links = workload.write_repeated_data("hansards-en-fr/gold.align")
    yield "evaluate aer", lambda: [evaluate("aer", links, "--ref", links)]


def iter_command_rows(workload):
    output_flags = ("--out", workload.output_path, "--overwrite")

    def create_factory(*arguments):
        return lambda: [prepare_command(*arguments)]

    if is_small(workload):  # these commands take no input
        svg_path = f"{workload.output_path}.svg"
        yield "--help", create_factory("--help")
        yield "info", create_factory("info", MARIAN_MODEL)
        yield (
            "export",
            create_factory("export", *MODEL_FLAGS, "--format", "huggingface", *output_flags),
        )
        yield "plot", create_factory("plot", *MODEL_FLAGS, "--search", "A dog.", "-o", svg_path)
    yield from iter_translation_rows(workload)
    yield from iter_evaluation_rows(workload)
    yield (
        "align",
        lambda: [
            prepare_command("align", *workload.corpus, "--tokenized"),
            partial(eflomal.run, *(list(read_lines(path)) for path in workload.corpus)),
        ],
    )
    yield "prune", lambda: [prepare_command("prune", *workload.corpus, *output_flags)]
    yield (
        "filter --fast",
        lambda: [
            prepare_command("filter", *workload.corpus, "--fast", *output_flags),
            partial(opusfilter.run, workload.corpus, workload.output_path.parent, CORE_COUNT),
        ],
    )
    yield "shortlist", create_factory("shortlist", workload.source, workload.target, *MODEL_FLAGS)
    yield "confusions", lambda: [prepare_command("confusions", workload.corpus[0])]
    yield "noise", lambda: [prepare_command("noise", workload.corpus[0])]
    essays = workload.write_repeated_data("jfleg/dev.src")
    yield (
        "correct",
        lambda: [prepare_command("correct", "-m", get_corrector_directory(), "-i", essays)],
    )

    # With so few updates, these rows measure the time that a run takes besides its budget.
    run_flags = (*output_flags, "--updates", 10)
    tiny_run_flags = (*run_flags, "--preset", "tiny")
    yield "train", lambda: [prepare_command("train", *workload.corpus, *tiny_run_flags)]
    yield (
        "train-corrector",
        lambda: [prepare_command("train-corrector", "--text", workload.corpus[0], *tiny_run_flags)],
    )
    captions = (
        get_corpus_paths("multi30k", "valid")
        if is_small(workload)
        else (workload.source, workload.target)
    )
    yield "distill", create_factory("distill", *captions, *MODEL_FLAGS, *run_flags)
    yield "build", lambda: [prepare_command("build", *workload.corpus, *run_flags)]


@cache
def load_translator():
    return tulkur.Translator(MARIAN_MODEL)


@cache
def load_peer():
    model_directory = ctranslate.convert_model("marian", WORK)
    sentencepiece = load_model(MARIAN_MODEL).source.sentencepiece
    return ctranslate.Peer(model_directory, sentencepiece, "", CORE_COUNT, 1)


def score_with_peer(pairs):
    peer = load_peer()
    sources, targets = (
        peer.sentencepiece.encode(list(side), out_type=str) for side in zip(*pairs, strict=True)
    )
    return peer.translator.score_batch(sources, targets, max_batch_size=512, batch_type="tokens")


def align_pairs(aligner, pairs):
    return list(aligner.align(pairs))


def iter_library_rows(workload):
    """Models are loaded before timing starts. The command rows cover the calls that take files."""
    sources, targets = workload.text
    pairs = workload.pairs
    yield (
        "Translator.translate",
        lambda: [
            partial(load_translator().translate, sources, warn=False),
            *(partial(load_peer().translate, sources, 4, batch_size) for batch_size in (5, 32)),
        ],
    )
    yield (
        "Translator.score",
        lambda: [partial(load_translator().score, pairs), partial(score_with_peer, pairs)],
    )
    html = workload.write_document("html").read_text()
    yield (
        "Translator.translate_document",
        lambda: [partial(load_translator().translate_document, html, "html")],
    )
    yield (
        "Corrector.correct",
        lambda: [partial(tulkur.Corrector(get_corrector_directory()).correct, sources)],
    )
    yield "Aligner.fit", lambda: [partial(tulkur.Aligner.fit, pairs)]
    yield "Aligner.align", lambda: [partial(align_pairs, tulkur.Aligner.fit(pairs), pairs)]
    for metric, peer in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        yield (
            f"evaluate({metric})",
            lambda metric=metric, peer=peer: [
                partial(evaluate, list(read_lines(workload.output)), [targets])
                for evaluate in (partial(tulkur.evaluate, metric), peer)
            ],
        )


@cache
def connect_client(peer=None):
    """Start Tulkur's server, or the peer's, and return an HTTP client for it."""
    extra_flags = () if peer else ("-m", get_corrector_directory())
    port, _ = SERVERS.enter_context(serving.start_server("marian", peer, extra_flags))
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)


def prepare_post(path, peer=None, **fields):
    client = connect_client(peer)
    return lambda: client.post(path, json=fields).raise_for_status()


def translate_over_websocket(url, text):
    with connect(str(url.copy_with(scheme="ws", path="/translate")), proxy=None) as socket:
        socket.send(text)
        socket.recv()


def iter_endpoint_rows(workload):
    """A request has one sentence, or is near the size limit."""
    lines = workload.text[0][: 1 if is_small(workload) else MAX_LINES_PER_REQUEST]
    text = " ".join(lines)
    html = "".join(f"<p><b>{line[:1]}</b>{line[1:]}</p>" for line in lines)
    translate = partial(prepare_post, "/translate", source="en", target="de")
    yield "/translate", lambda: [translate(q=lines), translate((CORE_COUNT, 1), q=lines)]
    yield "/translate, HTML", lambda: [translate(q=html, format="html")]
    yield "/translate, for the page", lambda: [translate(q=lines, alternatives=3, alignment=True)]
    segments = [line.split() for line in lines]
    yield "/translate, Nematus", lambda: [prepare_post("/translate", segments=segments)]
    yield (
        "/translate, Marian",
        lambda: [partial(translate_over_websocket, connect_client().base_url, "\n".join(lines))],
    )
    yield "/detect", lambda: [prepare_post("/detect", q=text)]
    yield "/v2/check", lambda: [prepare_post("/v2/check", text=text, language="en")]
    if is_small(workload):
        for path in ("/", "/languages", "/health", "/metrics", "/docs"):
            yield f"GET {path}", lambda path=path: [partial(connect_client().get, path)]


def time_call(call, workload, always_repeat=False):
    """Return the shortest time in seconds. A short call is repeated, with warm caches."""
    shutil.rmtree(workload.output_path, ignore_errors=True)
    first_time, _ = call_with_timing(call)
    repeat_count = 0
    if first_time < 0.1:
        repeat_count = 10
    elif first_time < 3 or always_repeat:
        repeat_count = 1
    return min([first_time, *(call_with_timing(call)[0] for _ in range(repeat_count))])


def measure_cells(workload, create_calls):
    """Return two cells: Tulkur's time in seconds, and the peer's time divided by it."""
    call, *peer_calls = create_calls()
    seconds = time_call(call, workload, always_repeat=is_small(workload))
    peer_times = []
    for peer_call in peer_calls:
        with suppress(FileNotFoundError):  # the peer is not installed
            peer_times.append(time_call(peer_call, workload))
    return [f"{seconds:.3g}", f"{min(peer_times) / seconds:.1f}x" if peer_times else ""]


def main(patterns):
    workloads = [Workload(size) for size in SIZES]
    for heading, iter_rows in (
        ("commands", iter_command_rows),
        ("library", iter_library_rows),
        ("endpoints", iter_endpoint_rows),
    ):
        print(f"\n| {heading} | small, s | peer | large, s | peer |\n{'|---' * 5}|")
        tables = [dict(iter_rows(workload)) for workload in workloads]
        for name in tables[0]:
            if patterns and not any(re.search(pattern, name) for pattern in patterns):
                continue
            cells = []
            for workload, table in zip(workloads, tables, strict=True):
                cells += measure_cells(workload, table[name]) if name in table else ["", ""]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with SERVERS:
        main(sys.argv[1:])
