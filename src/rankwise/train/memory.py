"""What each rank of a layout would hold, worked out from a model on the meta device, with no processes."""

import math
from collections import Counter
from collections.abc import Set
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from rankwise.distributed.group import Group
from rankwise.distributed.roles import ROLE_AXES, axis_sizes, role_ranks
from rankwise.hf.attention import keeps_documents_apart
from rankwise.hf.attention_masks import RowMetadata, describing
from rankwise.hf.block_pieces import piece_finder
from rankwise.hf.context import split_context
from rankwise.hf.expert_plan import expert_layers
from rankwise.hf.models import HF_LAYERS, NO_CACHE, block_count, embedding_shape, head_shape
from rankwise.hf.optimize import optimize
from rankwise.layout import Layout
from rankwise.ops import patch
from rankwise.ops.cross_entropy import chunks_of
from rankwise.parallel.data.buckets import BUCKET_MB, plan_buckets
from rankwise.parallel.data.gradients import staging_sizes
from rankwise.parallel.data.parameters import classify_parameters
from rankwise.parallel.data.weights import is_deduplicated
from rankwise.parallel.data.whole_matrix import owner_footprint
from rankwise.parallel.expert import split_experts
from rankwise.parallel.pipeline import preview
from rankwise.parallel.pipeline.tracing import storages, tracing
from rankwise.parallel.tensor import split_model
from rankwise.schedules import Schedule
from rankwise.train.settings import Settings, complete_plan

_PROBE_LENGTHS = (2, 4, 6)
_KERNEL_PROBE_ELEMENTS = 1 << 15  # hidden states large enough for the kernels to take them
_SHORTEST_PROBE, _LONGEST_PROBE = 8, 64
_TOKENS_FOR_FULL_CHUNKS = 1 << 24  # More tokens only make a longer list of the same chunks.
_KEPT_FOR_W = 0.7  # of a recomputed block's activations, while its weight gradients wait
# Both as measured on CPU ranks by benchmarks/dry_run.py.
_WORKSPACE_BYTES = 30 << 20
_ALLOCATOR_SLACK = 0.2
# Allowances, which no GPU has confirmed.
_CUDA_CONTEXT_BYTES = 700 << 20
_COMMUNICATOR_BYTES = 400 << 20


