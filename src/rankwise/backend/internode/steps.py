"""The two kinds of step that a collective across hosts is made of, each under the watch."""

from collections.abc import Mapping

from torch import Tensor

from rankwise.backend.calls import Kind, Op, Parts, as_list, make_call
from rankwise.backend.errors import CollectiveError
from rankwise.backend.gloo import COLLECTIVE_TAG, ConnectionLost, Wires
from rankwise.backend.internode.watch import PendingOp, Watch
from rankwise.backend.transport import Transport


class Steps:
    def __init__(self, wires: Wires, watch: Watch, local: Transport | None) -> None:
        self._wires, self._watch, self._local = wires, watch, local

    def within_host(self, kind: Kind, output: Parts, input: Parts, op: Op = Op.SUM) -> None:
        """A collective among this host's ranks, rooted at the first."""
        assert self._local
        errand = self._begin([])
        try:
            self._local.collective(make_call(kind, as_list(input)[0].dtype, op), output, input)
        except CollectiveError as error:
            self._watch.fail(error)
        self._watch.end(errand)

    def between_hosts(self, receives: Mapping[int, Tensor], sends: Mapping[int, Tensor], meeting: bool = False) -> None:
        """Exchange tensors with other ranks. In a `meeting`, no peer can be finished while this rank still waits."""
        errand = self._begin(list(receives))
        posted = []
        try:
            for post, parts in ((self._wires.recv, receives), (self._wires.send, sends)):
                posted += [post(part, peer, COLLECTIVE_TAG) for peer, part in parts.items() if part.numel()]
        except ConnectionLost as lost:
            self._watch.blame_for(lost, errand)
            self._watch.check()

        def wait_for_each() -> None:
            for message in posted:
                if not meeting and message.peer is not None:
                    errand.peers = [message.peer]
                message.wait()
                errand.moved_at = self._watch.clock.now()

        if posted:
            self._watch.run(errand, wait_for_each)
            errand.wait()
        else:
            self._watch.end(errand)

    def _begin(self, peers: list[int]) -> PendingOp:
        errand = PendingOp(self._watch, [], peers, self._watch.roster.describe_last_call)
        errand.in_collective, errand.limit = True, self._watch.timeout
        self._watch.begin(errand)
        return errand
