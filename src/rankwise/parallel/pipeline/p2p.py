"""Sends activations and gradients between stages, in an order that no backend can deadlock on."""

import pickle
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.parallel.pipeline.serialization import TensorMeta, pack, unpack
from rankwise.schedules import Action

_HEADER_BYTES = 2048
_LENGTH = struct.Struct("q")


class _Message(NamedTuple):
    pickled: bytes
    tensors: list[Tensor]
    metas: list[tuple[TensorMeta, bool]]  # with whether each requires a gradient
    works: list[Any]
    acks: list[Action]


class P2P:
    """The messages of one step, each named by the action that makes it.

    `order` is a topological order of all ranks' actions, the same on every rank. Where the backend needs it, a rank
    starts its transfers in that order, so two ranks never wait on each other's later transfer. Headers take the
    group's side channel, so that reading one never waits for a device.
    """

    def __init__(self, group: Group, order: Sequence[Action], stage_ranks: Sequence[int]) -> None:
        self._group, self._stage_ranks = group, stage_ranks
        self._positions = {action: position for position, action in enumerate(order)}
        self._expected = deque(
            action for action in order if self._destination(action) == group.rank != stage_ranks[action.stage]
        )
        self._arrived: dict[Action, _Message] = {}
        self._unacked: dict[Action, list[tuple[Any, Tensor]]] = {}
        self._to_ack: list[list[Action]] = [[] for _ in range(group.size)]

    @property
    def _is_ordered(self) -> bool:
        """NCCL runs a rank's sends and receives in turn on one stream, and each blocks until its partner runs."""
        return self._group.p2p_device.type != "cpu"

    def _destination(self, action: Action) -> int | None:
        stage = action.stage + (1 if action.kind == "F" else -1)
        return self._stage_ranks[stage] if action.kind != "W" and 0 <= stage < len(self._stage_ranks) else None

    def send(self, action: Action, contents: Any) -> None:
        """Start sending any object with tensors in it to the stage that follows `action`."""
        pickled, tensors = pack(contents)
        metas = [(TensorMeta.of(tensor), tensor.requires_grad) for tensor in tensors]
        tensors, peer = [tensor.detach() for tensor in tensors], self._destination(action)
        if peer is None or peer == self._group.rank:
            self._arrived[action] = _Message(pickled, tensors, metas, [], [])
            return
        while self._is_ordered and self._expected and self._positions[self._expected[0]] < self._positions[action]:
            self._start_receiving(self._expected[0])
        # Gloo cannot say whether a send is over. An ack lets the sender free its buffer without risking a wait.
        acks, self._to_ack[peer] = self._to_ack[peer], []
        buffers = _frame(pickle.dumps((pickled, metas, acks)))
        device = self._group.p2p_device
        buffers += [each.to(TensorMeta.of(each).placement(device)).contiguous() for each in tensors if each.numel()]
        self._group.announce()
        self._unacked[action] = [(self._group.send(buffer, peer), buffer) for buffer in buffers]

    def recv(self, action: Action) -> Any:
        """Wait for what `action` sent. Its tensors are leaves, which require gradients if the sender's did."""
        peer = self._stage_ranks[action.stage]
        while action not in self._arrived:
            due = (each for each in self._expected if self._is_ordered or self._stage_ranks[each.stage] == peer)
            self._start_receiving(next(due))
        message = self._arrived.pop(action)
        for work in message.works:
            work.wait()
        self._to_ack[peer].append(action)
        self._release(message.acks)
        tensors = [
            tensor.to(meta.placement(self._group.device)).requires_grad_(needs_grad)
            for tensor, (meta, needs_grad) in zip(message.tensors, message.metas, strict=True)
        ]
        return unpack(message.pickled, tensors)

    def finish(self) -> None:
        self._release(list(self._unacked))

    def _release(self, sent: list[Action]) -> None:
        for action in sent:
            for work, _ in self._unacked.pop(action):
                work.wait()

    def _start_receiving(self, action: Action) -> None:
        self._expected.remove(action)
        peer = self._stage_ranks[action.stage]
        self._group.announce()
        header = self._read(_HEADER_BYTES, peer)
        if (overflow := _LENGTH.size + _LENGTH.unpack_from(header)[0] - _HEADER_BYTES) > 0:
            header += self._read(overflow, peer)
        pickled, metas, acks = pickle.loads(header[_LENGTH.size :])
        tensors = [meta.empty(self._group.p2p_device) for meta, _ in metas]
        works = [self._group.recv(tensor, peer) for tensor in tensors if tensor.numel()]
        self._arrived[action] = _Message(pickled, tensors, metas, works, acks)

    def _read(self, count: int, peer: int) -> bytearray:
        data = bytearray(count)
        self._group.recv(torch.frombuffer(data, dtype=torch.uint8), peer).wait()
        return data


def _frame(header: bytes) -> list[Tensor]:
    """One buffer of fixed size that starts with the length, and a second if the header does not fit in it."""
    data = torch.frombuffer(bytearray(_LENGTH.pack(len(header)) + header).ljust(_HEADER_BYTES), dtype=torch.uint8)
    return [buffer for buffer in (data[:_HEADER_BYTES], data[_HEADER_BYTES:]) if len(buffer)]
