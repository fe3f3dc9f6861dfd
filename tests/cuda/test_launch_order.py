"""Ranks that leave ZeRO-3's predicted order, at random, must still launch their collectives in one order.

A predicted pass asks no other rank anything, so each rank's runs alone here, and only records its calls.
"""

import random
from collections import deque
from contextlib import suppress
from itertools import product

import pytest
import torch

from rankwise.distributed.group import Group
from rankwise.distributed.roles import ROLE_AXES, Roles
from rankwise.parallel.data.lockstep import NextOp
from rankwise.parallel.data.prediction import Misprediction, PredictedLockstep

RANKS = [dict(zip(("tp", "cp", "ep", "dp"), place, strict=True)) for place in product(range(2), repeat=4)]


def assert_one_order(of_ranks):
    """NCCL may deadlock unless the calls would also finish if each one blocked until all its ranks had made it.

    A call is a name and its ranks.
    """
    queues = [deque(calls) for calls in of_ranks]
    while any(queues):
        ready = [q[0] for q in queues if q and all(queues[rank] and queues[rank][0] == q[0] for rank in q[0][1])]
        assert ready, [queue and queue[0] for queue in queues]
        for rank in ready[0][1]:
            queues[rank].popleft()


def peers(place, role):
    others = [axis for axis in place if axis not in ROLE_AXES[role]]
    return tuple(rank for rank, other in enumerate(RANKS) if all(other[axis] == place[axis] for axis in others))


def run_pass(lockstep, call, place, seed):
    """With a `seed`, ranks drop or repeat whatever they can without their peers waiting in vain."""

    def times(name, *axes):
        chance = random.Random(f"{seed} {name} {[place[axis] for axis in axes]}")
        return range(1 if seed is None else chance.choice([0, 1, 1, 1, 2]))

    lockstep.sync(NextOp.FORWARD)
    for block in range(6):
        for _ in times(f"gather {block}", *place):
            lockstep.sync(NextOp.GATHER, block)
        for role, *axes in (("tensor", "cp", "ep", "dp"), ("context", "ep", "dp"), ("expert", "dp"), ("data",)):
            for _ in times(f"{role} {block}", *axes):
                call(role)
        for _ in times(f"reduce {block}", *place):
            if lockstep.sync(NextOp.REDUCE, block):
                lockstep.join_reduction(block)
    lockstep.confirm_pass(lambda: torch.tensor(False))


def launches(place, seed):
    roles, calls = Roles(*(Group() for _ in Roles._fields)), []
    lockstep = PredictedLockstep(roles, lambda: False)
    lockstep.gather = lambda block: calls.append((f"gather {block}", peers(place, "gradient")))
    lockstep.join_reduction = lambda block: calls.append((f"reduce {block}", peers(place, "gradient")))

    def call(role):
        getattr(roles, role).announce()
        calls.append((role, peers(place, role)))

    for step_seed in (None, None, seed):
        calls.clear()
        with suppress(Misprediction), lockstep.step():
            run_pass(lockstep, call, place, step_seed)
            lockstep.confirm_step(lockstep.has_changed)
    return calls


@pytest.mark.parametrize("seed", range(8))
def test_ranks_that_differ_launch_in_one_order(seed):
    assert_one_order([launches(place, seed) for place in RANKS])
