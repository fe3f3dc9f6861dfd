"""Generation through a transformers model's own `generate`, with the model split over the default group."""

import socket
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.data.chat import ChatTemplate
from rankwise.distributed.agreement import gather_from_all
from rankwise.distributed.group import Group
from rankwise.distributed.launch.resources import share_cores
from rankwise.errors import InputError, UnsupportedError
from rankwise.hf.block_graphs import use_graphs
from rankwise.hf.blocks import find_blocks
from rankwise.hf.dtypes import match_pretrained, pretrained_dtypes
from rankwise.hf.generation import also_stop_at, default_to_eos_padding, generate_tokens, text_streamer
from rankwise.hf.loading import base_of, build_model
from rankwise.hf.lora import open_for_inference
from rankwise.hf.models import HF_LAYERS, context_length, embedding_shape
from rankwise.hf.tensor_plan import plan_for
from rankwise.hf.tokenizer import open_tokenizer
from rankwise.ops.decoding import allocate_weights, use_matvec
from rankwise.ops.matmul import has_matvec
from rankwise.out_of_memory import explaining_out_of_memory
from rankwise.parallel.tensor import SplitModel, split_model
from rankwise.parallel.tensor.partition import SplitError
from rankwise.parallel.tensor.resolve import resolve_plan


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


@dataclass(frozen=True)
class Generation:
    """One run of `rankwise generate`."""

    model: Any
    weights: TensorFiles | None
    tokenizer: Any
    ids: list[int]
    request: Request

    @classmethod
    def prepare(cls, name: str, request: Request, tp: int) -> "Generation":
        """Check all that can be checked before there are ranks, and before any weights are fetched."""
        meta_model, tokenizer = build_model(name), open_tokenizer(name)
        if tp > 1:
            _require_splittable(meta_model, tp)
        ids = _encode(tokenizer, request)
        if base_of(name) is None:  # An adapter may bring a longer embedding.
            _require_fit(meta_model, ids)
        model, weights = open_for_inference(name)
        _require_fit(model, ids)
        if request.chat:
            also_stop_at(model, tokenizer, ChatTemplate(tokenizer).stop_token)
        return cls(model, weights, tokenizer, ids, request)

    @explaining_out_of_memory()
    def stream(self, device_kind: str, precision: str) -> None:
        """One rank's part. The first rank prints."""
        model, device, prints = self.model, torch.device(device_kind), dist.get_rank() == 0
        share_cores(gather_from_all(host := socket.gethostname()).count(host))
        split = load_shard(model, self.weights, device, torch.bfloat16 if precision == "bf16" else torch.float32)
        room = min(_context(model) - len(self.ids), self.request.max_new_tokens)
        if prints and room < self.request.max_new_tokens:
            print(f"The model's context of {_context(model)} has room for {room} new tokens.", file=sys.stderr)
        default_to_eos_padding(model, self.tokenizer)
        request, ids = replace(self.request, max_new_tokens=room), torch.tensor([self.ids], device=device)
        streamer = text_streamer(self.tokenizer, skip_prompt=request.chat) if prints else None
        start = time.perf_counter()
        count = len(generate_ids(model, split, ids, request, streamer))
        if prints:
            rate = count / (time.perf_counter() - start)
            print(f"{count} new tokens, {rate:.1f} a second, at tp={dist.get_world_size()}", file=sys.stderr)


def load_shard(
    model: Any,
    weights: TensorFiles | None,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    own_kernel: bool = True,
) -> SplitModel:
    """Make what `open_model` gave into this rank's shard, ready for inference. It reads only that shard."""
    if own_kernel := own_kernel and has_matvec(device):
        use_matvec(model, HF_LAYERS)
    blocks = find_blocks(model)
    split = split_model(model, plan_for(model, blocks, dist.get_world_size()), Group.world(), HF_LAYERS)
    buffers = dict(allocate_weights(model, dtype, HF_LAYERS)) if own_kernel else {}
    dtypes = pretrained_dtypes(model, dtype, dict(model.named_parameters()))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if weights is not None:
            weights.materialize(name, parameter, split.shards[name], device)
        if parameter.is_floating_point():
            has_buffer = name in buffers and dtypes[name] == dtype
            parameter.data = buffers[name].copy_(parameter) if has_buffer else parameter.data.to(dtypes[name])
    if weights is not None:
        weights.fill_buffers(model, device)
    match_pretrained(model, dtype, training=False)
    model.to(device).eval()
    if own_kernel and blocks:
        use_graphs(model.get_submodule(blocks).children())
    return split


def generate_ids(model: Any, split: SplitModel, ids: torch.Tensor, request: Request, streamer: Any = None) -> list[int]:
    """The new tokens. Every rank sees the same logits and the same random numbers, so all choose alike."""
    if request.seed is None:
        torch.seed()
    else:
        torch.manual_seed(request.seed)
    split.share_random_state(ids.device)
    return generate_tokens(model, ids, request.max_new_tokens, streamer, request.sampling())


def _require_splittable(model: Any, tp: int) -> None:
    try:
        resolve_plan(model, plan_for(model, find_blocks(model), tp), 0, tp, HF_LAYERS)
    except SplitError as error:
        raise UnsupportedError(f"{error.fault} Use a smaller --tp; 1 runs any model.") from None


def _encode(tokenizer: Any, request: Request) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in request.prompt):
        raise InputError(f"The prompt {request.prompt!a} has bytes that are not UTF-8. Convert it, as with iconv.")
    if request.chat:
        if not tokenizer.chat_template:
            raise InputError("This model's tokenizer has no chat template. Leave out --chat.")
        messages = [{"role": "user", "content": request.prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    if ids := tokenizer.encode(request.prompt, verbose=False):
        return ids
    raise InputError(f"The prompt {request.prompt!r} has no tokens. Give some text to continue.")


def _context(model: Any) -> int:
    return context_length(model) or sys.maxsize


def _require_fit(model: Any, ids: list[int]) -> None:
    if len(ids) >= _context(model):
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the model's context holds {_context(model)}. Shorten it."
        )
    if max(ids) >= (vocabulary := embedding_shape(model)[0]):
        raise InputError(
            f"The tokenizer turns the prompt into ids up to {max(ids)}, but the model has only {vocabulary} "
            "embeddings. Use the model's own tokenizer."
        )
