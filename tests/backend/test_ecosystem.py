"""torch's own parallel tools, and the libraries built on them, run on the backend and match one process."""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import rankwise as rw


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))


def inputs():
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(1))


def own_inputs():
    return inputs().chunk(dist.get_world_size())[dist.get_rank()]


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_matches_one_process(model):
    for got, wanted in zip(model.parameters(), train(network(), inputs()).parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor() if isinstance(got, DTensor) else got, wanted)


def stock_ddp():
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        assert_matches_one_process(train(DistributedDataParallel(network(), **options), own_inputs()))

    compressed = DistributedDataParallel(network(), bucket_cap_mb=1e-4)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    compressed.register_comm_hook(state, powerSGD_hook.powerSGD_hook)  # it calls collectives from futures' callbacks
    return [parameter.tolist() for parameter in train(compressed, own_inputs()).parameters()]


def test_stock_ddp(ranks):
    first, second = ranks.run(2, stock_ddp)
    assert first == second


def fsdp2_and_checkpoint(folder):
    def sharded(shape, names):
        model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
        assert rw.transport(mesh.get_group("shard")) == "shared memory"
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    hybrid = train(sharded((2, 2), ("replicate", "shard")), own_inputs())
    assert_matches_one_process(hybrid)
    checkpoint.save(hybrid.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(hybrid.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        flat = sharded((4,), ("shard",))
        checkpoint.load(flat.state_dict(), checkpoint_id=folder / name)
        assert_matches_one_process(flat)


def test_fsdp2_and_distributed_checkpoint(ranks, tmp_path):
    ranks.run(4, fsdp2_and_checkpoint, tmp_path)


def dtensor():
    mesh = init_device_mesh("cpu", (2,))
    rows = distribute_tensor(inputs()[:7], mesh, [Shard(0)])
    assert torch.equal(rows.redistribute(mesh, [Shard(1)]).full_tensor(), inputs()[:7])
    partial = DTensor.from_local(inputs(), mesh, [Partial()])
    for placement in (Shard(1), Replicate()):
        assert torch.equal(partial.redistribute(mesh, [placement]).full_tensor(), 2 * inputs())
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_matches_one_process(train(model, inputs()))


def test_dtensor(ranks):
    ranks.run(2, dtensor)


def pipelining():
    rank, whole = dist.get_rank(), network()
    part = network()[2:] if rank else network()[:2]
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss)
    if rank == 0:
        schedule.step(inputs())
    else:
        schedule.step(target=torch.zeros(8, 5))
    whole(inputs()).square().mean().backward()
    torch.testing.assert_close(part[0].weight.grad, whole[2 * rank].weight.grad)


def test_pipelining(ranks):
    ranks.run(2, pipelining)


def compiled_collectives():
    def mix(tensor):
        total = functional.all_reduce(tensor.sin(), "sum", dist.group.WORLD)
        part = functional.reduce_scatter_tensor(total + 1, "avg", 0, dist.group.WORLD)
        swapped = functional.all_to_all_single(part, None, None, dist.group.WORLD)
        return functional.all_gather_tensor(swapped, 0, dist.group.WORLD) * 2

    wanted = 2 * (inputs().sin().view(2, 4, 6).sum(0) + 1)[[0, 2, 1, 3]]
    torch.testing.assert_close(torch.compile(mix, fullgraph=True, backend="aot_eager")(own_inputs()), wanted)

    pending = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)  # a subclass with no data of its own
    dist.all_reduce(pending)
    assert pending.tolist() == [4] * 3


def test_compiled_functional_collectives(ranks):
    ranks.run(2, compiled_collectives)


def accelerate():
    from accelerate import Accelerator

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(network())
    assert isinstance(model, DistributedDataParallel) and rw.transport(model.process_group) == "shared memory"
    assert_matches_one_process(train(model, own_inputs()))
    assert torch.equal(accelerator.gather(own_inputs()), inputs())
    accelerator.wait_for_everyone()


def test_accelerate(ranks):
    ranks.run(2, accelerate, fresh=True)
