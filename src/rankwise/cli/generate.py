"""`rankwise generate`: stream text from a model that is split over ranks."""

import math
from typing import Annotated, Literal

from cyclopts import Parameter

from rankwise.distributed import launch
from rankwise.errors import require_range


def generate(
    *,
    model: str,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    tp: int | None = None,
    max_new_tokens: int = 64,
    chat: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    precision: Literal["fp32", "bf16"] = "fp32",
    backend: str = "rankwise",
    device: str | None = None,
) -> None:
    """Continue a prompt with a transformers causal language model, optionally with tensor parallelism.

    For example: rankwise generate --model tuned --chat --prompt "What is rankwise?"

    Args:
        model: A model or a LoRA adapter: a folder written by save_pretrained(), or a name on huggingface.co.
        prompt: The text to continue.
        tp: Ranks to split the model over. If left out, one, or all that torchrun, srun or mpirun started.
        max_new_tokens: Stop after this many tokens, unless the model stops or its context ends first.
        chat: Send the prompt as a user's message through the model's chat template, and print only the reply.
        temperature: Sample at this temperature; 0 is greedy. If left out, the model's own setting, usually greedy.
        top_k: Sample only from this many of the likeliest tokens.
        top_p: Sample from the likeliest tokens that together have this probability.
        seed: The seed, which makes sampling repeatable.
        precision: The dtype of the weights. bf16 takes half the memory.
        backend: The torch.distributed backend: rankwise, gloo or nccl.
        device: cpu or cuda. If left out, the GPU where there is one.
    """
    for flag, count in (("--tp", tp), ("--max-new-tokens", max_new_tokens), ("--top-k", top_k)):
        require_range(flag, count, 1, math.inf)
    require_range("--temperature", temperature, 0, 10**6)
    require_range("--top-p", top_p, 0, 1)
    require_range("--seed", seed, 0, 2**63 - 1)
    with launch.importing():
        from rankwise.generate import Generation, Request

    request = Request(prompt, max_new_tokens, chat, temperature, top_k, top_p, seed)
    kind = launch.choose_device(device)
    job = launch.find_job()
    generation = Generation.prepare(model, request, tp or (job.world_size if job else 1))
    launch.run(generation.stream, kind, precision, ranks=tp, backend=backend, device=kind)
