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


@contextmanager
def within(prefix: str) -> Iterator[None]:
    """Put `prefix` before each message from the work inside."""
    outer = _listener.get() or (lambda _: None)
    with listening(lambda message: outer(prefix + message)):
        yield


@contextmanager
def listening_as(stage: str) -> Iterator[None]:
    """Report all the work inside as one `stage`."""
    outer = _listener.get() or (lambda _: None)
    with listening(lambda _: outer(stage)):
        yield
