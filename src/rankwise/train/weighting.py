"""The scale of each microbatch in each mean of the loss: its count over the global batch's.

Backward needs the scales before later microbatches have run. So they are predicted from a size of the batch, such as
its number of labels, and checked afterwards against the counts that the loss really used.
"""

from enum import IntEnum
from typing import NoReturn

import torch
from torch import Tensor

from rankwise.errors import InputError
from rankwise.ops.cross_entropy import IGNORED
from rankwise.train.loss_terms import Term, TermKind, Terms
from rankwise.train.model_call import Batch

MAX_MEANS = 32


class Divisor(IntEnum):
    """What a mean over a microbatch may be over."""

    TARGETS = 0
    LABELLED_ROWS = 1
    """The rows, or 0 if the microbatch has no target."""
    ROWS = 2
    LABELS = 3
    SHIFTED_LABELS = 4
    POSITIONS = 5
    SHIFTED_POSITIONS = 6
    UNMASKED = 7
    ONE = 8


class Observed(IntEnum):
    """The columns of what a microbatch's loss was made of. Each mean's count follows them."""

    MEANS = 0
    UNKNOWN = 1
    OTHER = 2
    STALE = 3
    """Whether it needed the whole batch's expert load, and did not have it."""


def sizes_of(batch: Batch, rows: int, is_causal: bool, device: torch.device) -> Tensor:
    """A number for each `Divisor`."""
    labels, shifted, ids, mask = (batch.get(key) for key in ("labels", "shift_labels", "input_ids", "attention_mask"))
    sizes: dict[Divisor, Tensor | int] = dict.fromkeys(Divisor, rows)
    sizes[Divisor.ONE] = 1
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        counted = labels != IGNORED
        sizes[Divisor.LABELS] = counted.sum()
        sizes[Divisor.SHIFTED_LABELS] = (counted[:, 1:] if counted.dim() > 1 else counted).sum()
    if isinstance(shifted, Tensor):
        sizes[Divisor.SHIFTED_LABELS] = (shifted != IGNORED).sum()
    if isinstance(ids, Tensor):
        sizes[Divisor.POSITIONS], sizes[Divisor.SHIFTED_POSITIONS] = ids.numel(), ids.numel() - rows
    if isinstance(mask, Tensor) and mask.dim() == 2:
        sizes[Divisor.UNMASKED] = mask.count_nonzero()
    sizes[Divisor.TARGETS] = sizes[Divisor.SHIFTED_LABELS if is_causal else Divisor.LABELS]
    sizes[Divisor.LABELLED_ROWS] = rows * (sizes[Divisor.TARGETS] > 0)
    return torch.stack([number(size, device) for size in sizes.values()]) * (rows > 0)


def number(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, torch.float64)
    return torch.full((), float(value), dtype=torch.float64, device=device)


def _fractions(table: Tensor) -> Tensor:
    total = table.sum(0)
    return table / total.where(total != 0, 1)


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two ways of counting give each microbatch the same scale."""
    return torch.allclose(_fractions(first), _fractions(second), rtol=1e-6, atol=1e-7)


class LossScales:
    """The scales of one global batch's losses.

    Tables have a row for each microbatch of each dp rank, found by its `index`.

    Args:
        sizes: each microbatch's `Divisor`s.
        counts: what each mean of the loss is taken to be over.
        fixed: whether the first of `counts` is for the whole loss, whatever that is made of.
    """

    def __init__(self, sizes: Tensor, counts: Tensor, fixed: bool, is_plan_loss: bool) -> None:
        self.sizes, self.counts, self.fixed, self._is_plan_loss = sizes, counts, fixed, is_plan_loss
        self.observed = sizes.new_zeros((len(sizes), len(Observed) + MAX_MEANS))
        self._by_size, self._by_mean = _fractions(sizes), _fractions(counts)

    def of(self, index: int, terms: Terms) -> list[Tensor]:
        """The scale of each term of a microbatch's loss. Notes their counts in `observed`."""
        observed, is_real, scales, means = self.observed[index], self.sizes[index, Divisor.ONE], [], 0
        for term in terms:
            if term.kind is TermKind.SHARE or (term.kind is TermKind.LOSS_SUM and not self._is_plan_loss):
                scale, observed[Observed.OTHER] = is_real, is_real
            elif self.fixed:
                scale = self._by_mean[index, 0] * (term.count != 0)
            elif term.kind is TermKind.CONSTANT:
                scale = self._by_size[index, Divisor.ROWS]
            elif term.kind is TermKind.ROW_MEAN:
                scale, observed[Observed.OTHER] = self._by_size[index, Divisor.ROWS], is_real
            elif term.kind in (TermKind.MEAN, TermKind.RATIO) and means < MAX_MEANS:
                scale, observed[len(Observed) + means] = (
                    self._by_mean[index, means],
                    self._count(index, term) * is_real,
                )
                means += 1
            else:
                scale = self._by_size[index, Divisor.LABELLED_ROWS]
                observed[Observed.UNKNOWN] = self.sizes[index, Divisor.TARGETS]
            scales.append(scale)
        observed[Observed.MEANS].fill_(means)  # an assignment would copy from the host, and wait for a GPU
        return scales

    def of_targets(self, index: int) -> Tensor:
        """The scale of a mean over the targets."""
        return self._by_mean[index, 0] if self.fixed else self._by_size[index, Divisor.TARGETS]

    def _count(self, index: int, term: Term) -> Tensor:
        count = number(term.count, self.sizes.device)
        if term.kind is TermKind.RATIO:  # a divisor that was clamped to avoid 0 / 0
            count = count.where((self.sizes[index, Divisor.TARGETS] > 0) | (count > 1), 0)
        return count


