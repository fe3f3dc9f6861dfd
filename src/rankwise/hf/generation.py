"""Calls a transformers model's own `generate` in a way that keeps tensor-parallel ranks in step."""

from typing import Any

import torch
from torch import Tensor

# Whatever the model's own settings say, a stream is one sequence. Ranks that each watched their own clock would stop at
# different tokens, and a cache of fixed size would be made for all of the heads.
_OVERRIDES = dict(
    num_beams=1,
    num_return_sequences=1,
    return_dict_in_generate=False,
    max_length=None,
    max_time=None,
    cache_implementation=None,
)


def generate_tokens(model: Any, ids: Tensor, max_new_tokens: int, streamer: Any, sampling: dict[str, Any]) -> list[int]:
    """The tokens that follow one prompt."""
    settings = _OVERRIDES | sampling | {"max_new_tokens": max_new_tokens, "streamer": streamer}
    with torch.inference_mode():
        sequences = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return sequences[0, ids.shape[1] :].tolist()


def default_to_eos_padding(model: Any, tokenizer: Any) -> None:
    """`generate` would do the same, with a warning."""
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.eos_token_id


def also_stop_at(model: Any, tokenizer: Any, token: str | None) -> None:
    """A base model's settings do not know the token that ends a turn of the chat template that it was given."""
    known = model.generation_config.eos_token_id
    known = known if isinstance(known, list) else [] if known is None else [known]
    if token and (added := tokenizer.convert_tokens_to_ids(token)) not in known:
        model.generation_config.eos_token_id = [*known, added]


def text_streamer(tokenizer: Any, skip_prompt: bool) -> Any:
    """Prints tokens to standard output as they are generated."""
    from transformers import TextStreamer

    return TextStreamer(tokenizer, skip_prompt=skip_prompt, skip_special_tokens=True)
