"""Stopping a study at any moment, without taking a run that was cut short for a finished one."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_received: list[int] = []


class Stopped(BaseException):
    """A signal came. Lightning and many scripts would catch a `KeyboardInterrupt` and go on."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number

    def as_usual(self) -> BaseException:
        """Return what a program expects of this signal."""
        return (
            KeyboardInterrupt() if self.number == signal.SIGINT else SystemExit(128 + self.number)
        )


def raise_if_stopped() -> None:
    """Raise `Stopped` again, since some code in between may have caught it."""
    if _received:
        raise Stopped(_received[0])


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise `Stopped` on SIGINT and SIGTERM within a block, and the usual error outside it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner = os.getpid()

    def stop(number: int, _: Any) -> None:
        # A loader's forked worker ends quietly on this.
        if os.getpid() != owner:
            raise KeyboardInterrupt
        _received.append(number)
        raise Stopped(number)

    _received.clear()
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Stopped as stopped:
        raise stopped.as_usual() from None
    except Exception:
        # Code that is cut off at any line fails in many ways.
        if _received:
            raise Stopped(_received[0]).as_usual() from None
        raise
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
