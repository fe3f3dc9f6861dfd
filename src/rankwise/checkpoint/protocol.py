"""The order in which the ranks save and load, agreeing after each phase so that all succeed or all fail."""

import shutil
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler

from rankwise._compat import parameters_of
from rankwise.checkpoint import folder, modules, tensors
from rankwise.checkpoint.background import PendingSave
from rankwise.checkpoint.base import FrozenBase, base_files, read_base, without_base
from rankwise.checkpoint.finite import require_finite_part
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.checkpoint.snapshots import Snapshots
from rankwise.checkpoint.staging import StagingBuffer
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.checkpoint.values import decode, encode
from rankwise.distributed.agreement import on_all_ranks, on_each_rank, on_first_rank
from rankwise.distributed.group import Group
from rankwise.distributed.rng import RNGTracker
from rankwise.errors import CheckpointError, InputError
from rankwise.parallel.data.whole_matrix import shared_state

OptimizerSettings = dict[str, Any]
_UNSAVED_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class TrainingState:
    sharded_state: ShardedState
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler | None
    rng: RNGTracker
    layout: str
    editing: Callable[[], AbstractContextManager[Any]]
    base: FrozenBase | None = None


def _optimizer_settings(state: TrainingState) -> OptimizerSettings:
    names = {local.tensor: local.name for local in state.sharded_state.parameters}
    groups = [
        {
            "names": [names[tensor] for tensor in group["params"] if tensor in names],
            "options": {key: encode(value) for key, value in group.items() if key not in _UNSAVED_OPTIONS},
        }
        for group in state.optimizer.param_groups
    ]
    shared = {key: encode(value) for key, value in shared_state(state.optimizer).items()}
    return {"groups": groups, "state": shared, "scheduler": encode(state.scheduler and state.scheduler.state_dict())}


def _closest(saved: list[OptimizerSettings], own: OptimizerSettings) -> OptimizerSettings:
    """Of the settings that the saving ranks had, those whose groups hold most of the same parameters as ours."""

    def options(settings: OptimizerSettings) -> list[set[str]]:
        return [set(group["options"]) - {"initial_lr"} for group in settings["groups"]]

    def shared_names(settings: OptimizerSettings) -> int:
        pairs = zip(settings["groups"], own["groups"], strict=True)
        return sum(len(set(theirs["names"]) & set(ours["names"])) for theirs, ours in pairs)

    alike = [settings for settings in saved if len(settings["groups"]) == len(own["groups"])]
    # Another torch release may add an option, but another optimizer lacks some and adds others.
    same_kind = [s for s in alike if all(a <= b or b <= a for a, b in zip(options(s), options(own), strict=True))]
    if not same_kind:
        theirs, ours = ([sorted(keys) for keys in options(settings)] for settings in (saved[0], own))
        raise CheckpointError(
            f"The checkpoint's optimizer has groups with the options {theirs}, and this one {ours}. "
            "Nothing was loaded. Resume with the optimizer that was saved."
        )
    return max(same_kind, key=shared_names)


def _restore_optimizer(settings: OptimizerSettings, saved_tensors: tensors.SavedTensors, state: TrainingState) -> None:
    optimizer, scheduler = state.optimizer, state.scheduler
    optimizer.state.clear()
    shards = tensors.state_shards(optimizer, state.sharded_state)
    states = {tensor: saved_tensors.optimizer_state(local) for tensor, local in shards.items()}
    current = optimizer.state_dict()
    groups = [
        group | {key: decode(value) for key, value in saved["options"].items()}
        for group, saved in zip(current["param_groups"], settings["groups"], strict=True)
    ]
    by_index = {index: states[tensor] for index, tensor in enumerate(parameters_of(optimizer)) if states.get(tensor)}
    shared = {key: decode(value) for key, value in settings.get("state", {}).items()}
    optimizer.load_state_dict(current | {"state": by_index | shared, "param_groups": groups})
    if scheduler is not None and settings["scheduler"] is not None:
        scheduler.load_state_dict(decode(settings["scheduler"]))


@dataclass(frozen=True)
class _Draft:
    """A save that has its empty folder. `contents` are views of the live state."""

    path: Path
    header: dict[str, Any]
    contents: dict[str, torch.Tensor]
    index: tensors.Index
    keep: int

    def commit(self, parts: list[tensors.Index]) -> None:
        folder.commit(self.path, self.header | tensors.merge(parts), self.keep)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def save(path: Path, state: TrainingState, progress: dict[str, Any], keep: int) -> None:
    header, contents, index = _collect(state, progress)
    on_all_ranks(lambda: require_finite_part(contents, index["optimizer_state"], _untrained(state)))
    draft = _Draft(_begin(path, keep), header, contents, index, keep)
    try:
        parts = on_all_ranks(partial(tensors.write_part, draft.path, draft.contents, draft.index))
        on_first_rank(partial(draft.commit, parts))
    except CheckpointError:
        on_first_rank(draft.discard)
        raise


