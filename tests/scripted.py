"""A translator whose model is a function of text, and a vocabulary with T5's kind of gaps."""

import io
import string
from dataclasses import replace
from functools import cache

from factories import make_random_model
from sentencepiece import SentencePieceTrainer

from tulkur import Translator
from tulkur.search.beam import Hypothesis
from tulkur.text.tokenizer import SentencePieceTokenizer


@cache
def make_lossy_vocabulary(is_renumbered=False):
    """It applies NFKC, and has ä and ö but not their capitals. OPUS-MT renumbers its tokens."""
    subwords = io.BytesIO()
    characters = f"{string.ascii_letters} {string.digits} äöá.,:;!?()\"'-/%$€>"
    SentencePieceTrainer.train(
        sentence_iterator=iter([characters]),
        model_writer=subwords,
        model_type="char",
        minloglevel=2,
    )
    vocabulary = SentencePieceTokenizer(subwords.getvalue())
    if is_renumbered:
        return SentencePieceTokenizer(vocabulary.subwords, vocabulary.tokens[::-1])
    return vocabulary


def make_scripted_translator(script, vocabulary=None, **options):
    """`script` maps what the model reads to its hypothesis, or to a list of them, best first.

    Attention and scores come from random weights. `translator.inputs` records the model's inputs.
    """
    vocabulary = vocabulary or make_lossy_vocabulary()
    model = replace(make_random_model(), source=vocabulary, target=vocabulary, allows_unknown=True)
    translator = Translator(model, threads=1, **options)
    translator.inputs = []

    def search(sources, settings, *_):
        results = []
        for ids in sources:
            translator.inputs.append(vocabulary.decode(ids[:-1], "<unk>"))
            outputs = script(translator.inputs[-1])
            outputs = [outputs] if isinstance(outputs, str) else outputs
            results.append(
                [
                    Hypothesis(vocabulary.encode(output), -rank, -rank, True)
                    for rank, output in enumerate(outputs[: settings.n_best or 1])
                ]
            )
        return results

    translator.engine.search = search
    return translator


def translate_line(translator, line, **options):
    ((best, *_),) = translator.stream([line], warn=False, **options)
    return best
