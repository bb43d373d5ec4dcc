"""How long work tells whoever is listening what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report(message: str) -> None:
    """Called between compiled steps. A listener may raise to cancel the work."""
    if listener := _listener.get():
        listener(message)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's progress messages to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
