"""The table of subcommands. A command's module is imported only when the command is used."""

from typing import NamedTuple

DESCRIPTION = "From parallel text to a fast translation model."


class Command(NamedTuple):
    """A subcommand, which the function of the same name in `tulkur.cli.<module>` implements."""

    module: str
    summary: str
    example: str  # the arguments after the command's name


COMMANDS_BY_GROUP = {
    "Translation": {
        "translate": Command(
            "translate",
            "Translate lines of text, or a whole document.",
            "-m model -i news.en -o news.de",
        ),
        "score": Command(
            "translate",
            "Print the log-probability of each pair of a corpus.",
            "test.en test.de -m model",
        ),
        "rescore": Command(
            "translate",
            "Rerank n-best lists with additional models.",
            "test.en test.nbest -m right-to-left-model --best",
        ),
        "serve": Command(
            "serve", "Serve models over HTTP, with a web page.", "-m en:de=model --port 8080"
        ),
    },
    "Training": {
        "build": Command(
            "train",
            "Filter a corpus, then train and evaluate a model.",
            "memory.tmx --langs en de --out project --time 30m",
        ),
        "train": Command(
            "train",
            "Train a translation model, or fine-tune an existing one.",
            "train.en train.de --valid dev.en dev.de --out model --time 30m",
        ),
        "distill": Command(
            "train",
            "Train a small, fast student on a teacher's translations.",
            "train.en train.de -m teacher --out student --time 30m",
        ),
    },
    "Corpora": {
        "filter": Command(
            "corpus",
            "Keep the pairs of a noisy corpus that are worth training on.",
            "crawl.en crawl.de --out filtered",
        ),
        "prune": Command(
            "corpus",
            "Keep the most literal pairs of a corpus.",
            "bible.es bible.it --out literal --keep 0.3",
        ),
        "align": Command(
            "corpus",
            "Compute the word alignment of each pair of a corpus.",
            "train.en train.de -o train.links",
        ),
    },
    "Grammar correction": {
        "correct": Command(
            "correct",
            "Correct the grammar and spelling of a text.",
            "-m corrector -i essay.txt --format diff",
        ),
        "train-corrector": Command(
            "correct",
            "Train a corrector from clean text or annotated errors.",
            "--text news.en --annotated learners.m2 --out corrector --time 30m",
        ),
        "confusions": Command(
            "correct",
            "Generate confusion sets for the words of a text.",
            "news.en -o confusions.tsv",
        ),
        "noise": Command(
            "correct", "Add synthetic errors to a clean text.", "news.en --pairs -o noisy.tsv"
        ),
    },
    "Models and results": {
        "evaluate": Command(
            "evaluate",
            "Score a system's output against references.",
            "bleu output.de --ref test.de",
        ),
        "estimate": Command(
            "corpus",
            "Estimate the quality of each translation, without references.",
            "test.en output.de --encoder sentence-transformers/LaBSE",
        ),
        "plot": Command(
            "evaluate", "Plot learning curves, attention or a beam search.", "model -o curves.svg"
        ),
        "info": Command("models", "Describe a model, or this machine.", "-m model"),
        "shortlist": Command(
            "models",
            "Build a lexical shortlist, which speeds up translation.",
            "train.en train.de -m model -o model/shortlist.s2t",
        ),
        "export": Command(
            "models",
            "Convert a model for Hugging Face, Marian or CTranslate2.",
            "-m model --format ctranslate2 --out exported",
        ),
    },
}
COMMANDS = {
    name: command for group in COMMANDS_BY_GROUP.values() for name, command in group.items()
}
