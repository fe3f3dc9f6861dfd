"""Each variant of the GEMM kernel. Small integers multiply exactly, so its only rounding is that of the result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.ops.eligibility import has_avx2
from rankwise.ops.gemm import gemm_into
from rankwise.ops.variant import Variant, native_variant

pytestmark = pytest.mark.skipif(not has_avx2(), reason="the kernel needs x86 with AVX2")
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
layouts = st.sampled_from(["dense", "sliced", "spaced", "transposed"])


@pytest.fixture(scope="module", params=[Variant(8), Variant(16), Variant(16, True, True), Variant(16, True)], ids=str)
def variant(request):
    if request.param == Variant(16, True) != native_variant(True):
        pytest.skip("this processor has no bf16 dot product")
    return request.param


def matrix(rows, columns, dtype, layout="dense"):
    """Surrounded by NaN where the layout leaves gaps."""
    if layout == "transposed":
        return matrix(columns, rows, dtype, "sliced").t()
    values = torch.randint(-9, 10, (rows, columns), generator=torch.Generator().manual_seed(rows + columns)).to(dtype)
    wide = values.new_full((rows + 1, 2 * columns + 1), torch.nan)[:-1]
    return {"dense": values, "sliced": wide[:, 1 : columns + 1], "spaced": wide[:, 1::2]}[layout].copy_(values)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(*[st.sampled_from([1, 5, 16, 24, 37, most]) for most in (263, 531, 801)]),
    st.tuples(dtypes, dtypes, dtypes),
    st.tuples(layouts, layouts),
    st.sampled_from([None, "bias", "out"]),
)
def test_any_shape_and_strides(variant, shape, kinds, both_layouts, start):
    rows, depth, columns = shape
    left_dtype, right_dtype = [torch.bfloat16] * 2 if variant.is_paired else kinds[:2]
    left, right = matrix(rows, depth, left_dtype, both_layouts[0]), matrix(depth, columns, right_dtype, both_layouts[1])
    guarded = matrix(rows + 2, columns, kinds[2])
    out, wanted = guarded[1:-1], guarded.clone()
    addend = {None: None, "bias": matrix(1, columns, kinds[0])[0], "out": out}[start]
    wanted[1:-1] = left.double() @ right.double() + (0 if addend is None else addend.double())
    gemm_into(out, left, right, addend, variant)
    assert guarded.equal(wanted)


def test_bits_do_not_depend_on_the_threads(variant, monkeypatch):
    left, right = matrix(263, 531, torch.bfloat16).sin(), matrix(531, 801, torch.bfloat16, "transposed").sin()

    def product(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        gemm_into(out := torch.empty(263, 801, dtype=torch.bfloat16), left, right, None, variant)
        return out

    alone = product(1)
    torch.testing.assert_close(alone.double(), left.double() @ right.double(), rtol=2**-8, atol=1e-4)
    assert product(4).equal(alone)
