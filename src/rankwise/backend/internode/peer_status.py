"""What each rank of a group last said about itself, and whom that shows to be at fault."""

import threading
import time
from collections.abc import Iterable

from rankwise.backend.errors import CollectiveError, DeadRankError, StalledRankError
from rankwise.backend.gloo import Wires
from rankwise.backend.headers import Header
from rankwise.backend.internode.heartbeat import BULLETIN_BYTES, Heartbeat, News
from rankwise.clock import RunningClock

PROBE_SECONDS = 0.3
_POLL_SECONDS = 0.002


class PeerStatus:
    """Peers are ranks within the group. Errors name world ranks."""

    def __init__(self, wires: Wires, ranks: list[int], clock: RunningClock) -> None:
        self._ranks, self._clock = ranks, clock
        self._bulletins = Heartbeat(wires, clock)
        self._lock = threading.RLock()
        self._news: dict[int, News] = {}
        self._next_probe = dict.fromkeys(wires.peers, 0.0)
        self.calls, self.last_call = 0, Header(0, 0)
        self.busy = self.leaving = False
        self.verdict: CollectiveError | None = None  # this rank's, which it passes on
        self.heard_verdict: CollectiveError | None = None

    def ask(self, peers: Iterable[int]) -> None:
        """Send this rank's news and ask for theirs. That also shows which connections are broken."""
        with self._lock:
            for peer in peers:
                self._bulletins.tell(peer, self._own_news(asks=True))

    def probe(self, peers: Iterable[int]) -> None:
        """`ask`, for a caller that polls. Peers read only a few notes a tick, and a verdict would queue behind more."""
        now = self._clock.now()
        due = [peer for peer in peers if self._next_probe[peer] <= now]
        self._next_probe.update(dict.fromkeys(due, now + PROBE_SECONDS))
        self.ask(due)

    def listen(self) -> None:
        with self._lock:
            for peer, news in self._bulletins.read():
                self._news[peer] = news
                if news["verdict"] and not self.heard_verdict:
                    self.heard_verdict = CollectiveError.from_json(news["verdict"])
                if news["asks"]:
                    self._bulletins.tell(peer, self._own_news(asks=False))

    def roll_call(self, peers: Iterable[int], seconds: float) -> list[int]:
        """The peers that neither answer in that time, nor are known to have finished with the group."""
        silent, deadline = [peer for peer in peers if not self._has_finished(peer)], self._clock.now() + seconds
        with self._lock:
            self.ask(silent)
            asked = dict(self._bulletins.told)
        while True:
            with self._lock:
                self.listen()
                unanswered = [peer for peer in silent if self._bulletins.confirmed(peer) < asked[peer]]
            silent = [peer for peer in unanswered if not self._has_finished(peer)]
            if not silent or self._clock.now() > deadline:
                return silent
            time.sleep(_POLL_SECONDS)

    def gone(self, peers: Iterable[int], for_seconds: float = 0) -> list[int]:
        since = self._clock.now() - for_seconds
        return [peer for peer in peers if self._bulletins.lost.get(peer, since + 1) <= since]

    def killed(self, peers: Iterable[int]) -> list[int]:
        """Those gone with no word."""
        return [peer for peer in self.gone(peers) if not self.is_leaving(peer)]

    def is_leaving(self, peer: int) -> bool:
        return bool(self._news.get(peer, {}).get("leaving"))

    def describe_last_call(self) -> str:
        return self.last_call.describe(self._ranks)

    def behind(self) -> list[int]:
        """The peers that have not made this call. One that is still in an earlier call is only waiting for another."""
        idle = ((peer, news) for peer, news in list(self._news.items()) if not (news["busy"] or news["leaving"]))
        return [peer for peer, news in idle if news["calls"] < self.calls]

    def dead(self, gone: list[int], killed: list[int], during: str) -> DeadRankError:
        return DeadRankError.of([self._ranks[peer] for peer in killed or gone], bool(killed), during)

    def stalled(self, silent: list[int], late: list[int], during: str, seconds: float) -> StalledRankError:
        states = {self._ranks[peer]: self._last_collective(peer) for peer in late if peer not in silent}
        states |= {self._ranks[peer]: "does not answer: it is frozen, or its network link is down." for peer in silent}
        return StalledRankError.of(states, during, seconds)

    def _last_collective(self, peer: int) -> str:
        news = self._news.get(peer)
        if not news or not news["calls"]:
            return "is alive. Its last collective: none on this group"
        call = Header(*news["last_call"]).describe(self._ranks)
        return f"is alive. Its last collective: {call}, number {news['calls']} on this group"

    def _has_finished(self, peer: int) -> bool:
        news = self._news.get(peer, {})
        return peer in self._bulletins.lost or bool(news.get("leaving") or news.get("verdict"))

    def _own_news(self, asks: bool) -> News:
        verdict = self.verdict and self.verdict.to_json(BULLETIN_BYTES * 2 // 3)
        progress = dict(calls=self.calls, last_call=self.last_call[:2], busy=self.busy, leaving=self.leaving)
        return dict(progress, verdict=verdict, asks=asks)
