"""Processes that stay alive for the whole test run and play the ranks of any world size."""

import gc
import multiprocessing
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise  # noqa: F401  (registers the backend)


def _play(connection):
    gc.freeze()  # a collection would otherwise walk, and so copy, all that the fork server imported
    torch.set_num_threads(1)
    while job := connection.recv():
        function, args, rank, world, backend, store, timeout = job
        try:
            if backend:
                dist.init_process_group(
                    backend, f"file://{store}", timedelta(seconds=timeout), world_size=world, rank=rank
                )
            else:
                args = (rank, world, f"file://{store}", *args)
            # Not multiprocessing's pickler, which would pass each tensor as a shared-memory file.
            connection.send((True, pickle.dumps(function(*args))))
        except BaseException:
            connection.send((False, traceback.format_exc()))
        # Gloo drops what is in flight at teardown, so wait until every rank has answered.
        connection.recv()
        if dist.is_initialized():
            dist.destroy_process_group()


class _Player:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_play, args=(theirs,))
        self.process.start()
        theirs.close()

    def end(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


class Ranks:
    DIED = "died"

    def __init__(self):
        self._players = []
        # It must outlive the ranks: a FileStore whose folder vanishes as it closes blocks until its timeout.
        self._folder = tempfile.TemporaryDirectory()

    def run(self, world, function, *args, backend="rankwise", fresh=False, timeout=60):
        """Run a module-level `function(*args)` on `world` ranks in a new default group; return their results.

        With `backend=None` no group is made, and the call is `function(rank, world, init_method, *args)`.
        `fresh` uses new processes and ends them afterwards, for tests that kill ranks or patch modules. There, a rank
        that dies gives `Ranks.DIED`; anywhere else it fails the test.
        """
        players = [] if fresh else self._players
        players.extend(_Player() for _ in range(world - len(players)))
        reusable = False
        try:
            store = Path(tempfile.mkdtemp(dir=self._folder.name), "store")
            for rank, player in enumerate(players[:world]):
                player.connection.send((function, args, rank, world, backend, store, timeout))
            results = self._collect(players[:world], time.monotonic() + timeout + 15, may_die=fresh)
            if not fresh:
                for player in players[:world]:
                    player.connection.send("tear down")
                reusable = True
            return results
        finally:
            if not reusable:
                self._end(players)

    def _collect(self, players, deadline, may_die):
        waiting = {player.connection: rank for rank, player in enumerate(players)}
        results, failures = [None] * len(players), []
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, payload = connection.recv()
                except (EOFError, ConnectionResetError):
                    succeeded, payload = (True, pickle.dumps(self.DIED)) if may_die else (False, "the process died")
                if succeeded:
                    results[rank] = pickle.loads(payload)
                else:
                    failures.append(f"rank {rank}: {payload}")
                    deadline = min(deadline, time.monotonic() + 1)
        if waiting:
            failures.append(f"no answer from ranks {sorted(waiting.values())}")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    @staticmethod
    def _end(players):
        while players:
            players.pop().end()

    def close(self):
        self._end(self._players)
        self._folder.cleanup()
