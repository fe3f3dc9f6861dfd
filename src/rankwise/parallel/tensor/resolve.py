"""Resolve a `Plan` against a model: how each module and parameter is split. Changes nothing; refuses a wrong plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import nn

from rankwise.module_names import ancestors, join, matches
from rankwise.ops.layers import LayerKinds, Lora
from rankwise.parallel.tensor.partition import Cut, SplitError, cut_features, cut_heads
from rankwise.plan import Heads, Plan, Split

T = TypeVar("T")

COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
GRAD_ALLREDUCE = "replicated_with_grad_allreduce"
STYLES = (*COLUMNS, *ROWS, "embedding_rowwise", "region", GRAD_ALLREDUCE, "added_once", "replicate")
_HEAD_ATTRIBUTES = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "head_dim", "head_size")


@dataclass
class ResolvedPlan:
    """A plan in terms of one model's own names, for one rank."""

    heads: dict[str, Heads]
    modules: dict[str, str] = field(default_factory=dict)
    """The style of each module whose input or output is communicated."""
    cuts: dict[str, Cut] = field(default_factory=dict)
    replicas: dict[str, str] = field(default_factory=dict)
    """The style of each parameter that is named but not cut."""
    enclosing: dict[str, None] = field(default_factory=dict)
    """The smallest modules that hold both a colwise and a rowwise layer."""

    def covers(self, parameter: str) -> bool:
        return parameter in self.cuts or parameter in self.replicas


def resolve_plan(model: nn.Module, plan: Plan, rank: int, size: int, kinds: LayerKinds) -> ResolvedPlan:
    if not plan.tp:
        fault = f"tp={size} needs to know which layers of {type(model).__name__} to split, and the plan names none."
        remedy = "Pass a Plan with tp styles, or use"
        raise SplitError(fault, f"{remedy} pp or dp.", f"{remedy} --pp or --dp.")
    return _Resolver(model, plan, rank, size, kinds).resolve()