def save_in_background(
    path: Path, state: TrainingState, progress: dict[str, Any], keep: int, staging: StagingBuffer, hold: bool
) -> PendingSave:
    collected, untrained = _collect(state, progress), _untrained(state)
    draft, name = _Draft(_begin(path, keep), *collected, keep), on_first_rank(lambda: uuid.uuid4().hex)
    if is_staged := staging.begin(draft.contents):
        draft = replace(draft, contents={})

    def write() -> tensors.Index:
        try:
            contents, staged = staging.finish() if is_staged else (draft.contents, None)
            require_finite_part(contents, draft.index["optimizer_state"], untrained)
            return tensors.write_part(draft.path, staged or contents, draft.index)
        finally:
            staging.release()

    pending = PendingSave(name, write, draft.commit, draft.discard, hold)
    if not is_staged:
        pending.wait_for_own_file()
    return pending


def snapshot(snapshots: Snapshots, state: TrainingState, progress: dict[str, Any]) -> bool:
    """False if there is no room."""
    return snapshots.write(*_collect(state, progress))


def _begin(path: Path, keep: int) -> Path:
    if not isinstance(keep, int) or keep < 1:
        raise InputError(f"keep is {keep!r}, and must be a whole number of saves, at least 1.")
    return on_first_rank(lambda: folder.begin_save(path))


def _untrained(state: TrainingState) -> set[str]:
    return {local.name for local in state.sharded_state.local_shards if not local.tensor.requires_grad}


def _collect(
    state: TrainingState, progress: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, torch.Tensor], tensors.Index]:
    """The manifest's keys that all ranks share, and this rank's `own_part`."""
    settings = on_all_ranks(lambda: _optimizer_settings(state))
    reference = state.base.reference(state.sharded_state) if state.base else None
    own = without_base(state.sharded_state, reference)
    header = {
        # Releases that know only version 1 can still open a save that refers to no base.
        **({"format_version": 2, "base": reference} if reference else {"format_version": 1}),
        "layout": state.layout,
        "seed": state.rng.seed,
        "progress": on_first_rank(lambda: {key: encode(value) for key, value in progress.items()}),
        "ties": {key: name for key, name in state.sharded_state.metadata.names.items() if key != name},
        **modules.merge(on_all_ranks(lambda: modules.describe(state.sharded_state))),
        "optimizer_settings": list({repr(each): each for each in settings}.values()),
    }
    return header, *on_each_rank(lambda: tensors.own_part(own, state.optimizer, state.rng.state_dict()))


def load(path: Path | Snapshots, state: TrainingState) -> dict[str, Any]:
    """Returns the saved `progress`. Every check has passed on every rank before anything changes."""
    if isinstance(path, Snapshots):
        source, manifest = Path(), on_first_rank(path.newest)
        assert manifest is not None
    else:
        source = on_first_rank(lambda: folder.latest_save(path))
        manifest = on_first_rank(lambda: folder.read_manifest(source))
    saved = tensors.SavedTensors(source, manifest)
    saved_modules = modules.SavedModules(saved, manifest, state.sharded_state)
    own = without_base(state.sharded_state, manifest.get("base"))

    def check() -> tuple[TensorFiles, OptimizerSettings]:
        base = base_files(state.base, manifest.get("base"))
        saved.check_compatible(own)
        saved_modules.check_compatible()
        for number, (name, recorded) in enumerate(manifest["files"].items()):
            if number % dist.get_world_size() == dist.get_rank() or not (source / name).is_file():
                folder.verify_file(source / name, recorded)
        return base, _closest(manifest["optimizer_settings"], _optimizer_settings(replace(state, scheduler=None)))

    base, settings = on_each_rank(check)
    with state.editing():
        read_base(state.sharded_state, base)
        for local in own.parameters:
            saved.read_weights(local)
    saved_modules.restore()
    _restore_optimizer(settings, saved, state)

    progress = {key: decode(value) for key, value in manifest["progress"].items()}
    state.rng.reseed(manifest["seed"], progress["steps"])
    if manifest["layout"] == state.layout:
        state.rng.load_state_dict(saved.random_state())
    Group.world().barrier()  # a save that follows at once must not prune what a slower rank still reads
    return progress