@dataclass(frozen=True)
class RankMemory:
    """The bytes of one pipeline position, on its first tp and ep rank, which holds the most."""

    blocks: list[range]
    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int
    """Libraries' workspaces, allocator fragmentation, and on a GPU the CUDA context and NCCL's buffers."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.overhead


def estimate(
    model: Any,
    layout: Layout,
    settings: Settings,
    *,
    sequences: int,
    length: int,
    schedule: str | Schedule = "auto",
    optimizer_states: int = 2,
    muon_weights: Set[nn.Parameter] = frozenset(),
    is_one_host: bool = False,
    shares_host: bool = False,
    device: str = "cpu",
) -> list[RankMemory]:
    """For a global batch of `sequences`. Splits `model`.

    `is_one_host`: all ranks are on one host's CPUs. `shares_host`: the dp ranks share memory there.
    """
    settings.check()
    tp, cp, ep, dp, pp = itemgetter("tp", "cp", "ep", "dp", "pp")(axis_sizes(layout))
    plan = complete_plan(model, None, tp, pp, settings.recompute)
    experts = expert_layers(model, ep)
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    whole = {name: each.numel() for name, each in trained if each in muon_weights}
    if device == "cpu":
        optimize(model)
    # An upper bound: if any module needs whole rows, all count as if they did.
    is_split = cp > 1 and not split_context(optimize(model), plan.blocks, Group.dry_run(0, cp)).gathered
    split_model(model, plan, Group.dry_run(0, tp), HF_LAYERS)
    blocks = list(model.get_submodule(plan.blocks)) if plan.blocks is not None else []

    dtype = settings.compute_dtype or torch.float32
    rows = math.ceil(sequences / (ep * dp) / settings.microbatches) / (cp if is_split else 1)
    block, boundary = (rows * size for size in _bytes_per_sequence(model, blocks, length, dtype, device))
    # After the activations are measured: under even routing, a rank's experts get as many tokens as it sends.
    group_sizes = dict.fromkeys(split_experts(model, experts, Group.dry_run(0, ep), [0] * ep), cp * dp)
    replicas = cp * ep * dp
    vocabulary, width = head_shape(model)
    tokens = min(math.ceil(rows * length), _TOKENS_FOR_FULL_CHUNKS)
    logits = chunks_of(tokens, vocabulary, width, dtype.itemsize, cp)[0].stop * vocabulary * dtype.itemsize

    w_memory = _KEPT_FOR_W * block / boundary if settings.recompute and boundary else 1
    find_pieces = piece_finder(tp, cp, settings.recompute, is_one_host)
    parts = preview(model, plan, pp, schedule, settings.microbatches, None, w_memory, HF_LAYERS, find_pieces)

    libraries = _WORKSPACE_BYTES
    if device == "cuda":
        members = {role: role_ranks(layout, role) for role in ROLE_AXES}
        # Roles with the same ranks share a group, but for the experts'.
        groups = {role if role == "expert" else str(ranks) for role, ranks in members.items() if len(ranks[0]) > 1}
        world = {str([list(range(layout.world_size))])} if layout.world_size > 1 else set()
        libraries += _CUDA_CONTEXT_BYTES + _COMMUNICATOR_BYTES * len(groups | world)

    found = []
    for part in parts:
        held = [blocks[number] for stage in part.blocks for number in stage]
        weights, gradients = _weights_and_gradients(
            model, part.parameters, held, settings, replicas, group_sizes, shares_host
        )
        elements = sum(
            model.get_parameter(name).numel() / (group_sizes.get(name, replicas) if settings.zero else 1)
            for name in part.parameters
            if model.get_parameter(name).requires_grad and name not in whole
        )
        owned = owner_footprint([whole[name] for name in part.parameters if name in whole], tp * replicas, states=1)
        kept = len(held) * part.live_microbatches * (boundary if settings.recompute else block)
        # A block's backward works on gradients the size of its activations, which recomputing also brings back.
        working = block * (1.5 if settings.recompute else 0.5) if held else 0
        activations = kept + working + part.live_heads * (logits + 3 * boundary)
        # On the CPU, activations that are freed to be recomputed fragment the heap too.
        allocated = max(activations, len(held) * block) if shares_host else activations
        sizes = 4 * optimizer_states * elements + owned, activations, libraries + _ALLOCATOR_SLACK * allocated
        found.append(RankMemory(part.blocks, weights, gradients, *map(int, sizes)))
    return found


def _weights_and_gradients(
    model: nn.Module,
    names: list[str],
    blocks: list[nn.Module],
    settings: Settings,
    replicas: int,
    group_sizes: dict[str, int],
    shares_host: bool,
) -> tuple[int, int]:
    """A `ZeroEngine`'s peak bytes, with masters, gathers and staging. `group_sizes` are its `reduce_groups`' sizes."""
    zero, compute_dtype = settings.zero if replicas > 1 else 0, settings.compute_dtype
    sizes = list(dict.fromkeys([replicas, *group_sizes.values()]))
    numbers = {name: sizes.index(size) for name, size in group_sizes.items()}
    slice_counts = [size if zero else 1 for size in sizes]
    found = classify_parameters(model, [names], blocks if zero == 3 else (), compute_dtype, HF_LAYERS, numbers)
    buckets = plan_buckets(found, BUCKET_MB, slice_counts)
    sliced = {bucket: bucket.numel // slice_counts[bucket.kind.group] for bucket in buckets}
    by_block: Counter[int | None] = Counter()
    for bucket in buckets:
        by_block[bucket.kind.block] += bucket.numel * bucket.kind.dtype.itemsize
    weights = sum(sliced[bucket] * bucket.kind.dtype.itemsize for bucket in buckets) if zero == 3 else by_block.total()
    weights += sum(sliced[bucket] * bucket.kind.master_dtype.itemsize for bucket in buckets if bucket.kind.has_master)
    for bucket in buckets if shares_host else ():
        if is_deduplicated(bucket, size := sizes[bucket.kind.group], zero):
            weights -= bucket.numel * bucket.kind.dtype.itemsize * (size - 1) // size
    if zero == 3 and not shares_host:  # what lies outside the blocks, the running block and the next
        weights += by_block.pop(None, 0) + sum(nbytes for _, nbytes in by_block.most_common(2))
    trained = [bucket for bucket in buckets if bucket.kind.trainable]
    if zero < 2:
        return weights, sum(bucket.nbytes for bucket in trained)
    gradients = sum(sliced[bucket] * bucket.kind.master_dtype.itemsize for bucket in trained)
    staged = [bucket for bucket in trained if slice_counts[bucket.kind.group] > 1]
    return weights, gradients + sum(staging_sizes(staged))


def lower_bound(model: Any, settings: Settings, tokens: int, optimizer_states: int) -> int:
    """Bytes that all ranks together need at any layout, with `tokens` in their microbatches. Does not run the model."""
    parameters = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - parameters
    blocks = block_count(model)
    dtype = settings.compute_dtype or torch.float32
    hidden_states = tokens * embedding_shape(model)[1] * dtype.itemsize
    # A block keeps its input, and without recomputing at least its queries, keys and values too.
    activations = hidden_states * blocks * (1 if settings.recompute else 4)
    return dtype.itemsize * frozen + 4 * parameters * (1 + optimizer_states) + max(4 * parameters, activations)


def upper_bound(model: Any, sequences: int, length: int) -> int:
    """Well above what one rank of the usual models needs for that many `sequences`. Does not run the model."""
    weights = sum(weight.numel() * (28 if weight.requires_grad else 8) for weight in model.parameters())
    matrices = (weight.shape for weight in model.parameters() if weight.dim() > 1)
    # A few copies of each layer's input and output, and attention scores in case they are kept.
    a_token = 16 * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in matrices)
    a_token += block_count(model) * length * embedding_shape(model)[1] // 2
    return weights + sequences * length * a_token + _WORKSPACE_BYTES


class _CudaAttention(TorchFunctionMode):
    """No fused CUDA kernel takes grouped heads in fp32, so torch keeps every score there. This makes the CPU do so."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is nn.functional.scaled_dot_product_attention and len(args) > 1
        is_unfused = is_attention and args[0].itemsize > 2 and args[0].shape[-3] != args[1].shape[-3]
        with sdpa_kernel(SDPBackend.MATH) if is_unfused else nullcontext():
            return func(*args, **(kwargs or {}))


