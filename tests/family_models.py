"""Directories that `transformers` writes for each pretrained family, with random weights."""

import io
import json
from functools import cache
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from factories import make_toy_pairs
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2

from tulkur.checkpoints.converters.bart import SENTENCEPIECE_FILENAME
from tulkur.checkpoints.converters.fairseq_languages import MBART25_CODES, NLLB_CODES

FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
LINES = [side for pair in make_toy_pairs(200) for side in pair] + [".,:0123456789 [<>/] Zz"]
M2M100_EXTRA_ROWS = 108  # its tokenizer's size omits the tags and 8 filler words
BART_SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 128,
    "forced_eos_token_id": None,
}
T5_SIZES = {"d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 48, "num_layers": 2}


class Family(NamedTuple):
    """How `transformers` and Tulkur are each told to translate English to German."""

    tokenizer_options: dict[str, Any]
    languages: dict[str, str]
    source_prefix: str = ""
    forced_token: str | None = None


ENGLISH_TO_GERMAN = {"source_language": "en", "target_language": "de"}
FAMILIES = {
    "nllb": Family(
        {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}, ENGLISH_TO_GERMAN, "", "deu_Latn"
    ),
    "m2m100": Family({"src_lang": "en", "tgt_lang": "de"}, ENGLISH_TO_GERMAN, "", "__de__"),
    "mbart50": Family({"src_lang": "en_XX", "tgt_lang": "de_DE"}, ENGLISH_TO_GERMAN, "", "de_DE"),
    "mbart25": Family({"src_lang": "en_XX", "tgt_lang": "de_DE"}, ENGLISH_TO_GERMAN, "", "de_DE"),
    "bart": Family({}, {}, "", "<s>"),
    "mt5": Family({}, {"source_prefix": ""}),
    "madlad": Family({}, {"target_language": "de"}, "<2de> "),
}


@cache
def train_subwords(model_type, **options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type=model_type,
        vocab_size=80,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def list_scored_pieces(subwords):
    processor = SentencePieceProcessor(model_proto=subwords)
    return [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]


def get_normalizer_option(subwords):
    proto = sentencepiece_model_pb2.ModelProto.FromString(subwords)
    return {"_spm_precompiled_charsmap": proto.normalizer_spec.precompiled_charsmap}


def create_fairseq_tokenizer(name, directory, subwords):
    subwords = subwords or train_subwords("unigram" if name.startswith("mbart") else "bpe")
    (directory / SENTENCEPIECE_FILENAME).write_bytes(subwords)
    scored_pieces = list_scored_pieces(subwords)
    if name == "mbart50":
        return transformers.MBart50Tokenizer(vocab=scored_pieces, **get_normalizer_option(subwords))
    if name == "mbart25":
        special_tokens = [(token, 0.0) for token in (*FAIRSEQ_TOKENS, *MBART25_CODES, "<mask>")]
        vocabulary = special_tokens[:4] + scored_pieces[3:] + special_tokens[4:]
        return transformers.MBartTokenizer(vocab=vocabulary, **get_normalizer_option(subwords))
    pieces = [piece for piece, _ in scored_pieces[3:]]
    if name == "m2m100":
        ids = {piece: index for index, piece in enumerate(FAIRSEQ_TOKENS + sorted(pieces))}
        (directory / "vocab.json").write_text(json.dumps(ids))
        paths = [str(directory / file) for file in ("vocab.json", SENTENCEPIECE_FILENAME)]
        return transformers.M2M100Tokenizer(*paths)
    tokens = [*FAIRSEQ_TOKENS, *pieces, *NLLB_CODES, "<mask>"]
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [
        (piece[:offset], piece[offset:])
        for piece in pieces
        for offset in range(1, len(piece))
        if piece[:offset] in ids and piece[offset:] in ids
    ]
    return transformers.NllbTokenizer(vocab=ids, merges=merges)


def create_tokenizer(name, directory, subwords=None):
    """Write the older tokenizer files. `subwords` defaults to a model of the toy language."""
    if name == "bart":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(LINES, 320, 1, False, [*FAIRSEQ_TOKENS, "<mask>"])
        backend.save_model(str(directory))
        return transformers.BartTokenizer.from_pretrained(directory)
    if name == "mt5":
        subwords = subwords or train_subwords("unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        options = {}
    elif name == "madlad":
        tags = "<2de>,<2fr>,<2zh>,<2zh_Hant>"
        subwords = subwords or train_subwords("unigram", user_defined_symbols=tags)
        options = {"pad_token": "<s>"}
    else:
        return create_fairseq_tokenizer(name, directory, subwords)
    (directory / "spiece.model").write_bytes(subwords)
    vocabulary = list_scored_pieces(subwords)
    options |= get_normalizer_option(subwords)
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, **options)


def create_config(name, vocab_size, bart_sizes=BART_SIZES, t5_sizes=T5_SIZES):
    if name == "mt5":
        return transformers.MT5Config(vocab_size=vocab_size, num_decoder_layers=2, **t5_sizes)
    if name == "madlad":
        return transformers.T5Config(
            vocab_size=vocab_size,
            feed_forward_proj="gated-gelu",
            tie_word_embeddings=False,
            decoder_start_token_id=0,
            pad_token_id=1,
            eos_token_id=2,
            **t5_sizes,
        )
    if name == "bart":
        return transformers.BartConfig(vocab_size=vocab_size, **bart_sizes)
    if name.startswith("mbart"):
        options = {"scale_embedding": True, "decoder_start_token_id": 2}
        return transformers.MBartConfig(vocab_size=vocab_size, **options, **bart_sizes)
    return transformers.M2M100Config(vocab_size=vocab_size, **bart_sizes)


def create_network(config):
    """Return a network with every weight random, whose output depends on its source."""
    torch.manual_seed(0)
    network = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    if config.model_type in ("t5", "mt5"):
        network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.detach().clone())
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if weight.ndim == 2:
                gain = 0.5 if name.endswith(("shared.weight", ".q.weight")) else 2
                weight.normal_(0, gain * weight.shape[1] ** -0.5)
            else:
                weight.normal_(1 if "norm.weight" in name or "embedding.w" in name else 0, 0.1)
        if hasattr(network, "final_logits_bias"):
            network.final_logits_bias.normal_(0, 0.1)
    if config.model_type == "bart":
        network.generation_config.forced_bos_token_id = 0
    return network


def write_family(name, directory, added_tokens=()):
    """Write a tiny model with both `tokenizer.json` and the older files, where it has both."""
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = create_tokenizer(name, directory)
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save_pretrained(directory)
    spare_row_count = M2M100_EXTRA_ROWS if name == "m2m100" else 0
    config = create_config(name, len(tokenizer) + spare_row_count)
    create_network(config).save_pretrained(directory)
    return directory


class Reference:
    """A model in `transformers`, with the target conventions of its family."""

    def __init__(self, name, directory):
        self.name = name
        self.family = FAMILIES[name]
        options = self.family.tokenizer_options
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **options)
        self.network = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            directory, dtype=torch.float32
        )
        self.start_ids = [self.network.config.decoder_start_token_id]
        if self.family.forced_token:
            forced_id = self.tokenizer.convert_tokens_to_ids(self.family.forced_token)
            self.start_ids = [forced_id] if name == "mbart25" else [*self.start_ids, forced_id]

    def encode(self, source):
        return self.tokenizer(self.family.source_prefix + source, return_tensors="pt").input_ids

    @torch.no_grad()
    def score(self, source, target):
        """Return the log-probability of each target token and of EOS."""
        target_ids = self.tokenizer(target, add_special_tokens=False).input_ids
        decoder_ids = torch.tensor([self.start_ids + target_ids])
        logits = self.network(self.encode(source), decoder_input_ids=decoder_ids).logits[0]
        labels = torch.tensor([*target_ids, self.tokenizer.eos_token_id])
        return logits[-len(labels) :].log_softmax(-1).gather(1, labels[:, None])[:, 0].tolist()

    def generate(self, sources, max_length, suppressed_ids):
        """Return each source's ids from greedy search, without the forced tokens and EOS."""
        eos_id = self.tokenizer.eos_token_id
        texts = [self.family.source_prefix + source for source in sources]
        batch = self.tokenizer(texts, padding=True, return_tensors="pt")
        outputs = self.network.generate(
            batch.input_ids,
            attention_mask=batch.attention_mask,
            decoder_input_ids=torch.tensor([self.start_ids] * len(sources)),
            decoder_start_token_id=self.start_ids[0],
            max_new_tokens=max_length,
            suppress_tokens=suppressed_ids,
            num_beams=1,
            min_length=0,
            no_repeat_ngram_size=0,
            forced_bos_token_id=None,
            forced_eos_token_id=None,
        )[:, len(self.start_ids) :].tolist()
        return [ids[: ids.index(eos_id)] if eos_id in ids else ids for ids in outputs]
