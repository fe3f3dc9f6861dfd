"""An unmodified TRL script under `rankwise run --optimize`, beside the same script alone and under torchrun."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from rankwise._compat import onednn_has_bf16

SCRIPT = Path(__file__).with_name("trl_script.py")
PEERS = {
    "one process": [],
    "torchrun": ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
}
OURS = {
    "run --ranks 2": ["-m", "rankwise", "run", "--ranks=2", "--optimize"],
    "run --ranks 1": ["-m", "rankwise", "run", "--ranks=1", "--optimize"],
}


def measure(launcher, kind, options):
    """Seconds in `trainer.train()`, seconds for the whole command, and the mean loss."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, *launcher, SCRIPT, kind, options.model, str(options.rows), out, options.precision]
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stderr)
        metrics = json.loads(Path(out, "metrics.json").read_text())
    print(f"{kind}, {' '.join(launcher[1:]) or 'one process'}: {seconds:.1f} s", file=sys.stderr)
    return metrics["train_runtime"], seconds, metrics["train_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=["sft", "dpo"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if onednn_has_bf16() else "fp32")
    parser.add_argument("--only", nargs="+", choices=PEERS | OURS, default=list(PEERS | OURS))
    options = parser.parse_args()
    table = Table("script", "launcher", "training s", "over best peer", "command s", "over best peer", "loss", box=None)
    for kind in options.kinds:
        results = {name: measure((PEERS | OURS)[name], kind, options) for name in options.only}
        best = [min(results[name][column] for name in PEERS if name in results) for column in (0, 1)]
        for name, (*times, loss) in results.items():
            cells = [
                text for own, peer in zip(times, best, strict=True) for text in (f"{own:.1f}", f"{peer / own:.2f}x")
            ]
            table.add_row(kind, name, *cells, f"{loss:.4f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
