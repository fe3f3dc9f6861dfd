"""Read a `Plan` against a model: what happens to each module and parameter. Changes nothing; refuses what is wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from rankwise.errors import UnsupportedError
from rankwise.ops.layers import is_conv1d
from rankwise.parallel.tensor.partition import Cut, cut_features, cut_heads
from rankwise.plan import Heads, Plan, Split

T = TypeVar("T")

COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
SUMMED = "replicated_with_grad_allreduce"
STYLES = (*COLUMNS, *ROWS, "embedding_rowwise", "region", SUMMED, "added_once", "replicate")
_HEAD_ATTRIBUTES = ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads", "head_dim", "head_size")


@dataclass
class Reading:
    """A plan in terms of one model's own names, for one rank."""

    heads: dict[str, Heads]
    modules: dict[str, str] = field(default_factory=dict)
    """The style of each module at whose edge the ranks communicate."""
    cuts: dict[str, Cut] = field(default_factory=dict)
    replicas: dict[str, str] = field(default_factory=dict)
    """The style of each parameter that is named but not cut."""
    owners: dict[str, None] = field(default_factory=dict)
    """The smallest modules that hold both a colwise and a rowwise layer."""

    def names(self, parameter: str) -> bool:
        return parameter in self.cuts or parameter in self.replicas


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def matches(module: nn.Module, pattern: str) -> list[str]:
    """The names of the modules and parameters under `module` that `pattern` matches."""
    if not pattern:
        return [""]
    first, _, rest = pattern.partition(".")
    found = [name for name, value in module._parameters.items() if value is not None and not rest]
    found = [name for name in found if fnmatchcase(name, first)]
    for name in module._modules if "*" in first else [first]:
        if (child := module._modules.get(name)) is not None and fnmatchcase(name, first):
            found.extend(join(name, inner) for inner in matches(child, rest))
    return found


def output_dim(module: nn.Module) -> int | None:
    """The dimension of a linear layer's weight that runs over its outputs; None for any other module."""
    if isinstance(module, nn.Linear):
        return 0
    return 1 if is_conv1d(module) else None


def base_layer(module: nn.Module) -> nn.Module:
    """The layer under a LoRA adapter, or the module itself."""
    return module.get_submodule("base_layer") if isinstance(module._modules.get("lora_A"), nn.ModuleDict) else module


def output_width(module: nn.Module) -> int:
    """The number of outputs of a linear layer, which may be under an adapter."""
    layer: Any = base_layer(module)
    return layer.out_features if output_dim(layer) == 0 else layer.nf


def read_plan(model: nn.Module, plan: Plan, rank: int, size: int) -> Reading:
    if not plan.tp:
        raise UnsupportedError(
            f"tp={size} needs to know which layers of {type(model).__name__} to split, and the plan names none. "
            "Pass a Plan with tp styles, or use --pp or --dp."
        )
    return _Reader(model, plan, rank, size).read()


