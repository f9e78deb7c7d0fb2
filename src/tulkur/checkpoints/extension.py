"""Adding a language to a pretrained multilingual model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tulkur.checkpoints.model import Model
from tulkur.errors import TulkurError
from tulkur.ops.interface import Floats
from tulkur.text.languages import Language
from tulkur.text.tokenizer import Tokenizer, parse_language_tag

NEW_TAG_REGION = "XX"  # as in mBART's en_XX


def add_language(model: Model, language_code: str, related_code: str) -> Model:
    """Return `model` with a tag for a new language, whose embeddings copy a related language's.

    Raises:
        TulkurError: If the model has the new language already, or lacks the related one.
    """
    prompt_format = model.prompt_format
    if not prompt_format.language_tokens:
        raise TulkurError(f"cannot add {language_code}: the model has no language tags")
    related_id = model.source.language_tokens[prompt_format.require_language_token(related_code)]
    tag = _spell_tag(language_code, model.source.tokens[related_id])
    code = parse_language_tag(tag)
    if code is None:
        raise TulkurError(f"cannot add {language_code}: expected a code such as gsw or gsw-Latn")
    token = f">>{code}<<"
    if token in model.source.language_tokens:
        raise TulkurError(f"cannot add {language_code}: the model already has {code}")
    extended = add_tokens(model, [tag], [related_id], special=True)
    if "language_tokens" in model.metadata:
        tokens = [*model.metadata["language_tokens"], token]
        extended.metadata = model.metadata | {"language_tokens": tokens}
    return extended


def _spell_tag(code: str, example_tag: str) -> str:
    """Return the tag for `code` in the spelling of the family that has `example_tag`."""
    example_code = parse_language_tag(example_tag) or ""
    language = Language(code)
    if example_code != example_tag:  # the code stands between delimiters
        return example_tag.replace(example_code, language.replace("-", "_"))
    if parse_language_tag(code) == code:
        return code
    if len(example_code.partition("_")[2]) == len(NEW_TAG_REGION):
        return f"{language.base}_{language.region or NEW_TAG_REGION}"
    return f"{language.alpha3}_{language.script or example_code.partition('_')[2]}"


def add_tokens(
    model: Model, tokens: Sequence[str], template_ids: Sequence[int], special: bool = False
) -> Model:
    """Return `model` with new `tokens`, whose rows start as copies of the rows `template_ids`.

    A separate target vocabulary is unchanged. Padding rows are reused before a matrix grows.
    """
    is_joint = model.source == model.target
    tokenizer = model.source.add_tokens(tokens, special)
    config = model.config
    if not is_joint and config.tied in ("all", "inputs"):
        raise TulkurError("cannot add tokens to different vocabularies that share one embedding")
    names = {*config.tables, "output.bias"} if is_joint else {config.tables[0]}
    weights = dict(model.weights)
    for name in names & weights.keys():
        weights[name] = _copy_rows(weights[name], template_ids, tokenizer)
    source_name, target_name, _ = config.tables
    config = config.replace(
        source_vocabulary=len(weights[source_name]), target_vocabulary=len(weights[target_name])
    )
    target = tokenizer if is_joint else model.target
    return replace(model, config=config, weights=weights, source=tokenizer, target=target)


def _copy_rows(weight: Floats, template_ids: Sequence[int], tokenizer: Tokenizer) -> Floats:
    """Return a copy of `weight` in which the tokenizer's last ids have the rows `template_ids`."""
    kept_count = tokenizer.size - len(template_ids)
    new_rows = weight[list(template_ids)]
    return np.concatenate([weight[:kept_count], new_rows, weight[tokenizer.size :]])
