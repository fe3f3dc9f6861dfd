"""Runs optimizers that need whole tensors, such as Muon and Adafactor, and several optimizers as one.

Each such tensor has one owner. For a step its shards and their gradients go to the owner in an all-to-all, the owner
runs the user's unmodified optimizer on them, and a second all-to-all returns the new weights to every holder.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise._compat import tree_map_only
from rankwise.distributed.group import Group
from rankwise.parallel.data.weights import Slice
from rankwise.shards import Box, Shard, whole_box, within

_BATCH_ELEMENTS_A_RANK = 1 << 23  # bounds the buffers of an all-to-all


class Holder(NamedTuple):
    """The boxes of a whole tensor that one rank holds, and those that no other tensor-parallel rank counts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    held: list[Box]
    owned: list[Box]

    @classmethod
    def of(cls, local: Slice, shard: Shard) -> "Holder":
        held, owned = ([box for box, _ in shard.boxes(local.tensor.data, local.start, only)] for only in (False, True))
        return cls(shard.shape, local.tensor.dtype, held, owned)


class OwnerExchange:
    """Moves the tensors that `holders` names, a mapping for each rank of `group`, to and from their owners."""

    def __init__(
        self, group: Group, holders: Sequence[Mapping[str, Holder]], local: Mapping[str, tuple[Slice, Shard]]
    ) -> None:
        self._group, self._local = group, local
        self._holders: dict[str, dict[int, Holder]] = defaultdict(dict)
        for rank, of_rank in enumerate(holders):
            for name, holder in of_rank.items():
                self._holders[name][rank] = holder
        self._tensors = {name: next(iter(ranks.values())) for name, ranks in self._holders.items()}
        self._owners = _balanced_owners({name: each.shape for name, each in self._tensors.items()}, self._holders)
        self._sources = {name: _sources(ranks, self._owners[name]) for name, ranks in self._holders.items()}
        self.owned = {name: each.shape for name, each in self._tensors.items() if self._owners[name] == group.rank}
        self._moving: list[str] = []
        self.names = {each.tensor: name for name, (each, _) in local.items()}

    def gather(self) -> dict[str, Tensor]:
        """Collective: the whole tensors that this rank owns, with their gradients. Those without may be left out."""
        tensors = {name: each.tensor for name, (each, _) in self._local.items()}
        has_gradient = {name: name in tensors and tensors[name].grad is not None for name in self._tensors}
        if self._group.device.type == "cpu":
            counts = self._group.all_reduce_ints(list(has_gradient.values()))
            has_gradient = {name: count > 0 for name, count in zip(self._tensors, counts, strict=True)}
            self._moving = [name for name in self._tensors if has_gradient[name]]
        else:  # all move, so that no host has to ask another. A tensor's holders agree on whether it has a gradient.
            self._moving = list(self._tensors)
        wholes: dict[str, Tensor] = {}
        transfers = _Transfers(self._group)
        for name in self._in_batches(transfers):
            owner, sides = self._owners[name], []
            if (tensor := tensors.get(name)) is not None:
                gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                sides = [self._views(name, values, owned_only=True) for values in (tensor, gradient)]
            if name in self.owned:
                whole = wholes[name] = nn.Parameter(tensors[name].new_empty(self.owned[name]))
                whole.grad = torch.empty_like(whole)
                vars(whole).update(user_attributes(tensors[name]))
            for box, rank in self._sources[name].items():
                if rank == self._group.rank:
                    transfers.send(owner, *(views[box] for views in sides))
                if name in self.owned:
                    transfers.receive(rank, _part(whole, box), _part(whole.grad, box))
        for name in (name for name in wholes if not has_gradient[name]):
            wholes[name].grad = None
        return wholes

    def scatter(self, wholes: Mapping[str, Tensor]) -> None:
        """Collective: write the tensors that `gather` returned to all their holders."""
        transfers = _Transfers(self._group)
        for name in self._in_batches(transfers):
            for rank, holder in self._holders[name].items() if name in wholes else ():
                transfers.send(rank, *(_part(wholes[name], box) for box in holder.held))
            if name in self._local:
                transfers.receive(self._owners[name], *self._views(name, self._local[name][0].tensor).values())

    def _in_batches(self, transfers: "_Transfers") -> Iterator[str]:
        """Yield the names that move, and after each batch of them run the `transfers` that the caller has added."""
        batch: list[Holder] = []
        elements = 0
        for name in self._moving:
            yield name
            batch.append(self._tensors[name])
            elements += math.prod(batch[-1].shape)
            if elements >= _BATCH_ELEMENTS_A_RANK * self._group.size or name == self._moving[-1]:
                transfers.run(dict.fromkeys(each.dtype for each in batch))
                batch, elements = [], 0

    def _views(self, name: str, values: Tensor, owned_only: bool = False) -> dict[Box, Tensor]:
        local, shard = self._local[name]
        return dict(shard.boxes(values.detach(), local.start, owned_only))


