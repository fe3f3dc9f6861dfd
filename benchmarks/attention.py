"""Time attention, forward and backward, as a share of the measured matmul rate and beside torch's SDPA.

    python -m benchmarks.attention --small
    python -m benchmarks.attention --threads 2 --dtype bf16

Only useful arithmetic counts: two products forward and four backward, over the pairs of tokens that the mask allows.
The matmul rate is the best of torch's and ours in that dtype. One thread is timed by its CPU time.
"""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F

from rankwise.ops.attention import attention, causal_mask, document_starts
from rankwise.ops.matmul import matmul
from rankwise.tables import format_table

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Rows, tokens, heads, key heads, head width, tokens in a document, window.
SMALL = {
    "4 x 512": (4, 512, 9, 3, 64, None, None),
    "2,048 in documents of 150": (1, 2048, 9, 3, 64, 150, None),
    "2,048, width 128": (1, 2048, 4, 2, 128, None, None),
}
LARGE = {
    "4 x 64": (4, 64, 9, 3, 64, None, None),
    "4,096": (1, 4096, 9, 3, 64, None, None),
    "4,096, window 512": (1, 4096, 9, 3, 64, None, 512),
}


def best_seconds(work, repeats):
    clock, times = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def matmul_rate(dtype, repeats):
    """In FLOP/s. torch's is tried on a small product first, since without bf16 instructions it takes minutes."""

    def rate(multiply, size):
        left, right = (torch.randn(size, size).to(dtype) for _ in range(2))
        return 2 * size**3 / best_seconds(partial(multiply, left, right), 2 * repeats)

    ours = rate(matmul, 1024)
    return max(ours, rate(torch.mm, 1024)) if rate(torch.mm, 256) > ours / 10 else ours


def measure(case, dtype, repeats):
    """Our FLOP/s, and SDPA's."""
    rows, tokens, heads, key_heads, width, document, window = case
    operands = [torch.randn(rows, tokens, each, width).to(dtype).transpose(1, 2) for each in (heads, *[key_heads] * 2)]
    operands, index = [each.requires_grad_() for each in operands], torch.arange(tokens)
    mask = causal_mask(index, document and document_starts(index[None] % document), window)
    dense = mask.dense(slice(None), range(tokens))
    options = {"attn_mask": dense} if document or window else {"is_causal": True}
    ours, torchs = partial(attention, mask=mask), partial(F.scaled_dot_product_attention, enable_gqa=True, **options)

    def step(function):
        out = function(*operands)
        torch.autograd.grad(out, operands, out.detach())

    work = 6 * 2 * width * rows * heads * int(dense.sum())
    return [work / best_seconds(partial(step, function), repeats) for function in (ours, torchs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="fewer cases and repeats, in under a minute")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    repeats, rows = 2 if options.small else 5, []
    for name in options.dtype:
        peak = matmul_rate(DTYPES[name], repeats)
        for label, case in (SMALL if options.small else SMALL | LARGE).items():
            rates = measure(case, DTYPES[name], repeats)
            cells = [f"{rate / 1e9:.0f} ({rate / peak:.0%})" for rate in rates]
            rows.append([label, name, f"{peak / 1e9:.0f}", *cells, f"{rates[0] / rates[1]:.1f}x"])
    header = ["Tokens", "dtype", "matmul GFLOP/s", "rankwise", "torch SDPA", "speed-up"]
    print(*format_table([header, *rows], "<<>>>>"), sep="\n")


if __name__ == "__main__":
    main()
