"""What a transport of CPU tensors provides. Tensors are contiguous, and peers and roots are ranks within the group."""

from typing import Protocol

from torch import Tensor
from torch.distributed import Work

from rankwise.backend.calls import Call, Parts
from rankwise.backend.watchdog import Watchdog


class Transport(Protocol):
    name: str
    watchdog: Watchdog

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        """Compare headers with the other ranks, then run the call. Blocks; one call at a time."""

    def agree(self, call: Call, output: Parts, input: Parts) -> None:
        """Only compare headers, for a call whose data travels another way. The tensors may be on any device."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work: ...

    def recv(self, tensor: Tensor, peer: int | None, tag: int, view: Tensor | None = None) -> Work:
        """Receive from `peer`, or from any rank. The message is then copied to `view`, if there is one."""

    def abort(self) -> None:
        """Make the calls in progress fail soon, and all later ones at once. Callable from any thread."""

    def close(self) -> None:
        """Deliver the sends still pending unless the group has failed, then release descriptors and threads."""
