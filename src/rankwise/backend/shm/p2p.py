"""Sends and receives. Each ordered pair of ranks has a ring buffer, through which messages pass in the order sent.

As in MPI, a thread that waits or polls makes progress on all of the rank's transfers, and receives are matched by peer
and tag. When no thread is waiting, a progress thread takes over.
"""

import ctypes
import os
import threading
import time
from collections import deque
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rankwise.backend.calls import Kind, make_call, unpack
from rankwise.backend.errors import CollectiveError
from rankwise.backend.headers import Header, describe_message, mismatched_message
from rankwise.backend.shm.channel import SPIN_NS, Rings
from rankwise.backend.shm.kernels.compiled import Kernels
from rankwise.backend.shm.kernels.records import UNSTARTED, WHOLE
from rankwise.backend.shm.segment import SegmentStatus
from rankwise.backend.watchdog import Deadline, Watchdog
from rankwise.backend.work import Work

# Most transfers are waited for at once, and waking the progress thread takes tens of microseconds. So it starts with a
# sleep, and polls for a while in case another transfer follows.
_POLLS, _POLL_SECONDS = 4, 0.001
_RECV_SPIN_NS = 10_000  # for a message that is about to arrive; posting a receive takes half as long
_BROADCAST = int(Kind.BROADCAST)


class Transfer(Work):
    done = False
    moved = UNSTARTED
    view: Tensor | None = None

    def __init__(self, p2p: "SharedMemoryP2P", tensor: Tensor, peer: int | None, tag: int, opcode: int) -> None:
        Work.__init__(self, [tensor])
        self.p2p, self.peer, self.tag, self.opcode = p2p, peer, tag, opcode
        self.address, self.nbytes = tensor.data_ptr(), tensor.nbytes

    def block(self, seconds: float | None) -> None:
        self.p2p.complete(self, seconds)

    def is_completed(self) -> bool:
        if not self.done and self.process == os.getpid():
            with suppress(CollectiveError):
                self.p2p.progress()
        return self.done


class _Received(Work):
    """A receive that finished at once. `Work.__init__` would add a tenth to a short message's time."""

    __init__ = dist.Work.__init__

    def get_future(self) -> Future:
        return Work(self.tensors).get_future()


