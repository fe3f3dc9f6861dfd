"""Traces the computation of a loss, and finds the means that it is a sum of, with the count that each is over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _compat
from rankwise._compat import tensors_in
from rankwise.parallel.tensor.pending import PendingLoss

_CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
_ELEMENT_LOSSES = frozenset(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
    poisson_nll_loss gaussian_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss""".split()  # noqa: SIM905
)
_ROW_LOSSES = frozenset(
    """cosine_embedding_loss triplet_margin_loss triplet_margin_with_distance_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss""".split()  # noqa: SIM905
)
_LOSSES = _CLASS_LOSSES | _ELEMENT_LOSSES | _ROW_LOSSES | {"ctc_loss"}
_SAME_VALUE = frozenset(
    {"to", "float", "double", "type", "type_as", "clone", "contiguous", "squeeze", "unsqueeze", "view", "reshape"}
    | {"nan_to_num"}
)
_IN_PLACE_OPERATORS = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"})


class TermKind(Enum):
    MEAN = auto()
    """`value` is a mean over `count` things."""
    RATIO = auto()
    """`value` is a sum, which was divided by `count`."""
    ROW_MEAN = auto()
    """A mean, over the rows, of other reductions."""
    LOSS_SUM = auto()
    """A loss function's result with `reduction="sum"`."""
    SUM = auto()
    """Any other sum, whose elements may have been normalised already."""
    SHARE = auto()
    """`value` is already this microbatch's share of the whole batch's term."""
    CONSTANT = auto()
    """The same in every microbatch, as a penalty on the weights is."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Term:
    kind: TermKind
    value: Tensor
    count: Any = 1
    factors: tuple[Any, ...] = ()


Terms = list[Term]


class LossTracer(TorchFunctionMode):
    """Follows each reduction to a scalar through sums and constant multiples. It changes no result.

    Args:
        rows: the microbatch's rows, if dividing several terms by that number makes a mean over samples.
        constant: a divisor that is the whole batch's, and so no count of this microbatch.
    """

    only_observes = True  # so that `is_plain` keeps the fast paths

    def __init__(self, rows: int | None, constant: Any) -> None:
        super().__init__()
        self._rows, self._constant, self._grad_enabled = rows, constant, torch.is_grad_enabled()
        self._terms, self._stacks = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()

    def of(self, scalar: Tensor) -> Terms:
        """The terms that add up to `scalar`."""
        return self._terms.get(scalar) or [
            _term(TermKind.CONSTANT if self._is_constant(scalar) else TermKind.UNKNOWN, scalar)
        ]

    def _is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._constants

    def declare(self, scalar: Tensor, term: Term) -> None:
        self._terms[scalar] = [term]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not args or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        in_place = name in _IN_PLACE_OPERATORS or name == "__setitem__" or (name.endswith("_") and name[-2] != "_")
        name = name.strip("_").removeprefix("i") if name in _IN_PLACE_OPERATORS else name.strip("_")
        # Under another grad mode, or inside an autograd Function, a term would not carry the result's gradient.
        follows = torch.is_grad_enabled() == self._grad_enabled and _compat.is_forward_grad_enabled()
        terms = self._combine(name, args, kwargs) if follows else None
        result = func(*args, **kwargs)
        is_constant = self._note_constant(name, args[0] if in_place else result, (args, kwargs))
        if follows and terms is None and _is_scalar(result) and not is_constant:
            terms = self._reduce(name, result, args, kwargs)
        if follows and name == "stack" and all(_is_scalar(each) and each in self._terms for each in args[0]):
            self._stacks[result] = [term for each in args[0] for term in self._terms[each]]
        if in_place and isinstance(args[0], Tensor):
            self._stacks.pop(args[0], None)
            self._terms.pop(args[0], None)
            if terms:
                self._terms[args[0]] = terms
        if terms and _is_scalar(result) and (result.dtype.is_floating_point or name == "sum"):
            self._terms[result] = terms
        return result

    def _note_constant(self, name: str, written: Any, inputs: Any) -> bool:
        """Whether `written` was made from parameters and scalar constants alone."""
        if not isinstance(written, Tensor):
            return False
        tensors = [] if name.startswith("new_") else tensors_in(inputs)
        if all(map(self._is_constant, tensors)) if tensors else _is_scalar(written):
            self._constants[written] = True
            return True
        self._constants.pop(written, None)
        return False

    def _combine(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Terms | None:
        """The terms of a linear function of scalars."""
        if not _is_scalar(args[0]):
            return None
        if name in _SAME_VALUE or (name in ("mean", "sum") and args[0].dim() == 0):
            return self._terms.get(args[0])
        if name == "neg":
            return _times(self.of(args[0]), -1)
        if len(args) != 2 or kwargs or not (_is_scalar(args[1]) or isinstance(args[1], int | float)):
            return None
        left, right = args
        if name in ("add", "radd", "sub", "rsub"):
            others = self.of(right) if isinstance(right, Tensor) else [_constant(right, left)] if right else []
            return _times(self.of(left), -1 if name == "rsub" else 1) + _times(others, -1 if name == "sub" else 1)
        if name in ("mul", "rmul"):
            if self._is_reduced(right) or (isinstance(right, Tensor) and self._is_constant(left)):
                left, right = right, left
            return None if self._is_reduced(right) else _times(self.of(left), right)
        return self._divide(self.of(left), right) if name in ("div", "truediv", "true_divide") else None

    def _is_reduced(self, value: Any) -> bool:
        terms = self._terms.get(value, ()) if isinstance(value, Tensor) else ()
        return any(term.kind not in (TermKind.UNKNOWN, TermKind.CONSTANT) for term in terms)

    def _divide(self, terms: Terms, divisor: Any) -> Terms | None:
        is_tensor = isinstance(divisor, Tensor)
        if is_tensor and divisor.requires_grad:
            return None if self._is_reduced(divisor) else _times(terms, 1 / divisor)
        if divisor is self._constant:
            return _times(terms, 1 / (divisor + (divisor == 0)))
        count = divisor.reshape(()).clone() if is_tensor else divisor
        divided = []
        for term in terms:
            if term.kind in (TermKind.SUM, TermKind.LOSS_SUM, TermKind.RATIO) or (
                term.kind is TermKind.UNKNOWN and is_tensor
            ):
                term = replace(term, kind=TermKind.RATIO, count=term.count * count)
            else:
                term = replace(term, factors=(*term.factors, 1 / (count + (count == 0))))
            divided.append(term)
        is_plain_ratio = len(terms) == 1 and terms[0].kind in (TermKind.SUM, TermKind.LOSS_SUM)
        if is_tensor or divisor != self._rows or is_plain_ratio or any(term.kind is TermKind.SHARE for term in terms):
            return divided
        return [
            replace(each, kind=TermKind.ROW_MEAN, count=1 if each.kind is TermKind.MEAN else each.count)
            for each in divided
        ]

    def _reduce(self, name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Terms | None:
        if name in ("mean", "sum", "nanmean") and isinstance(source := args[0], Tensor):
            if (stacked := self._stacks.get(source)) and name != "nanmean":
                return stacked if name == "sum" else self._divide(stacked, len(source))
            if name == "sum":
                return [_term(TermKind.SUM, result)]
            return [_term(TermKind.MEAN, result, source.numel() if name == "mean" else (~source.isnan()).sum())]
        if name not in _LOSSES or kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
            return None
        if kwargs.get("reduction") == "sum":
            return [_term(TermKind.LOSS_SUM, result)]
        return [_term(TermKind.MEAN, result, _divisor_of(name, args[0], args[1], kwargs))]


def _divisor_of(name: str, scores: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    """What torch's loss function `name` divides its sum by."""
    if name in _CLASS_LOSSES and target.is_floating_point():
        return target.numel() // target.shape[min(1, target.dim() - 1)]
    if name in _CLASS_LOSSES:
        counted, weight = target != options["ignore_index"], options.get("weight")
        return counted.sum() if weight is None else (weight.detach()[target * counted] * counted).sum()
    if name == "ctc_loss":
        return scores.shape[1] if scores.dim() == 3 else 1
    if name in _ROW_LOSSES or options.get("reduction") == "batchmean":
        return scores.shape[0] if scores.dim() > 1 else 1
    if name in ("mse_loss", "l1_loss") and options.get("weight") is not None:
        return options["weight"].detach().sum()
    return torch.broadcast_shapes(scores.shape, target.shape).numel()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape.numel() == 1


