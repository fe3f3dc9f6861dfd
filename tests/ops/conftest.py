import sys
from functools import cache

import pytest
import torch

from rankwise.ops import gemm, jit, matmul, rowwise, simd


@pytest.fixture(params=["torch", "ours", "onednn"])
def kernel(request, monkeypatch):
    """Sends every matmul to one kernel, whatever the processor and however small."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert matmul.loads(matmul.load_gemm)
    feature = {"ours": "avx2", "onednn": "avx512_f"}.get(request.param)
    monkeypatch.setattr(matmul, "_is_amd_with", lambda asked: asked == feature)
    monkeypatch.setattr(matmul, "_LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_LEAST_SIDE", 1)


@pytest.fixture
def small_kernels(monkeypatch):
    """The row-wise kernels take tensors of any size, and split even those into several tasks."""
    if not rowwise.is_available():
        pytest.skip("the kernels need x86 with AVX2")
    monkeypatch.setattr(rowwise, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(rowwise, "_TASK_ELEMENTS", 100)


@pytest.fixture(scope="module", params=[8, 16], ids="{} lanes".format)
def lanes(request):
    """Kernels of the other width are compiled anew and not cached. LLVM splits vectors that are too wide."""
    gemm.load_gemm()
    with pytest.MonkeyPatch.context() as patch:
        if request.param != simd.LANES:
            patch.setattr(simd, "LANES", request.param)
            patch.setattr(jit, "_cache_folder", lambda _: None)
            for name in ("vectors", "blocks"):
                patch.delitem(sys.modules, f"rankwise.ops.gemm.{name}")
            for module, loader in ((gemm, "load_gemm"), (rowwise, "load_rowwise")):
                patch.setattr(module, loader, cache(getattr(module, loader).__wrapped__))
        yield
