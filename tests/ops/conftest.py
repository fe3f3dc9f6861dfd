from functools import cache

import pytest
import torch

from rankwise.ops import jit, matmul, rowwise, simd
from rankwise.ops.variant import Variant


@pytest.fixture(params=["torch", "ours", "onednn"])
def kernel(request, monkeypatch):
    """Sends every matmul to one kernel, whatever the processor and however small."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert matmul.loads(matmul.load_gemm)
    feature = {"ours": "avx2", "onednn": "avx512_f"}.get(request.param)
    monkeypatch.setattr(matmul, "_is_amd_with", lambda asked: asked == feature)
    monkeypatch.setattr(matmul, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_MIN_SIDE", 1)


@pytest.fixture
def dot_product(monkeypatch):
    """Chooses matmuls as on AMD with AVX512-BF16, and emulates that. Returns the variants of our GEMM that have run."""
    if not matmul.has_avx2():
        pytest.skip("the kernels need x86 with AVX2")
    variants, gemm_into = [], matmul.gemm_into
    for name, replacement in {
        "_is_amd_with": lambda feature: feature == "avx2",
        "has_fast_bf16": lambda: True,
        "has_amx": lambda: False,
        "native_variant": lambda is_bf16=False: Variant(16, is_bf16, is_bf16),
        "gemm_into": lambda *arguments: (variants.append(arguments[-1]), gemm_into(*arguments)),
        "_MIN_MULTIPLICATIONS": 1,
        "_MIN_SIDE": 1,
    }.items():
        monkeypatch.setattr(matmul, name, replacement)
    return variants


@pytest.fixture
def small_kernels(monkeypatch):
    """The row-wise kernels take tensors of any size, and split even those into several tasks."""
    if not rowwise.is_available():
        pytest.skip("the kernels need x86 with AVX2")
    monkeypatch.setattr(rowwise, "_MIN_ELEMENTS", 1)
    monkeypatch.setattr(rowwise, "_TASK_ELEMENTS", 100)


@pytest.fixture(scope="module", params=[8, 16], ids="{} lanes".format)
def lanes(request):
    """Kernels of the other width are compiled anew and not cached. LLVM splits vectors that are too wide."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != simd.LANES:
            patch.setattr(simd, "LANES", request.param)
            patch.setattr(jit, "_cache_folder", lambda _: None)
            patch.setattr(rowwise, "load_rowwise", cache(rowwise.load_rowwise.__wrapped__))
        yield
