"""Maps our weight names to those of Marian and Nematus, for both import and export."""

from collections.abc import Iterator
from typing import Literal

from tulkur.checkpoints.weight_mapping import WeightMapping
from tulkur.networks.base import NetworkConfig, format_indexed_name
from tulkur.networks.rnn import Cell, RecurrentConfig
from tulkur.networks.transformer import TransformerConfig

Dialect = Literal["s2s", "marian-nematus", "nematus"]
"""Marian's types nematus and amun have Nematus's names for the first layers only."""


def _map_transposed(internal_name: str, *external_names: str) -> WeightMapping:
    return WeightMapping(internal_name, external_names, transposed=True)


def _get_stack_name(config: NetworkConfig, internal_name: str) -> str:
    """Marian numbers several encoders from encoder1."""
    return "encoder1" if internal_name == "encoder" and config.sources > 1 else internal_name


def _map_embeddings(
    config: NetworkConfig, source: str, target: str, output: str
) -> Iterator[WeightMapping]:
    names = {"embedding": "Wemb", "encoder.embedding": source, "decoder.embedding": target}
    for table in dict.fromkeys(config.tables):
        if table in names:
            yield WeightMapping(table, [names[table]])
        else:
            yield WeightMapping(table, [output], transposed=not output.endswith("Wt"))
    if config.output_bias:
        yield _map_transposed("output.bias", f"{output.rpartition('_')[0]}_b")


def map_transformer_weights(config: TransformerConfig) -> Iterator[WeightMapping]:
    """Yield the mapping of each Transformer weight."""

    def map_linear(
        internal_name: str, external_name: str, *letters: str
    ) -> Iterator[WeightMapping]:
        for parameter, symbol in (("weight", "W"), ("bias", "b")):
            yield _map_transposed(
                f"{internal_name}.{parameter}",
                *(f"{external_name}_{symbol}{letter}" for letter in letters),
            )

    def map_norm(internal_name: str, external_name: str, suffix: str) -> Iterator[WeightMapping]:
        norm_name = "rms" if config.norm == "rms" else "ln"
        yield _map_transposed(
            f"{internal_name}.norm.weight", f"{external_name}_{norm_name}_scale{suffix}"
        )
        if config.norm != "rms":
            yield _map_transposed(f"{internal_name}.norm.bias", f"{external_name}_ln_bias{suffix}")

    pre = "_pre" if config.norm_position == "pre" else ""
    for stack, index in config.list_layers():
        internal_name = f"{stack}.{index}"
        external_name = f"{_get_stack_name(config, stack)}_l{index + 1}"
        if stack != "decoder" or config.decoder == "attention":
            yield from map_linear(
                f"{internal_name}.self_attention.query_key_value", f"{external_name}_self", *"qkv"
            )
            yield from map_linear(
                f"{internal_name}.self_attention.out", f"{external_name}_self", "o"
            )
            yield from map_norm(f"{internal_name}.self_attention", f"{external_name}_self_Wo", pre)
        elif config.decoder == "ssru":
            yield _map_transposed(f"{internal_name}.ssru.value.weight", f"{external_name}_rnn_W")
            yield from map_linear(f"{internal_name}.ssru.forget", f"{external_name}_rnn", "f")
            yield from map_norm(
                f"{internal_name}.ssru",
                f"{external_name}_rnn" if pre else f"{external_name}_rnn_ffn",
                pre,
            )
        else:
            letters = {"input_gate": "i", "forget_gate": "f"}
            letters |= {"up": "1", "down": "2"} if config.average_feed_forward else {}
            for name, letter in letters.items():
                yield from map_linear(
                    f"{internal_name}.average.{name}", f"{external_name}_aan", letter
                )
            yield from map_norm(f"{internal_name}.average", f"{external_name}_aan_ffn", pre)
        for source in range(len(config.encoders) if stack == "decoder" else 0):
            cross = f"{internal_name}.{format_indexed_name('cross_attention', source)}"
            context = (
                f"{external_name}_context_enc{source + 1}" if source else f"{external_name}_context"
            )
            for name, layer_letters in (("query", "q"), ("key_value", "kv"), ("out", "o")):
                yield from map_linear(f"{cross}.{name}", context, *layer_letters)
            yield from map_norm(cross, f"{context}_Wo", pre)
        yield from map_linear(f"{internal_name}.feed_forward.up", f"{external_name}_ffn", "1")
        yield from map_linear(f"{internal_name}.feed_forward.down", f"{external_name}_ffn", "2")
        yield from map_norm(f"{internal_name}.feed_forward", f"{external_name}_ffn_ffn", pre)
        if config.final_norm and not index:
            yield from map_norm(stack, f"{_get_stack_name(config, stack)}_top", "")
    yield from _map_embeddings(config, "encoder_Wemb", "decoder_Wemb", "decoder_ff_logit_out_Wt")


