"""Stop signals and closed output streams. Neither may cause a loss of work."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Ctrl-C, `kill`, a closed terminal, and Windows's Ctrl-Break
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextlib.contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for every stop signal. A SIGHUP that `nohup` ignores stays ignored."""
    stops = [stop for stop in STOP_SIGNALS if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN]
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {stop: signal.signal(stop, handler) for stop in stops if is_main_thread}
    try:
        yield
    finally:
        for stop, old_handler in previous.items():
            signal.signal(stop, old_handler)


class ErrorIgnoringStream:
    """A stream that discards what it cannot write: Ctrl-C terminates `tee` first, and a terminal can be closed."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self.stream.flush()


@contextlib.contextmanager
def ignore_output_errors() -> Iterator[None]:
    stdout, stderr = (stream and ErrorIgnoringStream(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield
