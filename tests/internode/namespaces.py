"""Two hosts on one machine: each has its own network and process namespaces, and one virtual cable joins them."""

import ctypes
import gc
import os
import pickle
import subprocess
import traceback
from datetime import timedelta

import torch.distributed as dist

from rankwise.backend.shm.kernels.compiled import load_kernels
from tests.pool import Ranks

INTERFACE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


class CannotMakeHosts(Exception):
    pass


class TwoHosts:
    """Nothing is named or added outside the namespaces, and all that runs in them ends when they close."""

    def __init__(self):
        self._keepers = []
        try:
            for _ in ADDRESSES:
                self._keepers.append(_start_keeper())
            pair = f"link add {INTERFACE} type veth peer name {INTERFACE} netns /proc/{self._keepers[1].pid}/ns/net"
            self._ip(0, pair)
            for host, address in enumerate(ADDRESSES):
                self._ip(
                    host, f"address add {address}/24 dev {INTERFACE}", "link set lo up", f"link set {INTERFACE} up"
                )
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise CannotMakeHosts(getattr(error, "stderr", None) or str(error)) from None

    def command(self, host, *words):
        """A command line that runs on that host, in the current folder."""
        net, mount, pid = _namespaces(self._keepers[host].pid)
        entering = ["nsenter", f"--net={net}", f"--mount={mount}", f"--pid={pid}", f"--wdns={os.getcwd()}"]
        return [*entering, "env", f"GLOO_SOCKET_IFNAME={INTERFACE}", *words]

    def run(self, ranks, placement, function, *args, timeout=30):
        """Like `ranks.run`, with rank r on host `placement[r]`. A rank that dies gives `Ranks.DIED`."""
        keepers = [self._keepers[host].pid for host in placement]
        return ranks.run(len(placement), _play, keepers, timeout, function, args, backend=None, timeout=timeout + 30)

    def close(self):
        for keeper in self._keepers:
            keeper.communicate()

    def _ip(self, host, *lines):
        command = ["nsenter", f"--net=/proc/{self._keepers[host].pid}/ns/net", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True, capture_output=True)


def cut_the_cable():
    """For a rank."""
    subprocess.run(["ip", "link", "set", INTERFACE, "down"], check=True)


def _start_keeper():
    """The first process of a host. It lives until its input closes, as it also does if this process dies."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    keeper = subprocess.Popen([*_UNSHARE, "sh", "-c", "echo ready; read line"], text=True, **pipes)
    if (said := keeper.stdout.readline()) != "ready\n":
        keeper.communicate()
        raise OSError(said)
    return keeper


def _namespaces(keeper):
    return [f"/proc/{keeper}/ns/{kind}" for kind in ("net", "mnt", "pid_for_children")]


def _play(rank, world, address, keepers, timeout, function, args):
    def enter():
        for descriptor in [os.open(path, os.O_RDONLY) for path in _namespaces(keepers[rank])]:
            if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
                raise OSError(ctypes.get_errno(), "setns failed")
        return _in_child(be_a_rank)  # only a new process is in the new process namespace

    def be_a_rank():
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
        dist.init_process_group("rankwise", address, timedelta(seconds=timeout), world_size=world, rank=rank)
        result = function(*args)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    load_kernels()
    gc.collect()  # a child that collected an earlier test's Gloo would try to join threads that it does not have
    return _in_child(enter)


def _in_child(function):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = True, function()
        except BaseException:
            outcome = False, traceback.format_exc()
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    succeeded, value = pickle.loads(answer) if answer else (True, Ranks.DIED)
    assert succeeded, value
    return value
