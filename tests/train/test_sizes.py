import pytest
import torch

from rankwise.distributed.launch import Job
from rankwise.train.run import sizes
from rankwise.train.run.optimizer import LearningRate
from rankwise.train.run.options import Options
from rankwise.train.run.sizes import Sizes

TORCHRUN = Job("torchrun", rank=0, world_size=12, local_rank=0, address="127.0.0.1", port=29500)


@pytest.mark.parametrize(
    ("device", "count", "job", "flags", "wanted"),
    [
        ("cpu", 1, None, {}, ("dp=1", 0, 8, 1)),
        ("cpu", 2, None, {}, ("dp=2", 3, 8, 1)),
        ("cpu", 6, None, {}, ("dp=2", 3, 8, 1)),
        ("cpu", 64, None, {"batch": 32, "microbatches": 2, "zero": 0}, ("dp=16", 0, 32, 2)),
        ("cpu", 2, None, {"batch": 3}, ("dp=1", 0, 3, 1)),
        ("cpu", 2, None, {"dp": 3, "backend": "gloo"}, ("dp=3", 1, 9, 1)),
        ("cpu", 8, None, {"pp": 2, "batch": 6}, ("pp=2", 0, 6, 3)),
        ("cuda", 6, None, {}, ("dp=6", 1, 12, 1)),
        ("cuda", 6, None, {"batch": 8}, ("dp=4", 1, 8, 1)),
        ("cpu", 2, TORCHRUN, {"tp": 12}, ("tp=12", 0, 8, 1)),
        ("cpu", 2, TORCHRUN, {"tp": 2, "pp": 2}, ("tp=2 dp=3 pp=2", 1, 12, 4)),
    ],
)
def test_what_the_flags_leave_open_fits_the_machine(monkeypatch, device, count, job, flags, wanted):
    monkeypatch.setattr(sizes, "usable_cores", lambda: count)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    found = Sizes.of(Options(model="any", **flags), job, device)
    assert (found.layout.spec(), found.zero, found.batch, found.microbatches) == wanted


def test_learning_rate_warms_up_then_falls_to_a_tenth():
    rate = LearningRate(peak=1.0, warmup=2, decay="cosine", steps=6)
    assert [rate.at(step) for step in (1, 2, 4, 6)] == pytest.approx([0.5, 1, 0.55, 0.1])
    assert LearningRate(peak=1.0, warmup=0, decay="linear", steps=1).at(1) == 1