class _Resolver:
    def __init__(self, model: nn.Module, plan: Plan, rank: int, size: int, kinds: LayerKinds) -> None:
        self.model, self.plan, self.rank, self.size, self.kinds = model, plan, rank, size, kinds
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self.resolved = ResolvedPlan(self._expand(plan.heads))

    def resolve(self) -> ResolvedPlan:
        for name, heads in self.resolved.heads.items():
            if heads.query < self.size:
                raise self._refusal(name, f"it has {heads.query} attention heads", f"tp of {heads.query} or less")
        for name, entry in self._expand(self.plan.tp).items():
            split = Split(entry) if isinstance(entry, str) else entry
            if split.style not in STYLES:
                raise self._refusal(name, f"its style {split.style!r} is not one of {', '.join(STYLES)}")
            if name in self.parameters:
                self._resolve_parameter(name, split)
            else:
                self._resolve_module(name, split)
        self._reduce_unnamed_parameters()
        self._find_enclosing()
        self._check_attention()
        self._require_styles()
        self._check_ties()
        return self.resolved

    def _refusal(self, name: str, reason: str, remedy: str = "") -> SplitError:
        fault = f"tp={self.size} cannot split {name or type(self.model).__name__}: {reason}."
        return SplitError(fault, f"Use {remedy or 'dp'}, or pp.", f"Use {remedy or '--dp'}, or --pp.")

    def _expand(self, entries: Mapping[str, T]) -> dict[str, T]:
        expanded = {}
        for pattern, entry in entries.items():
            if not (names := matches(self.model, pattern)):
                raise self._refusal("", f"the plan's pattern {pattern!r} matches nothing", "its modules' own names")
            expanded.update(dict.fromkeys(names, entry))
        return expanded

    def _resolve_parameter(self, name: str, split: Split) -> None:
        if split.style in ("colwise", "rowwise"):
            self._cut(name, split.dim, split)
        elif split.style in (GRAD_ALLREDUCE, "added_once", "replicate"):
            self.resolved.replicas[name] = split.style
        else:
            raise self._refusal(name, f"{split.style!r} is a style for modules, and this is a parameter")

    def _resolve_module(self, name: str, split: Split) -> None:
        module = self.model.get_submodule(name)
        if split.style in (GRAD_ALLREDUCE, "added_once", "replicate"):
            self.resolved.replicas.update({inner: split.style for inner, _ in module.named_parameters(name)})
            return
        if name == self.plan.head and split.style == "colwise":
            split = replace(split, style="colwise_gather_output")
        self.resolved.modules[name] = split.style
        if split.style == "embedding_rowwise":
            if not isinstance(module, nn.Embedding) or module.max_norm or module.scale_grad_by_freq:
                raise self._refusal(name, "'embedding_rowwise' is for an nn.Embedding that only looks rows up")
            self._cut(join(name, "weight"), 0, split)
        elif self.kinds.is_linear(module) and split.style != "region":
            if lora := self.kinds.lora(module):
                self._cut_lora(name, module, lora, split)
            else:
                self._cut_linear(name, split)
        elif self.kinds.is_adapter(module) and split.style != "region":
            raise self._refusal(name, f"its adapter, from {type(module).__module__}, is not plain LoRA")
        elif split.style != "region" and not (split.style == "colwise" and name in self.resolved.heads):
            raise self._refusal(name, f"{split.style!r} is for linear layers, and this is a {type(module).__name__}")

    def _cut_lora(self, name: str, module: nn.Module, lora: Lora, split: Split) -> None:
        if lora.is_variant:
            raise self._refusal(name, "its adapter is a variant of LoRA, such as DoRA, that reads the whole weight")
        self._cut_linear(join(name, lora.base), split)
        for factor in matches(module, lora.up if split.style in COLUMNS else lora.down):
            self._cut_linear(join(name, factor), split)
        for bias in matches(module, f"{lora.up}.bias") if split.style in ROWS else []:
            self.resolved.replicas[join(name, bias)] = "added_once"

    def _cut_linear(self, name: str, split: Split) -> None:
        outputs = self.kinds.output_dim(self.model.get_submodule(name))
        weight, bias = join(name, "weight"), join(name, "bias")
        if outputs is None or weight not in self.parameters or not self.parameters[weight].is_floating_point():
            raise self._refusal(name, "its weight is quantised or computed from other parameters")
        self._cut(weight, outputs if split.style in COLUMNS else 1 - outputs, split)
        if bias in self.parameters and split.style in COLUMNS:
            self._cut(bias, 0, split)
        elif bias in self.parameters:
            self.resolved.replicas[bias] = "added_once"

    def _cut(self, name: str, dim: int, split: Split) -> None:
        shape = self.parameters[name].shape
        if not -len(shape) <= dim < len(shape):
            raise self._refusal(name, f"its shape {tuple(shape)} has no dimension {dim}", "another dim in its Split")
        dim %= len(shape)
        heads = next((self.resolved.heads[parent] for parent in ancestors(name) if parent in self.resolved.heads), None)
        if split.style not in ("colwise", "rowwise"):
            heads, split = None, Split(split.style)
        if heads:
            cut = cut_heads(name, shape[dim], dim, split, heads, self.rank, self.size)
        else:
            cut = cut_features(name, shape[dim], dim, split, self.rank, self.size)
        if cut.copied and split.style == "rowwise":
            raise self._refusal(name, "it sums over key/value heads", f"tp of {cut.key_value_heads} or less")
        self.resolved.cuts[name] = cut

    def _reduce_unnamed_parameters(self) -> None:
        """Whatever else a split module holds, such as a LoRA factor, sees only this rank's part of the work."""
        for name, style in self.resolved.modules.items():
            outer = next((parent for parent in ancestors(name) if parent in self.resolved.modules), None)
            if outer is not None and style not in ("colwise", "rowwise"):
                raise self._refusal(name, f"it is {style} inside {outer}, which is split", "'colwise' or 'rowwise'")
            for inner, _ in self.model.get_submodule(name).named_parameters(name):
                if not self.resolved.covers(inner):
                    self.resolved.replicas[inner] = GRAD_ALLREDUCE

    def _find_enclosing(self) -> None:
        styles = self.resolved.modules
        containers = {
            kind: {parent for name, style in styles.items() if style == kind for parent in (name, *ancestors(name))}
            for kind in ("colwise", "rowwise")
        }
        for name, style in styles.items():
            if style in containers:
                other = "rowwise" if style == "colwise" else "colwise"
                parent = next((parent for parent in (name, *ancestors(name)) if parent in containers[other]), None)
                if parent is None:
                    remedy = "'colwise_gather_output' or 'rowwise_split_input' for a layer that stands alone"
                    raise self._refusal(name, f"it is {style}, and no layer is {other}", remedy)
                self.resolved.enclosing[parent] = None

    def _check_attention(self) -> None:
        for name in self.resolved.enclosing:
            module = self.model.get_submodule(name)
            hints = [attribute for attribute in _HEAD_ATTRIBUTES if attribute in vars(module)]
            inside = any(name in ancestors(attention) for attention in self.resolved.heads) if hints else False
            if hints and name not in self.resolved.heads and not inside:
                raise self._refusal(name, f"it has {hints[0]}, but the plan omits its heads", "Plan(heads=...)")
        for name, heads in self.resolved.heads.items():
            module = self.model.get_submodule(name)
            for attribute in heads.attributes:
                value: object = module
                for part in attribute.split("."):
                    value = getattr(value, part, None)
                if not isinstance(value, int):
                    raise self._refusal(name, f"it has no integer {attribute!r}", "its own attributes in Heads")

    def _require_styles(self) -> None:
        """Unlike a layer, an enclosing module's parameter makes no call to show whether it meets split activations."""
        for name in (*self.resolved.heads, *self.resolved.enclosing):
            for inner, _ in self.model.get_submodule(name).named_parameters(name, recurse=name in self.resolved.heads):
                if not self.resolved.covers(inner):
                    remedy = f"{GRAD_ALLREDUCE!r} if it meets split activations, or else 'replicate'"
                    raise self._refusal(name, f"the plan gives no style for {inner}", remedy)

    def _check_ties(self) -> None:
        first_names: dict[nn.Parameter, str] = {}
        for name, parameter in self.parameters.items():
            first = first_names.setdefault(parameter, name)
            if self.resolved.cuts.get(name) != self.resolved.cuts.get(first):
                raise self._refusal(name, f"it is tied to {first}, which is split differently", "one split for both")
