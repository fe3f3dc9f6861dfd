"""torchrun's restarts with `--resume`, on two hosts made of namespaces. It needs root, and too long for `make test`.

python -m tests.internode.restarts      # part of `make kills`
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import rankwise as rw
from tests.internode.namespaces import ADDRESSES, TwoHosts
from tests.models import assert_same_weights
from tests.train.command import logged, save_model, train, weights
from tests.train.texts import TEXT

STEPS = 60
FLAGS = f"--optimizer sgd --lr 0.01 --batch 4 --seq 16 --steps {STEPS} --zero 1 --save-every 5 --resume"
STATIC = f"--nnodes 2 --master-addr {ADDRESSES[0]} --node-rank {{host}}"
ELASTIC = (
    f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400 --rdzv-id run --local-addr {{address}} "
    "--rdzv-conf is_host={is_host},keep_alive_interval=2,last_call_timeout=15"
)


def disturbed(out, rendezvous, loses_host):
    """Kills host 1's rank after the first save, and with `loses_host` its torchrun too. Returns host 0's output."""
    environment = {**os.environ, "PYTHONPATH": str(Path(rw.__file__).parents[1])}
    command = f"-m -- rankwise train --device cpu --model model --data data.txt {FLAGS} --out {out} --log {out}.log"
    with contextlib.closing(TwoHosts()) as hosts:
        agents = []
        for host, address in enumerate(ADDRESSES):
            place = rendezvous.format(host=host, address=address, is_host=host == 0)
            words = f"-m torch.distributed.run --nproc-per-node 1 --max-restarts 3 {place} {command}".split()
            with open(f"{out}.{host}", "w") as said:
                line = hosts.command(host, sys.executable, *words)
                agents.append(subprocess.Popen(line, env=environment, stdout=said, stderr=said))
        while not any(Path(out).glob("checkpoints/save-*")):
            assert agents[0].poll() is None, Path(f"{out}.0").read_text()
            time.sleep(0.005)
        (torchrun,) = psutil.Process(agents[1].pid).children()
        for process in [torchrun] * loses_host + torchrun.children():
            process.kill()
        status = agents[0].wait(300)
        agents[1].wait(60)
    said = Path(f"{out}.0").read_text()
    assert status == 0 and "resumed    after step" in said, said
    assert [line["step"] for line in logged(Path(f"{out}.log"))] == list(range(1, STEPS + 1))
    return said


def main():
    os.environ["RANKWISE_TOKENS"] = os.path.abspath("cache")
    save_model("model", layers=2)
    Path("data.txt").write_text(TEXT[:8000], encoding="utf-8")
    with open("calm.said", "w") as said, contextlib.redirect_stdout(said):
        assert train(f"{FLAGS} --dp 2 --out calm") == 0
    disturbed("same", STATIC, loses_host=False)
    assert_same_weights(weights("same"), weights("calm"), tolerance=0)
    print("A rank was killed, and torchrun's restart ended with the same bits.", flush=True)
    said = disturbed("fewer", ELASTIC, loses_host=True)
    assert said.index("dp: gloo") < said.index("there is one rank"), said
    assert_same_weights(weights("fewer"), weights("calm"))
    print("A host was lost, and the other ended with the same weights, to rounding.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
