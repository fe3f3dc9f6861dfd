"""`parallelize`: the order in which tensor, pipeline and data parallelism are applied to one model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.checkpoint import checkpoint

from rankwise import _compat
from rankwise.checkpoint.sharded_state import ShardedState, StateMetadata
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.distributed.agreement import on_all_ranks, on_each_rank, require_same
from rankwise.distributed.mesh import Mesh
from rankwise.errors import InputError
from rankwise.hf.adapters import Adapter, has_adapter
from rankwise.hf.balancing import refuse_routing_across_rows
from rankwise.hf.block_pieces import piece_finder
from rankwise.hf.context import split_context
from rankwise.hf.dtypes import match_pretrained
from rankwise.hf.expert_plan import expert_layers
from rankwise.hf.export import refuse_partial_saves
from rankwise.hf.loading import compute_buffers, find_weights
from rankwise.hf.models import HF_LAYERS, is_causal_language_model, is_transformers_model, unwrapped
from rankwise.hf.optimize import optimize
from rankwise.hf.prefix_sharing import has_stock_loss
from rankwise.ops import patch
from rankwise.ops.patch import Level
from rankwise.parallel.data import OptimizerFactory, ZeroEngine, require_no_aliases
from rankwise.parallel.data.buckets import BUCKET_MB
from rankwise.parallel.data.prediction import PredictedLockstep
from rankwise.parallel.data.weights import Slice
from rankwise.parallel.expert import split_experts
from rankwise.parallel.pipeline import Pipeline
from rankwise.parallel.tensor import split_model
from rankwise.plan import Plan
from rankwise.schedules import Schedule
from rankwise.shards import Shard
from rankwise.train.objective import Objective
from rankwise.train.replicas import ReplicatedGradients
from rankwise.train.settings import Settings, complete_plan
from rankwise.train.trainer import Trainer
from rankwise.train.verify.plain_model import PlainModel
from rankwise.train.verify.verifier import Verifier


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    optimizer: OptimizerFactory,
    *,
    zero: int = 0,
    schedule: str | Schedule = "auto",
    microbatches: int = 1,
    clip: float | None = None,
    precision: str = "fp32",
    recompute: bool = False,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    plan: Plan | None = None,
    weights: str | Path | TensorFiles | None = None,
    memory_limit: float | None = None,
    bucket_mb: float = BUCKET_MB,
    audit_every: int | None = None,
) -> Trainer:
    """Split `model`, in place, over the mesh's tp, cp, ep, dp and pp axes. Every rank must call this.

    Args:
        optimizer: makes the optimizer, or a list of them, from the parameters that this rank holds.
        zero: the ZeRO stage over the cp, ep and dp ranks, 0 to 3.
        schedule: the pipeline's, by name or as a `Schedule`.
        microbatches: into how many parts each step's batch is cut. At pp=1 this is gradient accumulation.
        clip: the largest global gradient norm.
        precision: "fp32" computes in the model's own dtypes; "bf16" in bf16, with fp32 master weights and gradients.
        recompute: repeat each block's forward during backward, instead of keeping its activations.
        scheduler: makes a learning-rate scheduler from the optimizer. It is stepped and saved for you.
        plan: how to split the model. What it leaves out is read from a transformers model.
        weights: for a model on the meta device, a safetensors file, model folder or hub name. Each rank reads its part.
        memory_limit: the activations that schedule "auto" may hold, in microbatches. By default 1F1B's.
        audit_every: compare the replicas of every weight after so many steps.
    """
    # 1. Check the arguments, and record the whole model.
    settings = Settings(zero, microbatches, clip, precision, recompute, audit_every)
    metadata, roles = StateMetadata.of(model), mesh.roles
    tp, pp = roles.tensor, roles.pipeline
    on_all_ranks(settings.check)
    job = asdict(settings) | {"schedule": getattr(schedule, "ranks", schedule)} | metadata.shapes
    require_same(job, "Give parallelize the same model and settings on every rank.")
    on_all_ranks(partial(require_no_aliases, model))  # splitting would hide them from the engine
    if not (model.training and unwrapped(model).training):  # as from_pretrained returns it
        model.train()
    user_plan, plan = plan or Plan(), complete_plan(model, plan, tp.size, pp.size, recompute)
    refuse_routing_across_rows(model, microbatches * roles.data.size)
    experts = expert_layers(model, roles.expert.size)
    files = on_each_rank(partial(_open_weights, model, weights))
    # All start from rank 0's values. The engine broadcasts over each reduction group, once the model is smaller.
    for tensor in (*model.parameters(), *model.buffers()) if roles.same_batch.size > 1 else ():
        if not tensor.is_meta:
            tensor.data = tensor.data.contiguous()
            roles.same_batch.broadcast(tensor.data)
    adapter = Adapter(model, files) if has_adapter(model) else None
    plain = PlainModel(model)

    # 2. Kernels; context, expert and tensor parallelism; pipeline stages; then checkpointing of the blocks left.
    optimize(model)
    context = split_context(model, plan.blocks, roles.context) if roles.context.size > 1 else None
    expert_shards = split_experts(model, experts, roles.expert, mesh.hosts_of(roles.expert))
    split = split_model(model, plan, tp, HF_LAYERS, checkable=True)
    if context:
        split.token_loss.cross_entropy = context.cross_entropy
    shards = split.shards | {name: shard.cut(split.shards[name]) for name, shard in expert_shards.items()}
    is_one_host = mesh.device.type == "cpu" and pp.size > 1 and len(set(mesh.hosts_of(roles.world))) == 1
    find_pieces = piece_finder(tp.size, roles.context.size, recompute, is_one_host)
    pipeline = Pipeline(model, plan, pp, schedule, microbatches, memory_limit, roles.world, HF_LAYERS, find_pieces)
    for block in pipeline.blocks if recompute else ():
        patch.wrap(block, Level.RECOMPUTE, partial(checkpoint, use_reentrant=False))

    # 3. Mixed precision and ZeRO. Only now are this rank's shards known, and read from the weight files.
    files.fill_buffers(model, mesh.device)
    if settings.compute_dtype:
        match_pretrained(model, settings.compute_dtype)
    engine = ZeroEngine(
        model,
        roles.gradient,
        reduce_groups=dict.fromkeys(expert_shards, roles.expert_gradient),
        zero=zero,
        bucket_mb=bucket_mb,
        bucket_scopes=_bucket_scopes(pipeline),
        blocks=pipeline.blocks,
        compute_dtype=settings.compute_dtype,
        kinds=HF_LAYERS,
        lockstep=_predicted_lockstep(model, user_plan, mesh, zero),
    )
    sharded_state = ShardedState.of(model, metadata, shards, engine, pipeline, roles)
    held_shards = {local.name: local.shard for local in sharded_state.parameters}
    if files.tensors:
        engine.fill(partial(_read_slice, files, held_shards))
    refuse_partial_saves(model, metadata, adapter, roles, engine.zero, settings.compute_dtype)

    # 4. The loss and the optimizer, on those shards.
    local_optimizer = engine.optimizer(optimizer, roles.world, held_shards)
    objective = Objective(model, plan, split.token_loss, mesh, settings)
    if pp.size > 1 and plan.loss is None and is_causal_language_model(model):
        objective.check(pipeline)
        engine.reshard()
    verifier = Verifier(model, plain, user_plan, settings, mesh, sharded_state, split.unsplit)
    replicas = ReplicatedGradients(
        sharded_state.parameters, shards, tp, lambda name: engine.group_of(name) if engine.zero else None
    )
    parts = objective, engine, sharded_state, adapter, verifier, replicas
    trainer = Trainer(model, mesh, settings, pipeline, local_optimizer, *parts)
    trainer.context = context
    trainer.scheduler = scheduler(local_optimizer) if scheduler else None
    if isinstance(trainer.scheduler, ReduceLROnPlateau):
        raise InputError(
            "scheduler= is stepped with no metric, and ReduceLROnPlateau needs one. "
            "Build it on trainer.optimizer, and step it yourself."
        )
    plain.note_changes()
    return trainer


def _open_weights(model: nn.Module, weights: str | Path | TensorFiles | None) -> TensorFiles:
    """The files from which a model on the meta device is filled, once it has been split."""
    missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if weights is None and missing:
        raise InputError(
            f"{missing[0]} is on the meta device, so it has no values. "
            "Pass weights=, a safetensors file, a model folder or a model's name."
        )
    if weights is None:
        return TensorFiles({})
    if not missing:
        raise InputError("weights= fills a model on the meta device, and this one has values. Leave it out.")
    files = weights if isinstance(weights, TensorFiles) else find_weights(model, weights)
    compute_buffers(model)
    return files


def _predicted_lockstep(model: nn.Module, user_plan: Plan, mesh: Mesh, zero: int) -> PredictedLockstep | None:
    """None on CPUs, where a round trip is no dearer than any other collective."""
    if mesh.device.type == "cpu" or mesh.roles.gradient.size == 1:
        return None
    return PredictedLockstep(mesh.roles, partial(_has_user_code, model, user_plan) if zero == 3 else None)


def _has_user_code(model: nn.Module, user_plan: Plan) -> bool:
    """Whether a pass may run code that makes its own collectives, or must not see a discarded pass's weights."""
    if user_plan.loss or user_plan.auxiliary_loss or not is_transformers_model(model) or _compat.has_global_hooks():
        return True
    modules = list(model.modules())
    with _compat.disable_torch_function():  # skips the cost of zero=3's edit guards
        hooks = [hook for each in model.parameters() for hook in (_compat.gradient_hooks(each) or {}).values()]
    return not (
        all(map(patch.is_stock_hook, hooks))
        and all(patch.is_stock(module) and patch.has_stock_hooks(module) for module in modules)
        and not any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        and (not is_causal_language_model(model) or has_stock_loss(model))
    )


def _read_slice(files: TensorFiles, shards: dict[str, Shard], part: Slice) -> None:
    if part.name in files.tensors:  # even a real one: some constructors make those on the meta device too
        files.read(part.name, shards[part.name], part.tensor, part.start)


def _bucket_scopes(pipeline: Pipeline) -> list[list[str]]:
    """No bucket mixes stages. A weight that several stages use is alone, so that every holder slices it alike."""
    stages = pipeline.stage_parameters
    uses = Counter(name for names in stages for name in names)
    shared = [name for name, count in uses.items() if count > 1 or name in pipeline.ties]
    unshared = ([name for name in names if name not in shared] for names in stages)
    return [*([name] for name in shared), *filter(None, unshared)]