class SharedMemoryP2P:
    def __init__(self, watchdog: Watchdog[SegmentStatus], kernels: Kernels, oversubscribed: bool) -> None:
        self._status, self._failed, segment = watchdog.status, watchdog.status.failed, watchdog.status.segment
        self._watchdog, self._kernels, self._spin_ns = watchdog, kernels, 0 if oversubscribed else SPIN_NS
        self._rings = Rings(segment, oversubscribed)
        self._state = self._rings.address
        self._posts_ahead = False  # whether the last send came after a receive that was still waiting
        self._futex = segment.p2p_futex(segment.rank)
        self._wake_count = ctypes.c_int64.from_address(self._futex)
        self._lock = threading.RLock()
        self._sends: dict[int, deque[Transfer]] = {}
        self._posted: list[Transfer] = []  # receives that no message has matched yet
        self._reading: dict[int, Transfer] = {}  # by sender
        self._unexpected: list[Transfer] = []  # messages taken out of a ring to reach a later one
        self._awaited: list[Transfer] = []
        self._needs_progress = threading.Event()
        self._polls_left = 0
        self._thread: threading.Thread | None = None
        self._sent = Work([])

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._watchdog.check()
        opcode, nbytes, moved = make_call(_BROADCAST, tensor.dtype).opcode, tensor.nbytes, UNSTARTED
        with self._lock:
            if peer not in self._sends:
                moved = self._kernels.push(self._state, peer, tag, opcode, tensor.data_ptr(), nbytes, moved)
                if moved == nbytes:
                    return self._sent
            transfer = Transfer(self, tensor, peer, tag, opcode)
            transfer.moved = moved
            self._sends.setdefault(peer, deque()).append(transfer)
        self._wake_progress_thread()
        return transfer

    def recv(self, tensor: Tensor, peer: int | None, tag: int, view: Tensor | None = None) -> Work:
        self._watchdog.check()
        transfer = Transfer(self, tensor, peer, tag, make_call(_BROADCAST, tensor.dtype).opcode)
        transfer.view = view
        with self._lock:
            if not (self._unexpected and self._claim_unexpected(transfer)):
                self._posted.append(transfer)
        self._wake_progress_thread()
        return transfer

    def try_send(self, abi: int, tensor: Tensor, peer: int, tag: int) -> Work | None:
        """The fast path (see `fastpath.py`). None means that it declined, and did nothing."""
        with self._lock:
            self._posts_ahead = bool(self._posted)
            if peer in self._sends or self._watchdog.failure or self._failed[0]:
                return None
            return self._sent if self._kernels.fast_send(abi, self._state, id(tensor), peer, tag) else None

    def try_recv(self, abi: int, tensor: Tensor, peer: int, tag: int) -> Work | None:
        """Likewise. It does not spin on a rank that posts receives before its sends, where no message is due yet."""
        with self._lock:
            if self._posted or self._reading or self._unexpected or self._watchdog.failure or self._failed[0]:
                return None
            spin_ns = _RECV_SPIN_NS if self._spin_ns and not self._posts_ahead else 0
            work = _Received()  # before the wait, which hides its cost
            work.tensors, work.source = [tensor], peer
            try:
                moved = self._kernels.fast_recv(abi, self._state, id(tensor), peer, tag, spin_ns)
                if moved == WHOLE:
                    return work
                return None if moved == UNSTARTED else self._resume(tensor, peer, tag, moved)
            except BaseException as error:
                self._give_up(error)
                raise

    def progress(self, awaited: Transfer | None = None, spin_ns: int = 0) -> None:
        """Move whatever can be moved. Where no other transfer would be held up, spin that long for the peer."""
        with self._lock:
            try:
                if self._watchdog.failure:
                    self._watchdog.check()
                if len(self._posted) + len(self._reading) == 1:
                    (receive,) = self._posted or self._reading.values()
                    if (peer := receive.peer) is not None and self._progress_alone(receive, peer, awaited, spin_ns):
                        return
                for peer in list(self._sends):
                    self._write(peer)
                for peer in self._senders():
                    self._read(peer)
            except BaseException as error:
                self._give_up(error)
                raise

    def complete(self, transfer: Transfer, seconds: float | None) -> None:
        """Make progress until the transfer is done. The timeout counts from the last time that the transfer moved."""
        self._awaited.append(transfer)
        try:
            deadline, moved, limit = None, transfer.moved, seconds or self._watchdog.timeout
            self.progress(transfer, self._spin_ns)
            while not transfer.done and not self._progress_or_wait(transfer, self._spin_ns):
                deadline = deadline or Deadline(limit)  # most transfers never get this far
                if transfer.moved != moved:
                    moved = transfer.moved
                    deadline.restart()
                elif deadline.has_passed():
                    self._watchdog.report(self._watchdog.stalled(self._partners(transfer), self._name(transfer), limit))
        finally:
            self._awaited.remove(transfer)
            if self._sends or self._posted or self._reading:
                self._wake_progress_thread()

    def flush(self) -> None:
        """Deliver the sends that nobody waited for."""
        with suppress(CollectiveError):
            for queue in list(self._sends.values()):
                for transfer in list(queue):
                    self.complete(transfer, None)

    def close(self) -> None:
        self._fail_all()
        self._unexpected.clear()
        self._needs_progress.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _resume(self, tensor: Tensor, peer: int, tag: int, moved: int) -> Transfer:
        receive = self._reading[peer] = Transfer(self, tensor, peer, tag, make_call(_BROADCAST, tensor.dtype).opcode)
        receive.source, receive.moved = peer, moved
        self._wake_progress_thread()
        return receive

    def _give_up(self, error: BaseException) -> None:
        self._watchdog.give_up(error, "a send or receive")
        self._fail_all()

    def _progress_or_wait(self, transfer: Transfer, spin_ns: int) -> bool:
        """Make progress, and unless that finishes the transfer, wait for a wake-up. Returns whether it is done."""
        seen = self._wake_count.value
        self.progress(None, spin_ns)
        if not transfer.done and not self._kernels.wait_for_wake(self._futex, seen, spin_ns):
            self._check_peers()
        return transfer.done

    def _progress_alone(self, receive: Transfer, peer: int, awaited: Transfer | None, spin_ns: int) -> bool:
        """Shortcuts for a rank with only this receive. Returns whether nothing is left to do."""
        if not self._sends:
            return receive is awaited and self._pull(receive, peer, spin_ns)
        if len(self._sends) == 1 and peer in self._sends and not self._pull(receive, peer, 0) and receive.source >= 0:
            send = self._sends[peer][0]
            outgoing = send.tag, send.opcode, send.address, send.nbytes, send.moved
            incoming = receive.address, receive.nbytes, receive.moved
            send.moved, receive.moved = self._kernels.exchange(self._state, peer, *outgoing, *incoming, spin_ns)
        return False

    def _write(self, peer: int) -> None:
        while queue := self._sends.get(peer):
            send = queue[0]
            send.moved = self._kernels.push(
                self._state, peer, send.tag, send.opcode, send.address, send.nbytes, send.moved
            )
            if send.moved != send.nbytes:
                return
            queue.popleft()
            if not queue:
                del self._sends[peer]
            send.finish()

    def _senders(self) -> list[int] | range:
        peers = [*self._reading, *[receive.peer for receive in self._posted]]
        return range(len(self._status.ranks)) if None in peers else peers  # type: ignore[return-value]

    def _read(self, peer: int) -> None:
        while receive := self._reading.get(peer) or self._match_next(peer):
            if not self._pull(receive, peer, 0):
                return

    def _pull(self, receive: Transfer, peer: int, spin_ns: int) -> bool:
        """Take what has come for the receive. Returns whether that was all of it."""
        matched = receive.source >= 0
        receive.moved = self._kernels.pull(
            self._state, peer, receive.tag, receive.opcode, receive.address, receive.nbytes, receive.moved, spin_ns
        )
        if not matched and receive.moved != UNSTARTED:
            self._posted.remove(receive)
            receive.source, self._reading[peer] = peer, receive
        if receive.moved != receive.nbytes:
            return False
        del self._reading[peer]
        self._deliver(receive)
        return True

    def _match_next(self, peer: int) -> Transfer | None:
        """Find where the next message in the peer's ring goes. It stays there unless some receive wants that peer."""
        wanting = [receive for receive in self._posted if receive.peer in (peer, None)]
        if not wanting:
            return None
        tag, opcode, nbytes = self._kernels.peek(self._state, peer)
        if nbytes < 0:
            return None
        for receive in wanting:
            if receive.tag == tag:
                self._check_match(receive, peer, opcode, nbytes)
                self._posted.remove(receive)
                break
        else:
            receive = Transfer(self, torch.empty(nbytes, dtype=torch.uint8, device="cpu"), peer, tag, opcode)
            self._unexpected.append(receive)
        receive.source = peer
        self._reading[peer] = receive
        return receive

    def _claim_unexpected(self, receive: Transfer) -> bool:
        message = next(
            (it for it in self._unexpected if it.tag == receive.tag and receive.peer in (it.source, None)), None
        )
        if message is None:
            return False
        self._check_match(receive, message.source, message.opcode, message.nbytes)
        self._unexpected.remove(message)
        receive.source, receive.moved = message.source, message.moved
        ctypes.memmove(receive.address, message.address, message.moved)
        if message.done:
            self._deliver(receive)
        else:
            self._reading[message.source] = receive
        return True

    def _deliver(self, receive: Transfer) -> None:
        if receive.view is not None:
            unpack(receive.view, receive.tensors[0])
            receive.tensors = [receive.view]
        receive.finish()

    def _check_match(self, receive: Transfer, peer: int, opcode: int, nbytes: int) -> None:
        if opcode != receive.opcode or nbytes != receive.nbytes:
            sender, own = self._status.ranks[peer], self._status.ranks[self._status.rank]
            sent, wanted = Header(opcode, nbytes), Header(receive.opcode, receive.nbytes)
            self._watchdog.fail(mismatched_message(receive.tag, sender, sent, own, wanted))

    def _pending(self) -> list[Transfer]:
        with self._lock:
            return [*self._reading.values(), *self._posted, *(send for queue in self._sends.values() for send in queue)]

    def _is_send(self, transfer: Transfer) -> bool:
        return transfer in self._sends.get(transfer.peer, ())  # type: ignore[arg-type]

    def _partners(self, transfer: Transfer) -> list[int]:
        peer = transfer.source if transfer.source >= 0 else transfer.peer
        return self._status.peers if peer is None else [peer]

    def _name(self, transfer: Transfer) -> str:
        verb = "send" if self._is_send(transfer) else "recv"
        return f"{verb}({describe_message(Header(transfer.opcode, transfer.nbytes))}, tag={transfer.tag})"

    def _lost_partners(self, transfer: Transfer) -> list[int]:
        """The departed ranks that the transfer needs."""
        partners = self._partners(transfer)
        if self._is_send(transfer) and self._status.is_leaving(partners[0]):
            return partners
        return self._watchdog.lost(partners, any_source=transfer.peer is None)

    def _check_peers(self) -> None:
        with self._lock, suppress(CollectiveError):  # the next `progress` raises it, and fails every transfer
            self._watchdog.check()
            orphaned = [(transfer, self._lost_partners(transfer)) for transfer in self._pending()]
            self.progress()  # a rank's last message may have arrived just before it left
            for transfer, lost in orphaned:
                if lost and not transfer.done and (transfer.source < 0 or transfer.source in lost):
                    self._watchdog.fail(self._watchdog.dead(lost, self._name(transfer)))

    def _fail_all(self) -> None:
        with self._lock:
            pending = self._pending()
            self._sends, self._posted, self._reading = {}, [], {}
        for transfer in pending:
            try:
                self._watchdog.check()
            except CollectiveError as error:
                transfer.finish(error.with_traceback(None))

    def _wake_progress_thread(self) -> None:
        self._polls_left = _POLLS
        if not self._needs_progress.is_set():
            self._needs_progress.set()
            with self._lock:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._progress_loop, name="rankwise-p2p", daemon=True)
                    self._thread.start()

    def _progress_loop(self) -> None:
        while not self._watchdog.failure:
            self._needs_progress.wait()
            while self._polls_left > 0 and not self._watchdog.failure:
                self._polls_left -= 1
                time.sleep(_POLL_SECONDS)
                self._progress_unawaited()
            self._needs_progress.clear()
            self._progress_unawaited()  # what was started just before that
        self._fail_all()

    def _progress_unawaited(self) -> None:
        with suppress(CollectiveError):
            while not self._awaited and (pending := self._pending()):
                self._progress_or_wait(pending[0], 0)