def map_recurrent_weights(config: RecurrentConfig, dialect: Dialect) -> Iterator[WeightMapping]:
    """Yield the mapping of each RNN weight."""
    is_s2s = dialect == "s2s"
    for cell in config.iter_cells():
        yield from _map_cell_weights(config, cell, dialect)
    for index in range(len(config.encoders)):
        source_suffix = str(index) if config.sources > 1 else ""
        start = "decoder_ff_state" if is_s2s else "ff_state"
        yield from _map_dense(
            config, format_indexed_name("decoder.start", index), f"{start}_{{}}{source_suffix}"
        )
        internal_name = format_indexed_name("decoder.attention", index)
        external_name = f"decoder_att{index + 1}" if config.sources > 1 else "decoder"
        yield _map_transposed(f"{internal_name}.vector", f"{external_name}_U_att")
        yield _map_transposed(
            f"{internal_name}.key.{_get_bias_name(config)}",
            f"{external_name}_b_att",
        )
        for gamma, (name, matrix) in enumerate((("key", "Wc_att"), ("query", "W_comb_att")), 1):
            yield _map_transposed(f"{internal_name}.{name}.weight", f"{external_name}_{matrix}")
            if config.norm == "layer":
                yield _map_transposed(
                    f"{internal_name}.{name}.norm.weight", f"{external_name}_att_gamma{gamma}"
                )
            elif config.norm != "none":
                yield from _map_nematus_norm(f"{internal_name}.{name}", f"{external_name}_{matrix}")
    readout_names = {"previous": "prev", "state": "lstm", "context": "ctx"}
    for index, (name, part) in enumerate(
        list(readout_names.items())[: 3 if config.encoders else 2]
    ):
        pattern = f"decoder_ff_logit_l1_{{}}{index}" if is_s2s else f"ff_logit_{part}_{{}}"
        gamma_name = f"{'decoder_' if is_s2s else ''}ff_logit_l1_gamma{index}"
        yield from _map_dense(config, f"decoder.readout.{name}", pattern, gamma_name)
    for index in range(len(config.factor_widths)):
        yield WeightMapping(f"encoder.factor{index + 1}", [f"Wemb{index + 1}"])
    if is_s2s:
        yield from _map_embeddings(config, "encoder_Wemb", "decoder_Wemb", "decoder_ff_logit_l2_Wt")
    else:
        yield from _map_embeddings(config, "Wemb", "Wemb_dec", "ff_logit_W")


def _map_dense(
    config: RecurrentConfig, internal_name: str, pattern: str, gamma: str = ""
) -> Iterator[WeightMapping]:
    yield _map_transposed(f"{internal_name}.weight", pattern.format("W"))
    yield _map_transposed(f"{internal_name}.{_get_bias_name(config)}", pattern.format("b"))
    if config.norm == "layer":
        yield _map_transposed(f"{internal_name}.norm.weight", gamma or pattern.format("gamma"))
    elif config.norm != "none":
        yield _map_transposed(f"{internal_name}.norm.weight", pattern.format("ln_s"))
        yield _map_transposed(f"{internal_name}.norm.bias", pattern.format("ln_b"))


def _map_nematus_norm(internal_name: str, matrix: str) -> Iterator[WeightMapping]:
    yield _map_transposed(f"{internal_name}.norm.weight", f"{matrix}_lns")
    yield _map_transposed(f"{internal_name}.norm.bias", f"{matrix}_lnb")


def _map_cell_weights(
    config: RecurrentConfig, cell: Cell, dialect: Dialect
) -> Iterator[WeightMapping]:
    """An x marks a GRU's candidate, and its absence the gates."""

    def map_gates(internal_name: str, letter: str) -> WeightMapping:
        if config.cell == "lstm":
            return _map_transposed(internal_name, _get_cell_name(config, cell, dialect, letter))
        names = [_get_cell_name(config, cell, dialect, letter + x) for x in ("", "x")]
        return WeightMapping(internal_name, names, True, config.gate_sizes)

    biased_side = "state" if cell.conditional else "input"
    is_normalized = config.norm == "layer" and (cell.conditional or bool(cell.input_size))
    yield map_gates(f"{cell.name}.{biased_side}.{'norm.bias' if is_normalized else 'bias'}", "b")
    linear_layers = [("state", "U", "gamma2")]
    if cell.input_size:
        linear_layers.append(("input", "W", "gamma1"))
    for side, letter, gamma in linear_layers:
        internal_name = f"{cell.name}.{side}"
        matrices = map_gates(f"{internal_name}.weight", letter)
        yield matrices
        if config.norm == "layer":
            yield _map_transposed(
                f"{internal_name}.norm.weight", _get_cell_name(config, cell, dialect, gamma)
            )
        elif config.norm != "none":
            for part, matrix in zip(("gates", "candidate"), matrices.external_names, strict=True):
                yield from _map_nematus_norm(f"{internal_name}.{part}", matrix)


def _get_cell_name(config: RecurrentConfig, cell: Cell, dialect: Dialect, part: str) -> str:
    """Return the external name of a cell's tensor, such as `decoder_Wx` for the `part` Wx."""
    stack, *directions, layer_text, depth_text = cell.name.split(".")
    direction = directions[0] if directions else ""
    layer = int(layer_text)
    depth = int(depth_text)
    is_amun_norm = stack == "decoder" and part.startswith("gamma")
    if dialect == "s2s" or (dialect == "marian-nematus" and layer) or is_amun_norm:
        name = (
            _get_stack_name(config, stack)
            + {"forward": "_bi", "backward": "_bi_r", "": ""}[direction]
        )
        if layer:
            name += f"_l{layer + 1}"
        if layer or depth or not direction:
            name += f"_cell{depth + 1}"
        return f"{name}_{part}"
    name = stack
    if direction and config.runs_backwards(direction, layer):
        name += "_r"
    if layer:
        name += f"_{layer + 1}"
    if cell.conditional:
        part = {"W": "Wc", "Wx": "Wcx"}.get(part, f"{part}_nl")
        depth -= 1
    return f"{name}_{part}_drt_{depth}" if depth else f"{name}_{part}"


def _get_bias_name(config: RecurrentConfig) -> str:
    """Marian's layer norm takes over the bias of the linear layer before it."""
    return "norm.bias" if config.norm == "layer" else "bias"