def observed_counts(observed: Tensor, sizes: Tensor, is_plan_loss: bool) -> Tensor:
    """Each mean's counts, from all ranks' `LossScales.observed`. Refuses a loss that they do not weight rightly."""
    counts, rows, targets = observed[:, len(Observed) :], sizes[:, Divisor.ROWS], sizes[:, Divisor.TARGETS]
    means = observed[(targets > 0) | counts.any(1), Observed.MEANS].unique()
    if len(means) > 1 and not is_plan_loss:
        _refuse(f"The loss is a sum of {means[0]:g} means in one microbatch and of {means[-1]:g} in another")
    if observed[:, Observed.UNKNOWN].any() and not agree(targets, sizes[:, Divisor.LABELLED_ROWS]):
        _refuse(f"Microbatches hold {_list(rows)} rows and {_list(targets)} labels, and the loss may be over either")
    counts = counts[:, : int(max(means, default=0))]
    for count in counts.T if is_plan_loss else ():
        if not (agree(count, rows * (count != 0)) or agree(count, (count != 0).double())):
            _refuse(f"Microbatches hold {_list(rows)} rows, but Plan.loss is a mean over {_list(count)} things")
    return counts if len(means) < 2 else sizes[:, [Divisor.LABELLED_ROWS] * counts.shape[1]]


def common_counts(observed: Tensor, counts: Tensor, sizes: Tensor, default: Divisor) -> Tensor | None:
    """Counts that weight all terms of the loss rightly, if there are such."""
    if observed[:, Observed.UNKNOWN].any() or not counts.shape[1]:
        counts = torch.cat([counts, sizes[:, default, None]], 1)
    return None if observed[:, Observed.OTHER].any() or not agree(counts, counts[:, :1]) else counts[:, :1]


def _list(numbers: Tensor) -> str:
    return ", ".join(f"{each:g}" for each in numbers[:8].tolist()) + (", ..." if len(numbers) > 8 else "")


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"{reason}, so nothing was updated. Say how many things the loss is a mean over, as in "
        'Plan(count=lambda microbatch: (microbatch["labels"] != -100).sum()).'
    )


class CountPredictor:
    """Remembers, for each mean of the loss, the sizes that its count has been proportional to."""

    def __init__(self, default: Divisor) -> None:
        self._default = default
        self._candidates: list[list[Divisor]] = []
        self._exact: list[Divisor] | None = None
        self._needs_load = False

    @property
    def needs_forward(self) -> bool:
        """Whether only a forward pass can tell the scales."""
        return self._needs_load or not all(self._candidates)

    def predict(self, sizes: Tensor) -> Tensor:
        chosen = [candidates[0] if candidates else self._default for candidates in self._candidates]
        return torch.stack([sizes[:, size] for size in chosen + [self._default] * (MAX_MEANS - len(chosen))], 1)

    def certain(self, sizes: Tensor) -> Tensor | None:
        """The counts, if they need no check: the loss has always been one mean, over exactly one of the sizes."""
        exact = self._exact
        if exact and all(agree(sizes[:, exact[0]], sizes[:, other]) for other in exact[1:]):
            return sizes[:, exact[:1]]
        return None

    def learn(self, observed: Tensor, counts: Tensor, sizes: Tensor) -> None:
        self._needs_load |= bool(observed[:, Observed.STALE].any())
        self._candidates += [sorted(Divisor, key=self._default.__ne__) for _ in counts.T[len(self._candidates) :]]
        for candidates, count in zip(self._candidates, counts.T, strict=False):
            # Only the first is tested while it holds, to keep the usual step short.
            while candidates and count.any() and not agree(sizes[:, candidates[0]], count):
                del candidates[0]
        is_one_mean = counts.shape[1] == 1 and not observed[:, Observed.UNKNOWN : len(Observed)].any()
        equal = (sizes == counts).all(0).tolist() if is_one_mean else [False] * len(Divisor)
        self._exact = [size for size in (Divisor if self._exact is None else self._exact) if equal[size]]