def _bytes_per_sequence(
    model: nn.Module, blocks: list[nn.Module], length: int, dtype: torch.dtype, device: str
) -> tuple[float, float]:
    """What the first block keeps for backward, and its input."""
    if not blocks:
        return 0, 0
    later = {parameter for block in blocks[1:] for parameter in block.parameters()} - set(blocks[0].parameters())
    # numpy's zeros are untouched pages, which take no memory even when read.
    tensors = {
        name: _lazy_zeros(tensor, dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_meta and tensor not in later
    }
    run = partial(_run_first_block, model, blocks[0], tensors)
    if device == "cpu" and keeps_documents_apart(model):  # Our attention is linear in the tokens, as all else is.
        tokens = math.ceil(_KERNEL_PROBE_ELEMENTS / embedding_shape(model)[1])
        probe = min(max(tokens, _SHORTEST_PROBE), _LONGEST_PROBE, length)
        rows = math.ceil(tokens / probe)
        with describing(RowMetadata(torch.arange(probe)[None])):  # or rows so short would get torch's
            once, twice = (np.array(run(count, probe)) for count in (rows, 2 * rows))
        kept, boundary = (twice - once) * length / (rows * probe)
        return float(kept), float(boundary)
    # Any other is at most quadratic. Tracing turns the kernels off, since one that began midway would spoil the fit.
    with tracing(lambda *_: None), _CudaAttention() if device == "cuda" else nullcontext():
        measured = np.array([run(1, probe) for probe in _PROBE_LENGTHS])
    kept, boundary = (float(np.polyval(np.polyfit(_PROBE_LENGTHS, sizes, 2), length)) for sizes in measured.T)
    return kept, boundary


def _lazy_zeros(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = torch.from_numpy(np.zeros(tensor.numel() * dtype.itemsize, np.uint8))
    return zeros.view(dtype).view(tensor.shape).requires_grad_(tensor.requires_grad)


def _run_first_block(
    model: nn.Module, block: nn.Module, tensors: dict[str, Tensor], rows: int, length: int
) -> tuple[int, int]:
    """The bytes that the block saves for backward, and those of its output."""
    sizes: list[tuple[int, int]] = []
    saved: list[Tensor] = []

    def save(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    def measure(module: nn.Module, call: patch.Forward, /, *args: Any, **kwargs: Any) -> NoReturn:
        for hidden in args[:1]:
            hidden.requires_grad_()  # as in every later block, even where the embedding is frozen
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            output = call(*args, **kwargs)
        kept = set(storages(saved)) - set(storages([*model.parameters(), *model.buffers()]))
        hidden = output if isinstance(output, Tensor) else output[0]
        sizes.append((sum(storage.nbytes() for storage in kept), hidden.nbytes))
        raise patch.StopForward

    ids = torch.ones((rows, length), dtype=torch.long)
    with patch.intercepted([block], measure):
        torch.func.functional_call(model, tensors, (), {"input_ids": ids, **NO_CACHE})
    return sizes[0]
