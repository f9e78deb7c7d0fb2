"""Text encoders with random weights, as `transformers` and sentence-transformers write them."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers
from family_models import (
    FAIRSEQ_TOKENS,
    LINES,
    get_normalizer_option,
    list_scored_pieces,
    train_subwords,
)

WIDTH = 32
PROJECTED_WIDTH = 24
LAYER_COUNT = 3
MAX_POSITIONS = 64
MODEL_CLASSES = {
    "bert": "BertModel",
    "bert-masked-lm": "BertForMaskedLM",
    "xlm-roberta": "XLMRobertaForMaskedLM",
    "roberta": "RobertaForSequenceClassification",
}


def create_tokenizer(family, directory):
    """Return a tokenizer for the toy languages, and write the files that predate tokenizer.json."""
    if family == "xlm-roberta":
        subwords = train_subwords("unigram")
        (directory / "sentencepiece.bpe.model").write_bytes(subwords)
        pieces = [item for item in list_scored_pieces(subwords) if item[0] not in FAIRSEQ_TOKENS]
        vocabulary = [*((token, 0.0) for token in FAIRSEQ_TOKENS), *pieces, ("<mask>", 0.0)]
        return transformers.XLMRobertaTokenizer(vocab=vocabulary, **get_normalizer_option(subwords))
    if family == "roberta":
        backend = tokenizers.ByteLevelBPETokenizer()
        special_tokens = [*FAIRSEQ_TOKENS, "<mask>"]
        backend.train_from_iterator(LINES, 300, show_progress=False, special_tokens=special_tokens)
        backend.save_model(str(directory))
        merges = json.loads(backend.to_str())["model"]["merges"]
        return transformers.RobertaTokenizer(backend.get_vocab(), list(map(tuple, merges)))
    words = sorted({word for line in LINES for word in line.split()})
    characters = sorted(set("".join(words)) | set("猫犬"))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *words[::2]]
    tokens = list(dict.fromkeys([*tokens, *(f"##{character}" for character in characters)]))
    (directory / "vocab.txt").write_text("\n".join(tokens) + "\n", "utf-8")
    ids = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(ids, do_lower_case=family == "bert-masked-lm")


def write_encoder(directory, family="bert", **sizes):
    """Write a plain checkpoint, and return its base model and tokenizer."""
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = create_tokenizer(family, directory)
    model_class = getattr(transformers, MODEL_CLASSES[family])
    default_sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "max_position_embeddings": MAX_POSITIONS + (2 if "roberta" in family else 0),
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**default_sizes | sizes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and gains start as constants
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model.base_model, tokenizer


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(directory, pooling, activation=None, **transformer_options):
    """Add sentence-transformers' modules, and return the Dense layer if `activation` names one."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    write_json(directory / "sentence_bert_config.json", transformer_options)
    write_json(directory / "1_Pooling" / "config.json", pooling)
    dense = None
    if activation:
        paths |= {"Dense": "2_Dense", "Normalize": "3_Normalize"}
        linear = torch.nn.Linear(WIDTH, PROJECTED_WIDTH)
        dense = torch.nn.Sequential(linear, getattr(torch.nn, activation)())
        config = {"in_features": WIDTH, "out_features": PROJECTED_WIDTH, "bias": True}
        config["activation_function"] = f"torch.nn.modules.activation.{activation}"
        write_json(directory / "2_Dense" / "config.json", config)
        weights = {f"linear.{name}": weight for name, weight in linear.state_dict().items()}
        safetensors.torch.save_file(weights, directory / "2_Dense" / "model.safetensors")
    modules = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    write_json(directory / "modules.json", modules)
    return dense


def compute_hidden_states(model, tokenizer, text):
    """Return each layer's output [tokens, width] from `transformers`, with the special tokens."""
    with torch.no_grad():
        outputs = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
    return [states[0].numpy() for states in outputs.hidden_states]