class _Reader:
    def __init__(self, model: nn.Module, plan: Plan, rank: int, size: int) -> None:
        self.model, self.plan, self.rank, self.size = model, plan, rank, size
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self.reading = Reading(self._expand(plan.heads))

    def read(self) -> Reading:
        for name, heads in self.reading.heads.items():
            if heads.query < self.size:
                raise self._refusal(name, f"it has {heads.query} attention heads", f"tp of {heads.query} or less")
        for name, entry in self._expand(self.plan.tp).items():
            split = Split(entry) if isinstance(entry, str) else entry
            if split.style not in STYLES:
                raise self._refusal(name, f"its style {split.style!r} is not one of {', '.join(STYLES)}")
            if name in self.parameters:
                self._read_parameter(name, split)
            else:
                self._read_module(name, split)
        self._sum_the_rest_of_containers()
        self._find_owners()
        self._check_attention()
        self._require_styles()
        self._check_ties()
        return self.reading

    def _refusal(self, name: str, reason: str, remedy: str = "--dp") -> UnsupportedError:
        name = name or type(self.model).__name__
        return UnsupportedError(f"tp={self.size} cannot split {name}: {reason}. Use {remedy}, or --pp.")

    def _expand(self, entries: Mapping[str, T]) -> dict[str, T]:
        expanded = {}
        for pattern, entry in entries.items():
            if not (names := matches(self.model, pattern)):
                raise self._refusal("", f"the plan's pattern {pattern!r} matches nothing", "its modules' own names")
            expanded.update(dict.fromkeys(names, entry))
        return expanded

    def _read_parameter(self, name: str, split: Split) -> None:
        if split.style in ("colwise", "rowwise"):
            self._cut(name, split.dim, split)
        elif split.style in (SUMMED, "added_once", "replicate"):
            self.reading.replicas[name] = split.style
        else:
            raise self._refusal(name, f"{split.style!r} is a style for modules, and this is a parameter")

    def _read_module(self, name: str, split: Split) -> None:
        module = self.model.get_submodule(name)
        if split.style in (SUMMED, "added_once", "replicate"):
            self.reading.replicas.update({inner: split.style for inner, _ in module.named_parameters(name)})
            return
        if name == self.plan.head and split.style == "colwise":
            split = replace(split, style="colwise_gather_output")
        self.reading.modules[name] = split.style
        if split.style == "embedding_rowwise":
            if not isinstance(module, nn.Embedding) or module.max_norm or module.scale_grad_by_freq:
                raise self._refusal(name, "'embedding_rowwise' is for an nn.Embedding that only looks rows up")
            self._cut(join(name, "weight"), 0, split)
        elif output_dim(base_layer(module)) is not None and split.style != "region":
            self._read_linear(name, module, split)
        elif "base_layer" in module._modules and split.style != "region":
            raise self._refusal(name, f"its adapter, from {type(module).__module__}, is not plain LoRA")
        elif split.style != "region" and not (split.style == "colwise" and name in self.reading.heads):
            raise self._refusal(name, f"{split.style!r} is for linear layers, and this is a {type(module).__name__}")

    def _read_linear(self, name: str, module: nn.Module, split: Split) -> None:
        if base_layer(module) is module:
            return self._cut_linear(name, split)
        if getattr(module, "lora_variant", None):
            raise self._refusal(name, "its adapter is a variant of LoRA, such as DoRA, that reads the whole weight")
        self._cut_linear(join(name, "base_layer"), split)
        for factor in matches(module, "lora_B.*" if split.style in COLUMNS else "lora_A.*"):
            self._cut_linear(join(name, factor), split)
        for bias in matches(module, "lora_B.*.bias") if split.style in ROWS else []:
            self.reading.replicas[join(name, bias)] = "added_once"
        return None

    def _cut_linear(self, name: str, split: Split) -> None:
        outputs = output_dim(self.model.get_submodule(name))
        weight, bias = join(name, "weight"), join(name, "bias")
        if outputs is None or weight not in self.parameters or not self.parameters[weight].is_floating_point():
            raise self._refusal(name, "its weight is quantised or computed from other parameters")
        self._cut(weight, outputs if split.style in COLUMNS else 1 - outputs, split)
        if bias in self.parameters and split.style in COLUMNS:
            self._cut(bias, 0, split)
        elif bias in self.parameters:
            self.reading.replicas[bias] = "added_once"

    def _cut(self, name: str, dim: int, split: Split) -> None:
        shape = self.parameters[name].shape
        if not -len(shape) <= dim < len(shape):
            raise self._refusal(name, f"its shape {tuple(shape)} has no dimension {dim}", "another dim in its Split")
        dim %= len(shape)
        heads = next((self.reading.heads[owner] for owner in ancestors(name) if owner in self.reading.heads), None)
        if split.style not in ("colwise", "rowwise"):
            cut = cut_features(name, shape[dim], dim, Split(split.style), self.rank, self.size)
        elif heads:
            cut = cut_heads(name, shape[dim], dim, split, heads, self.rank, self.size)
        else:
            cut = cut_features(name, shape[dim], dim, split, self.rank, self.size)
        if cut.copied and split.style == "rowwise":
            raise self._refusal(name, "it sums over key/value heads", f"tp of {cut.key_value_heads} or less")
        self.reading.cuts[name] = cut

    def _sum_the_rest_of_containers(self) -> None:
        """Whatever else a split module holds, such as a LoRA factor, sees only this rank's part of the work."""
        for name, style in self.reading.modules.items():
            outer = next((owner for owner in ancestors(name) if owner in self.reading.modules), None)
            if outer is not None and style not in ("colwise", "rowwise"):
                raise self._refusal(name, f"it is {style} inside {outer}, which is split", "'colwise' or 'rowwise'")
            for inner, _ in self.model.get_submodule(name).named_parameters(name):
                if not self.reading.names(inner):
                    self.reading.replicas[inner] = SUMMED

    def _find_owners(self) -> None:
        styles = self.reading.modules
        holders = {
            kind: {owner for name, style in styles.items() if style == kind for owner in (name, *ancestors(name))}
            for kind in ("colwise", "rowwise")
        }
        for name, style in styles.items():
            if style in holders:
                other = "rowwise" if style == "colwise" else "colwise"
                owner = next((owner for owner in (name, *ancestors(name)) if owner in holders[other]), None)
                if owner is None:
                    remedy = "'colwise_gather_output' or 'rowwise_split_input' for a layer that stands alone"
                    raise self._refusal(name, f"it is {style}, and no layer is {other}", remedy)
                self.reading.owners[owner] = None

    def _check_attention(self) -> None:
        for name in self.reading.owners:
            module = self.model.get_submodule(name)
            hints = [attribute for attribute in _HEAD_ATTRIBUTES if attribute in vars(module)]
            inside = any(name in ancestors(attention) for attention in self.reading.heads) if hints else False
            if hints and name not in self.reading.heads and not inside:
                raise self._refusal(name, f"it has {hints[0]}, but the plan omits its heads", "Plan(heads=...)")
        for name, heads in self.reading.heads.items():
            module = self.model.get_submodule(name)
            for attribute in heads.attributes:
                value: object = module
                for part in attribute.split("."):
                    value = getattr(value, part, None)
                if not isinstance(value, int):
                    raise self._refusal(name, f"it has no integer {attribute!r}", "its own attributes in Heads")

    def _require_styles(self) -> None:
        """Unlike a layer, an owner's own parameter makes no call that would show whether it meets split activations."""
        for name in (*self.reading.heads, *self.reading.owners):
            for inner, _ in self.model.get_submodule(name).named_parameters(name, recurse=name in self.reading.heads):
                if not self.reading.names(inner):
                    remedy = f"{SUMMED!r} if it meets split activations, or else 'replicate'"
                    raise self._refusal(name, f"the plan gives no style for {inner}", remedy)

    def _check_ties(self) -> None:
        first_names: dict[nn.Parameter, str] = {}
        for name, parameter in self.parameters.items():
            first = first_names.setdefault(parameter, name)
            if self.reading.cuts.get(name) != self.reading.cuts.get(first):
                raise self._refusal(name, f"it is tied to {first}, which is split differently", "one split for both")
