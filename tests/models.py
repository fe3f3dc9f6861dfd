"""Tiny transformers models, batches for them, and the one-process training that every layout must equal."""

import torch
import transformers

VOCABULARY = 61
_DECODER = dict(
    hidden_size=32,
    intermediate_size=44,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=64,
)
_FAMILIES = {
    "gpt2": (transformers.GPT2LMHeadModel, dict(n_embd=32, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)),
    "llama": (transformers.LlamaForCausalLM, _DECODER),
    "qwen3": (transformers.Qwen3ForCausalLM, _DECODER),
    "gemma2": (transformers.Gemma2ForCausalLM, _DECODER),
}
FAMILIES = list(_FAMILIES)


def tiny_model(family="llama", *, tied=True, layers=4, seed=0, **overrides):
    model_class, sizes = _FAMILIES[family]
    settings = dict(sizes, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=None)
    settings.update(num_hidden_layers=layers, tie_word_embeddings=tied, initializer_range=0.1, **overrides)
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**settings))


def batches(steps=3, size=12, length=9, seed=0):
    """Global batches whose sequences have uneven numbers of valid tokens; the first sequence has none."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for _ in range(steps):
        ids = torch.randint(VOCABULARY, (size, length), generator=generator)
        valid = torch.randint(2, length + 1, (size, 1), generator=generator)
        valid[0] = 0
        made.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) >= valid, -100)})
    return made


def share(batch, rank, size):
    return {name: tensor.tensor_split(size)[rank] for name, tensor in batch.items()}


def train_in_one_process(model, global_batches, optimizer, clip=None):
    """Train `model` in place with plain PyTorch, and return each step's (loss, gradient norm)."""
    stepper = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    history = []
    for batch in global_batches:
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        stepper.step()
        stepper.zero_grad()
        history.append((loss.item(), norm.item()))
    return history


def assert_same_weights(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(dict(got), dict(wanted), atol=tolerance, rtol=0, check_device=False)