def user_attributes(parameter: Tensor) -> dict[str, Any]:
    """Such as `lr_mul`, which an optimizer may read from the tensor that stands in for this parameter."""
    plain = bool | int | float | str | tuple | list
    return {name: value for name, value in vars(parameter).items() if isinstance(value, plain) and name[0] != "_"}


def owner_footprint(sizes: Sequence[int], ranks: int, states: int) -> int:
    """The most bytes that one of `ranks` needs for fp32 tensors of these `sizes`, with so many `states` an element."""
    total, largest = sum(sizes), max(sizes, default=0)
    if ranks == 1:
        return 4 * states * total
    owned = max(total // ranks, largest) + largest // 2  # owners are balanced by work, and not by size
    in_transit = min(total // ranks, _BATCH_ELEMENTS_A_RANK) + largest
    return 4 * ((states + 2) * owned + 4 * in_transit)  # weights and gradients are copied, sent and received


def _balanced_owners(shapes: Mapping[str, tuple[int, ...]], holders: Mapping[str, Iterable[int]]) -> dict[str, int]:
    """The costliest tensor first, each to its least loaded holder. The cost is that of orthogonalising it."""
    work = {name: math.prod(shape) * (min(shape[-2:]) if len(shape) > 1 else 1) for name, shape in shapes.items()}
    load: dict[int, int] = defaultdict(int)
    owners = {}
    for name in sorted(work, key=work.__getitem__, reverse=True):
        owners[name] = min(holders[name], key=load.__getitem__)
        load[owners[name]] += work[name]
    return owners


def _sources(holders: Mapping[int, Holder], owner: int) -> dict[Box, int]:
    """The rank that sends each box. Replicas have the same boxes, and the owner's own need no transfer."""
    return {box: rank for rank in (*holders, owner) for box in holders[rank].owned}


def _part(whole: Any, box: Box) -> Tensor:
    return whole.detach()[within(box, whole_box(whole.shape))]


class _Transfers:
    """Views to send and to fill, which pair up in the order given. Those that stay on this rank are only copied."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sent: list[list[Tensor]] = [[] for _ in range(group.size)]
        self._received: list[list[Tensor]] = [[] for _ in range(group.size)]

    def send(self, rank: int, *views: Tensor) -> None:
        self._sent[rank] += views

    def receive(self, rank: int, *views: Tensor) -> None:
        self._received[rank] += views

    def run(self, dtypes: Iterable[torch.dtype]) -> None:
        group = self._group
        for target, source in zip(self._received[group.rank], self._sent[group.rank], strict=True):
            target.copy_(source)
        self._sent[group.rank], self._received[group.rank] = [], []
        for dtype in dtypes:
            (sent, sent_sizes), (received, sizes) = _of_dtype(self._sent, dtype), _of_dtype(self._received, dtype)
            outgoing = torch.empty(sum(sent_sizes), dtype=dtype, device=group.p2p_device)
            for view, part in _with_parts(sent, outgoing):
                part.copy_(view)
            for view, part in _with_parts(received, group.all_to_all(outgoing, sent_sizes, sizes)):
                view.copy_(part)
        for views in (*self._sent, *self._received):
            views.clear()


def _of_dtype(by_rank: list[list[Tensor]], dtype: torch.dtype) -> tuple[list[Tensor], list[int]]:
    """The views of one dtype, and how many elements each rank has of them."""
    by_rank = [[view for view in views if view.dtype == dtype] for views in by_rank]
    return [view for views in by_rank for view in views], [sum(view.numel() for view in views) for views in by_rank]


def _with_parts(views: list[Tensor], flat: Tensor) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split_with_sizes([view.numel() for view in views])
    return [(view, part.view(view.shape)) for view, part in zip(views, parts, strict=True)]


class CombinedOptimizer(Optimizer):
    """The groups and state of `optimizers` as one optimizer's, keyed by this rank's slices.

    The state of a tensor that `exchange` moves is whole, and only its owner has any.
    """

    def __init__(self, optimizers: Sequence[Optimizer], exchange: OwnerExchange | None) -> None:
        super().__init__([{"params": []}], {})
        self.optimizers, self.exchange = list(optimizers), exchange
        self.param_groups = [group for each in optimizers for group in each.param_groups]
        # Schedulers read these, and assume that every group has each of them.
        shared = set.intersection(*(set(each.defaults) for each in optimizers))
        self.defaults = {key: value for key, value in optimizers[0].defaults.items() if key in shared}
        for number, each in enumerate(optimizers):
            self.state.update({key: value for key, value in each.state.items() if isinstance(key, Tensor)})
            self._keep_shared_state(number, each)
        for tensor, name in exchange.names.items() if exchange else ():
            if exchange and name not in exchange.owned:
                self.state.pop(tensor, None)
        self._is_built = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_is_built"):
            raise NotImplementedError("Groups cannot be added to this optimizer. Make them all in its factory.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the state's dtypes. torch casts them, which optimizers with 8- or 16-bit state override to undo."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for tensor, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    if key != "step":
                        self.state[tensor][key] = tree_map_only(Tensor, partial(Tensor.to, device=tensor.device), value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective."""
        with torch.enable_grad():
            loss = closure() if closure else None
        names = self.exchange.names if self.exchange else {}
        wholes = self.exchange.gather() if self.exchange else {}
        groups = iter(self.param_groups)  # `load_state_dict` replaces them
        for number, optimizer in enumerate(self.optimizers):
            own_groups = [next(groups) for _ in optimizer.param_groups]
            tensors = [tensor for group in own_groups for tensor in group["params"]]
            updated = {tensor: wholes.get(names[tensor]) if tensor in names else tensor for tensor in tensors}
            self._step_on(number, own_groups, {key: value for key, value in updated.items() if value is not None})
        if self.exchange:
            self.exchange.scatter(wholes)
        return loss

    def _step_on(self, number: int, groups: list[dict[str, Any]], updated: dict[Tensor, Tensor]) -> None:
        """Step one optimizer with each of our tensors replaced by its entry in `updated`, or left out."""
        optimizer, prefix = self.optimizers[number], _prefix(number)
        shared = {key.removeprefix(prefix): each for key, each in shared_state(self).items() if key.startswith(prefix)}
        lists: list[dict[str, Any]]
        lists = [{key: group[key] for key in ("params", "param_names") if key in group} for group in groups]
        optimizer.param_groups = groups
        own = {updated[key]: self.state[key] for key in updated if key in self.state}
        optimizer.state = defaultdict(dict, own | shared)
        for group in groups:
            if "param_names" in group:
                group["param_names"] = list(compress(group["param_names"], map(updated.__contains__, group["params"])))
            group["params"] = [updated[tensor] for tensor in group["params"] if tensor in updated]
        try:
            optimizer.step()
        finally:
            for group, ours in zip(groups, lists, strict=True):
                group.update(ours)
            self.state.update({key: state for key, value in updated.items() if (state := optimizer.state.get(value))})
            self._keep_shared_state(number, optimizer)
            optimizer.state = self.state

    def _keep_shared_state(self, number: int, optimizer: Optimizer) -> None:
        state: dict[Any, Any] = self.state
        state.update({_prefix(number) + key: value for key, value in shared_state(optimizer).items()})


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """The entries of its state that belong to no parameter, such as MADGRAD's count of steps."""
    state: dict[Any, Any] = optimizer.state
    return {key: value for key, value in state.items() if isinstance(key, str)}


def _prefix(number: int) -> str:
    """Of that optimizer's `shared_state`. The first has none, so that its checkpoints fit it where it runs alone."""
    return f"{number}/" if number else ""
