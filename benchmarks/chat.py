"""One epoch of chats of uneven length, from the command to the saved model, beside TRL's SFTTrainer.

Both use every core, about the same tokens a step, and bf16 only where the processor has it. The learning rate is
constant, since TRL's decay ends a step short of its final rate, which shows in a short run. TRL runs both grouped by
length and packed, and the speed-up is over the quicker. Neither has its data cached. Memory is the highest sum of PSS
over a command's processes. The held-out loss is plain transformers', on the replies.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import transformers
from peft import PeftModel
from rich.console import Console
from rich.table import Table

from rankwise.distributed.launch.resources import has_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ, ROWS = 640, 2
PEERS = {"grouped": "TRL, grouped by length", "packed": "TRL, packed"}
RATES = {0: 1e-4, 16: 5e-4}  # by LoRA rank
SAMPLE_SECONDS = 1  # reading PSS takes a core for tens of milliseconds


def make_chats(words, count, tokenizer, generator):
    """The user quotes Python's manual and the assistant continues it, for one or two turns."""
    chats = []
    while len(chats) < count:
        messages, start = [], generator.randrange(len(words) - SEQ)
        for _ in range(generator.choice((1, 1, 2))):
            size = 4 + int(generator.lognormvariate(3.7, 0.7))
            middle, stop = start + size * 6 // 10, start + size
            messages.append({"role": "user", "content": "Continue: " + " ".join(words[start:middle])})
            messages.append({"role": "assistant", "content": " ".join(words[middle:stop])})
            start = stop
        if len(tokens_of(messages, tokenizer)) <= SEQ:
            chats.append(messages)
    return chats


def tokens_of(messages, tokenizer, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@torch.no_grad()
def held_out_loss(base, tuned, chats, tokenizer):
    """Each reply through its end-of-turn token."""
    is_adapter = Path(tuned, "adapter_config.json").exists()
    model = transformers.AutoModelForCausalLM.from_pretrained(base if is_adapter else tuned, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, tuned) if is_adapter else model
    total = count = 0
    for messages in chats:
        ids = tokens_of(messages, tokenizer)
        labels = [-100] * len(ids)
        for turn in range(1, len(messages), 2):
            start = len(tokens_of(messages[:turn], tokenizer, add_generation_prompt=True))
            stop = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:stop] = ids[start:stop]
        trained = len(labels) - labels.count(-100)
        total += model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * trained
        count += trained
    return total / count


def measure(arguments):
    """Seconds and peak bytes."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        variables = os.environ | {"RANKWISE_TOKENS": cache, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        began, peak = time.perf_counter(), 0
        run = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output, env=variables)
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [run, *run.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                run.wait(SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        if run.returncode:
            output.seek(0)
            raise SystemExit(output.read())
    return seconds, peak


def commands(model, data, folder, lora, tokens, chats, peers):
    """Each contender's arguments and output folder."""
    for name, packed in ((PEERS[peer], peer == "packed") for peer in peers):
        out, batch = folder / f"trl-{packed}-{lora}", ROWS if packed else round(ROWS * SEQ * chats / tokens)
        run = dict(model=model, data=str(data), out=str(out), seq=SEQ, batch=batch, packed=packed, lora=lora)
        run |= dict(lr=RATES[lora], bf16=has_bf16("cpu"))
        yield name, ["-m", "benchmarks.trl_sft", json.dumps(run)], out
    out = folder / f"rankwise-{lora}"
    yield "rankwise", [*rankwise(model, data, lora), "--warmup", 0, "--decay", "none", "--out", out], out


def rankwise(model, data, lora, seq=SEQ):
    flags = f"--device cpu --seq {seq} --batch {ROWS} --lr {RATES[lora]}" + (f" --lora {lora}" if lora else "")
    return ["-m", "rankwise", "train", "--model", model, "--data", data, *flags.split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=256, help="how many to train on; each has about 160 tokens")
    parser.add_argument("--tiny", action="store_true", help="a model of two small random layers, to check the script")
    parser.add_argument("--only", choices=["whole", "lora"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="TRL's ways of batching")
    parser.add_argument("--held-out", type=int, default=32, help="how many chats the loss is measured on")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words = " ".join(dict.fromkeys(topics.values())).split()
    cut = len(words) * 9 // 10
    chats = make_chats(words[:cut], options.chats, tokenizer, generator)
    held_out = make_chats(words[cut:], options.held_out, tokenizer, generator)
    tokens = sum(len(tokens_of(messages, tokenizer)) for messages in chats)
    table = Table("trained", "contender", "seconds", "peak memory (GB)", "held-out loss", "speed-up", box=None)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), MODEL
        data = folder / "chats.jsonl"
        data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
        if options.tiny:
            sizes = dict(num_hidden_layers=2, hidden_size=36, intermediate_size=64, head_dim=4)
            config, model = transformers.AutoConfig.from_pretrained(MODEL, **sizes), str(folder / "tiny")
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
            tokenizer.save_pretrained(model)
        before = held_out_loss(model, model, held_out, tokenizer)  # This also downloads the model.
        # Untimed: it compiles our kernels, which a machine does once.
        measure([*rankwise(model, data, 16, seq=128), "--steps", 1])
        for kind, lora in (("whole", 0), ("lora", 16)):
            if options.only not in (None, kind):
                continue
            contenders = commands(model, data, folder, lora, tokens, len(chats), options.peers)
            rows = []
            for name, arguments, out in contenders:
                rows.append((name, *measure(arguments), out))
                print(f"{kind}, {name}: {rows[-1][1]:.1f} s", file=sys.stderr)
            best = min(seconds for _, seconds, _, _ in rows[:-1])
            for name, seconds, peak, out in rows:
                loss = held_out_loss(model, out, held_out, tokenizer)
                table.add_row(
                    kind, name, f"{seconds:.1f}", f"{peak / 1e9:.2f}", f"{loss:.4f}", f"{best / seconds:.2f}x"
                )
    precision = "bf16" if has_bf16("cpu") else "fp32"
    print(f"{len(chats)} chats, {tokens:,} tokens, {precision}; the held-out loss was {before:.4f} before training")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
