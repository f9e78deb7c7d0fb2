"""An inference session on the reference ops, for any floating-point type and any device."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from tulkur.ops.interface import (
    AttentionMetadata,
    Floats,
    ForwardFn,
    Ints,
    OutputProjection,
    ShortlistBatch,
    Tokens,
)
from tulkur.ops.memory import is_out_of_memory
from tulkur.ops.parameters import NORM_ROLES, ParameterSpec, infer_role
from tulkur.ops.reference.cache_view import Cache, ReferenceView
from tulkur.ops.reference.ops import ReferenceOps, compute_logits


def move_weights_to_device(
    weights: Mapping[str, Floats],
    device: str,
    precision: str,
    specs: Mapping[str, ParameterSpec] | None = None,
) -> dict[str, Tensor]:
    """Return `weights` as tensors on `device`, in the data type named `precision`.

    Normalization weights stay in float32, like the residual stream that they read. T5's residual
    updates exceed the range of float16, so in float16 each `residual_linear` layer gets an extra
    entry `NAME.max_row_norm`, the largest L2 norm of its rows.

    Args:
        specs: From `NetworkConfig.get_parameter_specs`. Without it, names imply the roles.
    """
    dtype = getattr(torch, precision)
    tensors = {}
    for name, array in weights.items():
        role = specs[name].role if specs else infer_role(name)
        weight = torch.from_numpy(array)
        weight_dtype = torch.float32 if role in NORM_ROLES else dtype
        tensors[name] = weight.to(device, weight_dtype).contiguous()
        if dtype == torch.float16 and role == "residual_linear":
            max_row_norm = weight.norm(dim=1).max().clamp(min=1)
            tensors[f"{name.removesuffix('.weight')}.max_row_norm"] = max_row_norm.to(device)
    return tensors


@contextmanager
def inference_context(device: torch.device) -> Iterator[None]:
    """Disable gradients, select `device`, and raise `MemoryError` if it runs out of memory."""
    device_context = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with torch.inference_mode(), device_context:
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        raise


def with_inference_context[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method of a session to run in the `inference_context` of its device."""

    @wraps(method)
    def wrapper(session: ReferenceSession, *arguments: Any) -> Any:
        with inference_context(session.device):
            return method(session, *arguments)

    return cast(Method, wrapper)


def run_pass(
    forward: ForwardFn, ops: ReferenceOps, views: Sequence[ReferenceView], attention: Floats | None
) -> Tensor:
    """Return the hidden states of `forward`, and copy its alignment weights to `attention`."""
    *sources, target = views
    if attention is not None:
        sources[0].need_weights = True
    hidden = forward(ops, sources, target)
    if attention is not None:
        weights = sources[0].weights
        if weights is not None:
            attention[:] = weights[:, : attention.shape[1]].float().cpu().numpy()
    return hidden


class ReferenceSession:
    """Implements `Session` in eager PyTorch, on the device of `weights`."""

    SCORING_BLOCK_ROWS = 256  # bounds the memory of the logits in `token_scores`

    def __init__(self, weights: Mapping[str, Tensor], head: OutputProjection) -> None:
        self.weights = weights
        self.head = head
        self.device = weights[head.table].device
        self.caches = defaultdict[int, Cache](dict)  # for each source, then for the target
        self.slots: Sequence[int] = ()  # the slot count of each cache

    def reserve(self, slot_counts: Sequence[int]) -> None:
        """Set the sizes to which the caches grow when written. All zeros frees the caches."""
        self.slots = slot_counts
        if not any(slot_counts):
            self.caches.clear()

    @with_inference_context
    def run(
        self,
        forward: ForwardFn,
        tokens: Tokens,
        metadata: Sequence[AttentionMetadata],
        attention: Floats | None = None,
    ) -> Tensor:
        """Run `forward` on `tokens`, and return the hidden states [rows, width]."""
        views = [
            ReferenceView(entry, self.caches[index], self.device, self.slots[index])
            for index, entry in enumerate(metadata)
        ]
        return run_pass(forward, ReferenceOps(self.weights, tokens), views, attention)

    @with_inference_context
    def read_encoder_states(self, name: str, slot_count: int) -> Floats:
        """Return a copy [slot_count, width] of the first source's cached encoder states `name`."""
        return self.caches[0][name][:slot_count].to("cpu", torch.float32, copy=True).numpy()

    @with_inference_context
    def top_k(
        self, hidden: Tensor, k: int, suppressed_ids: Ints, may_screen: bool = False
    ) -> tuple[Ints, Floats]:
        """Return the best ids outside `suppressed_ids`, and their log-probabilities [rows, k]."""
        scores = self._compute_log_softmax(hidden)
        scores.index_fill_(1, self._upload_indices(suppressed_ids), -torch.inf)
        best_scores, ids = scores.topk(min(k, scores.shape[1]))
        return ids.int().cpu().numpy(), best_scores.cpu().numpy()

    @with_inference_context
    def log_probabilities(self, hidden: Tensor) -> Floats:
        """Return the log-probabilities [rows, vocabulary]."""
        return self._compute_log_softmax(hidden).cpu().numpy()

    @with_inference_context
    def token_scores(self, hidden: Tensor, token_ids: Ints) -> Floats:
        """Return the log-probability [rows] of each row's token in `token_ids`."""
        hidden_blocks = hidden.split(self.SCORING_BLOCK_ROWS)
        id_blocks = self._upload_indices(token_ids)[:, None].split(self.SCORING_BLOCK_ROWS)
        scores = list(map(self._score_block, hidden_blocks, id_blocks, strict=True))
        return torch.cat(scores)[:, 0].cpu().numpy()

    def _score_block(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """Return the log-probabilities [rows, 1] of `token_ids` [rows, 1]."""
        return self._compute_log_softmax(hidden).gather(1, token_ids)

    @with_inference_context
    def score_shortlist(self, hidden: Tensor, shortlists: ShortlistBatch) -> Floats:
        """Return log-probabilities [rows, maximum count] within each shortlist, padded by -inf."""
        list_indices, ids, counts = map(self._upload_indices, shortlists)
        unique_ids, columns = ids[list_indices].unique(return_inverse=True)
        weight_names = filter(None, (self.head.table, self.head.bias))
        head_weights = {name: self.weights[name][unique_ids] for name in weight_names}
        logits = compute_logits(head_weights, self.head, hidden).gather(1, columns)
        is_padding = torch.arange(ids.shape[1], device=self.device) >= counts[list_indices, None]
        return logits.masked_fill_(is_padding, -torch.inf).log_softmax(-1).cpu().numpy()

    def _compute_log_softmax(self, hidden: Tensor) -> Tensor:
        return compute_logits(self.weights, self.head, hidden).log_softmax(-1)

    def _upload_indices(self, indices: Ints) -> Tensor:
        return torch.from_numpy(indices).long().to(self.device)
