"""`rankwise check` from a shell."""

import json
import shlex
import socket
from importlib.util import find_spec

import pytest

from rankwise.cli.app import run
from rankwise.diagnostics.check.settings import Decode, read_decode
from rankwise.diagnostics.collectives import COLLECTIVES
from rankwise.errors import InputError
from tests.diagnostics.harness import FAULTY, SMALL_FLAGS, check, command, command_in_pool


def run_with_faults(ranks, faults, *arguments):
    return ranks.run(1, command_in_pool, arguments, [{"FAULTS": faults}], backend=None, fresh=True)[0]


def test_a_failure_replays_and_no_model_library_is_loaded(ranks, tmp_path):
    faults = json.dumps([{"pattern": "flip", "receiver": 2, "count": 512, "place": 77, "bit": 13}])
    flags = ["--ranks", 3, "--communicator", FAULTY, "--steps", 4, "--seed", 3, *SMALL_FLAGS]
    status, output, _ = run_with_faults(ranks, faults, "check", *flags, "--json", tmp_path / "first.json")
    report = json.loads((tmp_path / "first.json").read_text())
    assert (status, report["verdict"], report["suspects"]) == (1, "CORRUPT", [2])
    failure = report["failures"][1]
    assert report["failures"][0]["replay"] in output and "Suspects: rank 2" in output

    replay = shlex.split(failure["replay"])[1:]
    status, _, imports = command(*replay, "--json", tmp_path / "again.json", FAULTS=faults, PYTHONPROFILEIMPORTTIME="1")
    again = json.loads((tmp_path / "again.json").read_text())["failures"][0]
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 1
    assert modules & {"torch", "transformers", "datasets"} == {"torch"}
    assert all(again[key] == failure[key] for key in ("collective", "shape", "dtype", "index", "got", "wanted"))


def test_the_survivors_report_the_death_of_rank_0(ranks, tmp_path):
    faults = json.dumps([{"pattern": "die", "sender": 0, "calls": [6]}])
    flags = ["--ranks", 3, "--communicator", FAULTY, *SMALL_FLAGS, "--json", tmp_path / "report.json"]
    status, output, errors = run_with_faults(ranks, faults, "check", *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (status, report["verdict"], report["suspects"]) == (1, "HUNG", [0])
    assert output.count("HUNG") == 1 and "Traceback" not in errors


def test_ranks_started_by_hand_show_the_variables_that_differ(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NCCL_DEBUG": "WARN"}
    variables = [job | {"RANK": "0", "NCCL_ALGO": "Ring"}, job | {"RANK": "1", "NCCL_ALGO": "Tree"}]
    arguments = ["check", "--backend", "gloo", "--steps", 1, *SMALL_FLAGS]
    first, second = ranks.run(2, command_in_pool, arguments, variables, backend=None, fresh=True)
    assert (first[0], second[0], second[1]) == (0, 0, "")
    assert "NCCL_ALGO DIFFERS between ranks: Ring on rank 0; Tree on rank 1" in first[1]
    assert "NCCL_DEBUG=WARN" in first[1] and "CLEAN" in first[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --backend glue", "'glue' is unknown"),
        ("check --steps 0", "--steps is 0"),
        ("check --dtype fp7", "'fp7' is unknown"),
        ("check --dtype int8 --data float", "cannot hold"),
        ("check --hidden 8", "Add --workload decode"),
        ("check --workload decode --tokens 1,0", "whole numbers above 0"),
        ("check --replay all_reduce,bfloat16,8,draw=x", "describes no call"),
        ("check --layout tp=2 --ranks 3", "3"),
        ("check --json /no/such/folder/report.json", "cannot be written"),
        ("bench -b 8Q", "not a size"),
        ("bench -b 1M -e 1K", "Swap them"),
        ("bench -f 1", "above 1"),
        ("bench --against glue", "--against glue"),
        ("bench --plot picture.txt", "no picture format"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert run(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(not find_spec("mpi4py"), reason="needs mpi4py")
def test_mpirun_is_not_started_without_a_private_network(ranks):
    arguments, without_unshare = ["bench", "--against", "mpi"], [{"PATH": ""}]
    status, _, errors = ranks.run(1, command_in_pool, arguments, without_unshare, backend=None, fresh=True)[0]
    assert status == 2 and "mpirun" in errors


def test_help_names_every_collective_and_gives_an_example(capsys):
    assert run(["bench", "--help"]) == 0
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {*COLLECTIVES, "example:"} <= set(words)


def refusal(settings):
    with pytest.raises(InputError) as caught:
        check(settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_size": 1 << 50}, "cannot fit in memory"),
        ({"communicator": "no_such_module:factory"}, "does not import"),
        ({"communicator": "builtins:repr"}, "must return an object with all_reduce"),
    ],
)
def test_every_rank_refuses(ranks, settings, message):
    assert all(message in text for text in ranks.run(2, refusal, settings))


def test_a_model_gives_the_decode_figures(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 96, "n_layer": 5, "vocab_size": 60000, "dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    figures, (dtype,) = read_decode("decode", str(tmp_path), "3", {"vocab": 7})
    assert (figures, str(dtype)) == (Decode(hidden=96, vocab=7, all_reduces=10, tokens=(3,)), "torch.float16")
