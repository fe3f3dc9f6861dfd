import pytest
import torch

from rankwise.ops.fingerprint import _with_torch, _words, checksums, fingerprint


def random(dtype):
    return (torch.randn(1024, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
def test_slices_add_up_and_the_accelerator_path_agrees(dtype):
    values = random(dtype)
    parts = [int(fingerprint(values[start:stop], start)) for start, stop in [(0, 1), (1, 1), (1, 700), (700, 1024)]]
    assert sum(parts) % 2**64 == int(fingerprint(values)) % 2**64
    width, start = min(dtype.itemsize, 4), 2**33 + 5
    assert _with_torch(_words(values, width), start * (dtype.itemsize // width)) == fingerprint(values, start)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_scaling_negation_and_permutation_show(dtype):
    values = random(dtype)
    variants = [values, values * 2, -values, values.flip(0), values.roll(64), values[1:]]
    assert len({int(fingerprint(each)) for each in variants}) == len(set(checksums(variants).tolist())) == len(variants)