def _term(kind: TermKind, value: Tensor, count: Any = 1) -> Term:
    """With a copy of `value`, which the model may go on to change in place."""
    return Term(kind, value if isinstance(value, PendingLoss) else value.reshape(()).clone(), count)


def _constant(value: float, like: Tensor) -> Term:
    return Term(TermKind.CONSTANT, torch.full((), value, device=like.device))


def _times(terms: Terms, factor: Any) -> Terms:
    if isinstance(factor, Tensor):
        factor = factor.reshape(()).clone()
    elif factor == 1:
        return terms
    return [replace(term, factors=(*term.factors, factor)) for term in terms]


def weighted_sum(terms: Terms, weights: Sequence[Tensor]) -> Tensor:
    """A term of weight 0 adds nothing to the result or to its gradient, even if it is a mean over nothing."""
    parts = []
    for term, weight in zip(terms, weights, strict=True):
        counts, value = weight != 0, term.value
        for factor in term.factors:
            weight = weight * factor
        if term.kind in (TermKind.RATIO, TermKind.ROW_MEAN):
            weight = weight / (term.count + (term.count == 0))
        weight = weight.where(counts, 0)
        if isinstance(value, PendingLoss):
            if len(terms) == 1 and not (value.is_computed or weight.requires_grad):
                return value.scaled(weight)
            value = value.value()
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        parts.append(value.where(counts, 0) * weight.to(value.dtype))
    return sum(parts[1:], parts[0])
