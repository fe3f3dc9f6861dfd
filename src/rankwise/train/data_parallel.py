"""`DataParallel`: a `ZeroEngine` driven by the user's own training loop."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise import _compat
from rankwise._compat import tensors_in, tree_map_only
from rankwise.backend.process_group import check_cuda_calls
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.hf.blocks import find_all_blocks
from rankwise.hf.models import HF_LAYERS
from rankwise.parallel.data import OptimizerFactory
from rankwise.parallel.data.backward_hooks import BackwardHooks
from rankwise.parallel.data.buckets import BUCKET_MB, Buckets
from rankwise.parallel.data.buffers import BufferBroadcast
from rankwise.parallel.data.clipping import FiniteGuard, clip_gradients, sum_of_squares
from rankwise.parallel.data.engine import ZeroEngine
from rankwise.scoped import assigned


class DataParallel(nn.Module):
    """Trains `module` on every rank of `group`, averaging gradients while backward runs. Collective.

    `zero` says what is sliced over the ranks: 1 the optimizer's state, 2 gradients too, 3 weights too. With
    `compute_dtype=torch.bfloat16`, or a 16-bit module, `optimizer` updates fp32 masters from fp32 gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup | None = None,
        zero: int = 0,
        bucket_mb: float = BUCKET_MB,
        *,
        compute_dtype: torch.dtype | None = None,
        share_weights: bool = True,
        broadcast_buffers: bool = True,
    ) -> None:
        super().__init__()
        self.module, self._compute_dtype = module, compute_dtype
        self._engine = ZeroEngine(
            module,
            Group(dist.group.WORLD if group is None else group, _device_of(module)),
            zero=zero,
            bucket_mb=bucket_mb,
            blocks=find_all_blocks(module),
            compute_dtype=compute_dtype,
            share_weights=share_weights,
            average=True,
            kinds=HF_LAYERS,
        )
        self._engine.reducer.visible.rounded = True
        self._hooks = BackwardHooks(
            self._engine, BufferBroadcast(module, self._engine.group) if broadcast_buffers else None
        )
        self.register_load_state_dict_pre_hook(_add_module_prefix)

    @property
    def buckets(self) -> Buckets:
        """The gradient buckets, in the order in which they are reduced."""
        return self._engine.buckets

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._engine.refuse_unfrozen()
        if self._compute_dtype:
            args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs))
        output = self.module(*args, **kwargs)
        self._hooks.watch(tensors_in(output))
        return output

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._compute_dtype) if tensor.is_floating_point() else tensor

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.generate(*args, **kwargs)  # type: ignore[operator]

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in here only accumulate. At zero=2 and 3, which keep no whole gradient, they still reduce."""
        return assigned([(vars(self._hooks), "syncs", False)])

    def optimizer(self, factory: OptimizerFactory) -> Optimizer:
        """The optimizer that `factory` builds on this module's parameters, made to update only this rank's part."""
        optimizer = self._engine.optimizer(factory)
        self._engine.reducer.visible.rounded = False
        FiniteGuard(optimizer, self._squared_norm)
        if self._engine.zero:  # a GradScaler then shows itself to the step, which refuses it
            setattr(optimizer, _compat.SUPPORTS_AMP_SCALING, True)
        return optimizer

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Collective: scale gradients so that their 2-norm over the whole model is at most `max_norm`; return it."""
        if not max_norm >= 0:
            raise InputError(f"max_norm={max_norm!r} must not be negative. To only measure the norm, pass math.inf.")
        engine = self._engine
        engine.finalize_gradients()
        gradients = [each.tensor.grad for each in engine.slices if each.tensor.grad is not None]
        norm = self._squared_norm(gradients).sqrt().float()
        if clip_gradients(gradients, norm, max_norm):
            engine.reducer.visible.show()
        return norm

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor:
        total = sum_of_squares(gradients, self._engine.group.device)
        if self._engine.zero:
            self._engine.group.all_reduce(total)
        return total

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "A DataParallel cannot be copied or pickled, since it is tied to the other ranks. "
            "Copy its .module, or save its state_dict()."
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own, with no "module." prefix. At zero=3 every rank must call it."""
        check_cuda_calls()
        return self.module.state_dict(*args, **kwargs)

    def full_state_dict(self) -> dict[str, Any]:
        """Collective: as `state_dict`, but copied to the CPU, and with the fp32 masters where there are any."""
        self._engine.absorb_edits()
        with self._engine.full_state_dict.reading(self.module, masters=True):
            return self.module.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load whole tensors on every rank, under the module's own names or DDP's. They are copied, never assigned."""
        if "module" not in _compat.own_modules(self.module):
            metadata = deepcopy(getattr(state_dict, "__dict__", {})) if isinstance(state_dict, dict) else {}
            state_dict = OrderedDict(state_dict)
            vars(state_dict).update(metadata)  # the modules' versions, without which they convert current state
            nn.modules.utils.consume_prefix_in_state_dict_if_present(state_dict, "module.")
        return self.module.load_state_dict(state_dict, strict)


def _add_module_prefix(_: nn.Module, state_dict: dict[str, Any], prefix: str, *__: Any) -> None:
    """For a DataParallel inside another module, whose loader looks for our child by its attribute's name."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[f"{prefix}module.{key.removeprefix(prefix)}"] = state_dict.pop(key)


def _device_of(module: nn.Module) -> torch.device:
    devices = {parameter.device for parameter in module.parameters()}
    if torch.device("meta") in devices:
        raise UnsupportedError(
            "The model has parameters on the meta device, which hold no values. Load its weights first, or use "
            "rankwise.parallelize, which reads only each rank's slices."
        )
    if len(devices) > 1:
        raise UnsupportedError(f"The model is on {', '.join(sorted(map(str, devices)))}. Move it to one device a rank.")
    return devices.pop() if devices else torch.device("cpu")
