import resource
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.checkpoint import folder, staging
from tests.models import assert_same_weights
from tests.training.test_checkpoints import DATA, make, steps


def save_while_training(path, has_room):
    trainer = make(dict(dp=2), zero=3, dropout=0.1, layers=2)
    steps(trainer, DATA[:1])
    may_write, write = threading.Event(), folder.write_staged
    with pytest.MonkeyPatch.context() as patch:
        if has_room:  # The files are written only after the state has changed.
            patch.setattr(folder, "write_staged", lambda *args: may_write.wait(30) and write(*args))
        elif dist.get_rank() == 1:
            patch.setattr(staging, "available_memory", lambda: 1000)
        pending = trainer.save_in_background(path, "first", keep=1, hold=True)
        assert any(path.glob(f"*/rank-0000{dist.get_rank()}*")) != has_room
        losses, expected = steps(trainer, DATA[1:3]), trainer.full_state_dict()
        assert not folder.saves_in(path)
        dist.barrier()
        may_write.set()
        pending.wait()
    discarded = trainer.save_in_background(path, "second", keep=1, hold=True)
    discarded.allow(False)
    assert trainer.load(path) == "first"
    assert [entry.name for entry in path.iterdir()] == ["save-000001"]
    assert steps(trainer, DATA[1:3]) == losses
    return trainer.full_state_dict(), expected


@pytest.mark.parametrize("has_room", [True, False])
def test_a_save_holds_the_state_as_it_was_when_it_began(ranks, tmp_path, has_room):
    assert_same_weights(*ranks.run(2, save_while_training, tmp_path, has_room)[0], tolerance=0)


def edit_before_the_copy(path):
    trainer = make(dict(dp=2), zero=1, layers=1)
    steps(trainer, DATA[:1])

    def states():
        return [value for state in trainer.optimizer.state.values() for value in state.values()]

    expected, is_edited, finish = [value.clone() for value in states()], threading.Event(), staging.StagingBuffer.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging.StagingBuffer, "finish", lambda self: is_edited.wait(30) and finish(self))
        patch.setattr(folder, "_DIRECT_BYTES", 1 << 16)
        with torch.inference_mode():  # as at the end of an evaluation, which the writer's thread does not inherit
            pending = trainer.save_in_background(path)
        for value in states():
            value.data.fill_(7)
        is_edited.set()
        pending.wait()
    trainer.load(path)
    torch.testing.assert_close(states(), expected, rtol=0, atol=0)


def test_optimizer_state_that_is_edited_before_the_writer_copies_it_is_saved_as_it_was(ranks, tmp_path):
    ranks.run(2, edit_before_the_copy, tmp_path)


def test_a_staged_file_is_one_that_safetensors_reads():
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "half": torch.arange(3).bfloat16(),
        "empty": torch.empty(0, 2),
        "transposed é": torch.arange(6.0).view(2, 3).t(),
        "scalar": torch.tensor(5),
    }
    layout = staging.FileLayout(tensors)
    layout.write_header(memory := torch.empty(layout.nbytes, dtype=torch.uint8))
    for key, tensor in tensors.items():
        layout.view(memory, key, tensor).copy_(tensor)
    torch.testing.assert_close(safetensors.torch.load(memory.numpy().tobytes()), tensors, rtol=0, atol=0)


def run_out_of_space(path):
    trainer = make(dict(dp=2), layers=1)
    trainer.save_in_background(path).wait()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        steps(trainer, DATA[:1])
        pending = trainer.save_in_background(path)
        with pytest.raises(rw.CheckpointError, match=r"Cannot write .*rank-00001"):
            pending.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.name for entry in path.iterdir()] == ["save-000001"]
    state = next(iter(trainer.optimizer.state.values()))
    for key in ("exp_avg", "step"):
        good = state[key].clone()
        state[key].fill_(float("inf"))
        with pytest.raises(rw.TrainingError, match=r"The optimizer's .* holds NaN or infinity"):
            trainer.save_in_background(path).wait()
        state[key].copy_(good)
    assert [entry.name for entry in path.iterdir()] == ["save-000001"]
    for _ in range(3):
        trainer.save_in_background(path, keep=3)
    trainer.load(path)


def test_a_failed_write_or_a_diverged_state_is_raised_on_all_ranks_and_loses_nothing(ranks, tmp_path):
    ranks.run(2, run_out_of_space, tmp_path)
    assert [save.name[-1] for save in folder.saves_in(tmp_path)] == ["2", "3", "4"]
