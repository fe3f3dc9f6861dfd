"""The header that a rank publishes with each collective, and the message for headers that do not fit together."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, Place, as_list, make_call, split_by_peer
from rankwise.backend.errors import MismatchError
from rankwise.backend.opcodes import Pattern, patterns
from rankwise.errors import name_ranks, outvoted

Sizes = int | tuple[int, ...]  # the bytes of one tensor, or of each in a list

_ROOTED = (Kind.REDUCE, Kind.BROADCAST, Kind.GATHER, Kind.SCATTER)
_PATTERNS = [patterns(kind) for kind in Kind]


class Header(NamedTuple):
    opcode: int
    nbytes: int  # of the input; for a scatter, of the output
    receives: Sequence[int] = ()  # bytes from each rank
    sends: Sequence[int] = ()

    def describe(self, ranks: Sequence[int]) -> str:
        call = Call.from_opcode(self.opcode)
        if call.kind == Kind.BARRIER:
            return "barrier()"
        facts = [f"count={self.nbytes // call.dtype.itemsize}", f"dtype={call.dtype}"]
        facts += [f"op={call.op.name}"] * call.reduces
        facts += [f"root={ranks[call.root]}"] * (call.kind in _ROOTED)
        facts += [call.place.name.lower()] * (call.place != Place.CPU)
        facts += [f"coalesced with {call.following} more"] * (call.following > 0)
        return f"{call.kind.name.lower()}({', '.join(facts)})"


def brief_header(call: Call, output: Parts, input: Parts) -> Header:
    """Without the bytes for each rank."""
    return Header(call.opcode, sum(part.nbytes for part in as_list(output if call.kind == Kind.SCATTER else input)))


def make_header(call: Call, output: Parts, input: Parts, rank: int, size: int) -> Header:
    receives, sends = ([part.nbytes for part in side] for side in split_by_peer(call, output, input, rank, size))
    return brief_header(call, output, input)._replace(receives=receives, sends=sends)


def sizes_of(parts: Parts) -> Sizes:
    return tuple(part.nbytes for part in parts) if isinstance(parts, list) else parts.nbytes


def to_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class Checksum:
    """The ranks' checksums sum to 0, modulo 2**64, if all make one call and every send fits its receive.

    Each transfer has the value `sender's weight * receiver's weight * hash(opcode, bytes)`, which its sender adds and
    its receiver subtracts. The weights factor out, so a flat tensor costs the same for any number of ranks.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size, draw = rank, size, Random(0).getrandbits
        self._senders, self._receivers = ([draw(64) | 1 for _ in range(size)] for _ in range(2))
        self._all_senders, self._all_receivers = sum(self._senders), sum(self._receivers)

    def __call__(self, call: Call, output: Sizes, input: Sizes) -> int:
        receiving, sending = _PATTERNS[call.kind]
        sent = self._over_peers(call, input, sending, self._receivers, self._all_receivers)
        due = self._over_peers(call, output, receiving, self._senders, self._all_senders)
        return self._senders[self._rank] * sent - self._receivers[self._rank] * due

    def _over_peers(self, call: Call, sizes: Sizes, pattern: int, weights: list[int], total: int) -> int:
        opcode = call.opcode
        if isinstance(sizes, tuple):
            padded = sizes or (0,) * self._size
            return sum(weight * hash((opcode, each)) for weight, each in zip(weights, padded, strict=True))
        if pattern == Pattern.ROOT:
            return weights[call.root] * hash((opcode, sizes)) + (total - weights[call.root]) * hash((opcode, 0))
        if pattern == Pattern.SPLIT:
            sizes //= self._size
        elif pattern == Pattern.WHOLE_IF_ROOT and self._rank != call.root:
            sizes = 0
        return total * hash((opcode, sizes))


def mismatched_collective(headers: Sequence[Header], ranks: Sequence[int]) -> MismatchError:
    """Name the culprits among headers that do not fit. `ranks` are their world ranks."""
    calls = [header.describe(ranks) for header in headers]
    minority = outvoted(dict(enumerate(calls)))
    call = Call.from_opcode(headers[0].opcode)
    if call.kind == Kind.ALL_REDUCE or any(header.opcode != call.opcode for header in headers):
        culprits, detail = minority, ""
    else:
        pairs = [
            (sender, receiver)
            for sender, header in enumerate(headers)
            for receiver, nbytes in enumerate(header.sends)
            if nbytes != headers[receiver].receives[sender]
        ]
        sender, receiver = pairs[0]
        sent, wanted = headers[sender].sends[receiver], headers[receiver].receives[sender]
        suspects = set.intersection(*map(set, pairs)) or set.union(*map(set, pairs))
        culprits = sorted(suspects.intersection(minority) or suspects)
        detail = (
            f"\nrank {ranks[sender]} sends {sent // call.dtype.itemsize} elements "
            f"to rank {ranks[receiver]}, which expects {wanted // call.dtype.itemsize}."
        )
    blamed = [ranks[culprit] for culprit in culprits]
    listing = "".join(f"\n  rank {rank}: {text}" for rank, text in zip(ranks, calls, strict=True))
    rule = "Every rank of a group must make the same calls in the same order."
    return MismatchError(f"Mismatched collective on {name_ranks(blamed)}. {rule}{listing}{detail}", blamed)


def message_header(tensor: Tensor) -> Header:
    """What a send and its receive must agree on."""
    return Header(make_call(Kind.BROADCAST, tensor.dtype).opcode, tensor.nbytes)


def describe_message(header: Header) -> str:
    dtype = Call.from_opcode(header.opcode).dtype
    return f"count={header.nbytes // dtype.itemsize}, dtype={dtype}"


def mismatched_message(tag: int, sender: int, sent: Header, receiver: int, wanted: Header) -> MismatchError:
    """`sender` and `receiver` are world ranks."""
    message = (
        f"Mismatched message with tag {tag}. A receive must have its send's count and dtype."
        f"\n  rank {sender}: send({describe_message(sent)})"
        f"\n  rank {receiver}: recv({describe_message(wanted)})"
    )
    return MismatchError(message, [sender, receiver])
