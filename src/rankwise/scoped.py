"""Changes that last for one `with` block."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def assigned(entries: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Each entry is a dict, such as an object's `vars`, with a key that it has and the key's value meanwhile."""
    with ExitStack() as stack:
        for table, key, value in entries:
            stack.callback(table.__setitem__, key, table[key])
            table[key] = value
        yield


@contextmanager
def handling(handler: Callable[..., object], *signals: int) -> Iterator[None]:
    """Only the main thread can handle signals, so on another this does nothing."""
    with ExitStack() as stack:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
