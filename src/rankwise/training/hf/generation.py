"""Generation through a transformers model's own `generate`, with the model split over the default group."""

import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from transformers import TextStreamer

from rankwise.errors import InputError
from rankwise.tensor_parallel import SplitModel, split_model
from rankwise.training.hf.blocks import find_blocks
from rankwise.training.hf.loading import open_model, open_tokenizer
from rankwise.training.hf.tensor_plan import plan_for


@dataclass(frozen=True)
class Request:
    """What to generate. A sampling setting that is None is the model's own."""

    prompt: str
    max_new_tokens: int
    chat: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def sampling(self) -> dict[str, Any]:
        if self.temperature == 0:
            return {"do_sample": False}
        given = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        given = {name: value for name, value in given.items() if value is not None}
        return {"do_sample": True, **given} if given else {}


def load_split(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[Any, SplitModel]:
    """This rank's slice of a model, ready for inference. It reads only that slice, where the files allow."""
    model, weights = open_model(name)
    split = split_model(model, plan_for(model, find_blocks(model), dist.get_world_size()), dist.group.WORLD)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # not the buffers: rotary tables need fp32
    if weights is not None:
        weights.fill(model, split.shards, device)
    return model.to(device).eval().requires_grad_(False), split


def generate_ids(model: Any, split: SplitModel, ids: torch.Tensor, request: Request, streamer: Any = None) -> list[int]:
    """The new tokens. Every rank sees the same logits and the same random numbers, so all choose alike."""
    if request.seed is None:
        torch.seed()
    else:
        torch.manual_seed(request.seed)
    split.share_random_state(ids.device)
    with torch.inference_mode():
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            streamer=streamer,
            # A stream has no beams, and ranks that each watched their own clock would stop at different tokens.
            num_beams=1,
            max_time=None,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **request.sampling(),
        )
    return sequences[0, ids.shape[1] :].tolist()


def stream(name: str, request: Request, device_kind: str, precision: str) -> None:
    """One rank's part in `rankwise generate`. The first rank prints."""
    device = torch.device(device_kind)
    tokenizer = open_tokenizer(name)
    ids = _encode(tokenizer, request)
    model, split = load_split(name, device, torch.bfloat16 if precision == "bf16" else torch.float32)
    request = replace(request, max_new_tokens=_room(model, len(ids), request.max_new_tokens))
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.eos_token_id
    prints = dist.get_rank() == 0
    streamer = TextStreamer(tokenizer, skip_prompt=request.chat, skip_special_tokens=True) if prints else None
    start = time.perf_counter()
    count = len(generate_ids(model, split, torch.tensor([ids], device=device), request, streamer))
    if prints:
        rate = count / (time.perf_counter() - start)
        print(f"{count} new tokens, {rate:.1f} a second, at tp={dist.get_world_size()}", file=sys.stderr, flush=True)


def _encode(tokenizer: Any, request: Request) -> list[int]:
    if request.chat:
        if not tokenizer.chat_template:
            raise InputError("This model's tokenizer has no chat template. Leave out --chat.")
        messages = [{"role": "user", "content": request.prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    if ids := tokenizer.encode(request.prompt, verbose=False):
        return ids
    raise InputError(f"The prompt {request.prompt!r} has no tokens. Give some text to continue.")


def _room(model: Any, prompt_length: int, wanted: int) -> int:
    """How many of the `wanted` tokens fit in the model's context."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not context or context < 0 or prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise InputError(f"The prompt has {prompt_length} tokens, and the model's context holds {context}. Shorten it.")
    if dist.get_rank() == 0:
        print(f"The model's context of {context} has room for {context - prompt_length} new tokens.", file=sys.stderr)
    return context - prompt_length
