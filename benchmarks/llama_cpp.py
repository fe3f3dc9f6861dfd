"""llama.cpp as a peer in `decoding.py`. It needs the gguf package, and `llama-bench` on PATH."""

import json
import os
import shutil
import subprocess

import torch

BINARY = "llama-bench"
# Its two settings that change the speed on a CPU: flash attention, and whether the weights are mapped or read.
_SETTINGS = ["--flash-attn", "0,1", "--mmap", "0,1"]


def can_run(config):
    return config.model_type == "llama" and shutil.which(BINARY) is not None


def write_gguf(model, dtype, path):
    """The model's shape and weights, with no tokenizer. Matrices are in `dtype`; llama.cpp wants vectors in fp32."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        is_bf16 = dtype == torch.bfloat16 and weight.dim() == 2
        data = weight.detach().to(torch.bfloat16 if is_bf16 else torch.float32).view(torch.uint8).numpy()
        kind = gguf.GGMLQuantizationType.BF16 if is_bf16 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Takes turns as a `Team` does. The times are `llama-bench`'s own, which leave out choosing the tokens."""

    loss = None

    def __init__(self, path, prompt_length, tokens):
        test = f"-p 0 -n 0 -pg {prompt_length},{tokens - 1}"  # the prompt's pass gives the first new token
        self._command = [BINARY, "-m", path, *f"{test} -t {os.cpu_count()} -ngl 0 -r 1 -o json".split()]
        best = min(self._run(_SETTINGS), key=lambda row: row["avg_ns"])
        self._best = ["--flash-attn", str(int(best["flash_attn"])), "--mmap", str(int(best["use_mmap"]))]

    def advance(self):
        return self._run(self._best)[0]["avg_ns"] / 1e9

    def _run(self, settings):
        result = subprocess.run([*self._command, *settings], capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"{BINARY} failed:\n{result.stderr}")
        return json.loads(result.stdout)
