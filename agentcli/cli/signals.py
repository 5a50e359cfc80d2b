"""SIGINT and SIGTERM outside a run, where they unwind the command as an exception does."""

import os
import signal
import sys
import threading
from types import FrameType


class Signals:
    """Python may wrap an exception from a signal handler in another, or drop it, so each signal is also recorded."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._numbers = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a script's background command
            self._numbers.append(signal.SIGINT)
        for number in self._numbers:
            signal.signal(number, self._interrupt)
        sys.unraisablehook = self._on_dropped

    def restore_defaults(self) -> None:
        """Lets a signal end the process at once, and with no traceback, when nothing is left to unwind."""
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        while frame and frame.f_code is not self._on_dropped.__code__:
            frame = frame.f_back
        if not frame:
            raise KeyboardInterrupt
        _send_again(number)  # an exception in that hook would be dropped, and nothing would hear of it

    def _on_dropped(self, dropped: "sys.UnraisableHookArgs") -> None:
        if not self.received:
            sys.__unraisablehook__(dropped)
        elif dropped.exc_type is KeyboardInterrupt:
            _send_again(self.received)


def _send_again(number: int) -> None:
    threading.Timer(0.01, os.kill, [os.getpid(), number]).start()
