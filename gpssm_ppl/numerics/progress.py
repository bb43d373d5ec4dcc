"""How long work tells whoever is listening what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def current_listener() -> Listener:
    return _listener.get() or (lambda _: None)


def report(message: str) -> None:
    """Called between compiled steps. A listener may raise to cancel the work."""
    current_listener()(message)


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
    outer = current_listener()
    with listening(lambda message: outer(prefix + message)):
        yield


@contextmanager
def listening_as(stage: str) -> Iterator[None]:
    """Report all the work inside as one `stage`."""
    outer = current_listener()
    with listening(lambda _: outer(stage)):
        yield
