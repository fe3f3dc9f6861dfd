"""The models and batches that training benchmarks run."""

from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch
import transformers

from rankwise.hf.models import HF_LAYERS

ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
LLAMAS = {
    "llama-42m": dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=8),
    "llama-deep": dict(hidden_size=320, intermediate_size=864, num_hidden_layers=20, num_attention_heads=10),
    "llama-tiny": dict(hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4),
}
_MIXTURE = dict(hidden_size=384, num_hidden_layers=4, num_attention_heads=6, num_key_value_heads=2, vocab_size=8192)
MIXTURES = {
    "qwen3-moe-24": ("qwen3_moe", dict(num_experts=24, num_experts_per_tok=4, moe_intermediate_size=256, head_dim=64)),
    "olmoe-64": ("olmoe", dict(num_experts=64, num_experts_per_tok=8, intermediate_size=128, eos_token_id=2)),
}
_VOCABULARIES = {"llama-42m": 8192, "llama-deep": 5000, "llama-tiny": 512}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    seq: int
    microbatches: int
    ranks: int
    device: str

    def config(self):
        return _config(self.model)

    def new_model(self):
        """The same random fp32 weights on every rank: their values do not change the time."""
        return _model(self.model, self.device)

    def matmul_flops(self):
        """Of one step's linear layers: a product forward and two backward. Attention's are left out."""
        layers = [each for each in self.new_model().modules() if HF_LAYERS.output_dim(each) is not None]
        stacked = [weight for name, weight in self.new_model().named_parameters() if ".experts." in name]
        active = sum(weight[0].numel() * self.config().num_experts_per_tok for weight in stacked if weight.dim() == 3)
        return 6 * self.batch * self.seq * (sum(layer.weight.numel() for layer in layers) + active)

    def batches(self):
        """Global batches, the same for every contender."""
        generator, vocabulary = torch.Generator().manual_seed(0), self.config().vocab_size
        while True:
            ids = torch.randint(vocabulary, (self.batch, self.seq), generator=generator).to(self.device)
            yield {"input_ids": ids, "labels": ids}


@cache
def _config(name):
    if name in LLAMAS:
        return transformers.LlamaConfig(vocab_size=_VOCABULARIES[name], use_cache=False, **LLAMAS[name])
    if name in MIXTURES:
        kind, sizes = MIXTURES[name]
        return transformers.AutoConfig.for_model(kind, use_cache=False, **_MIXTURE, **sizes)
    return transformers.AutoConfig.from_pretrained(name, use_cache=False)


@lru_cache(1)  # so that forked ranks need not each build it
def _model(name, device):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(_config(name), dtype=torch.float32).to(device).train()


def share(batch, rank, size):
    return {name: tensor.tensor_split(size)[rank] for name, tensor in batch.items()}
