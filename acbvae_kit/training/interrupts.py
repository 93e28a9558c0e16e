"""Graceful shutdown. A stop signal aborts a rollout at once, but lets an update or a save finish."""

import contextlib
import signal
from collections.abc import Iterator

from acbvae import Agent
from acbvae_kit import signals


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C during `train`. In a REPL or notebook, the partly trained agent is `sys.last_exc.agent`."""

    exit_status = 128 + signal.SIGINT

    def __init__(self, agent: Agent) -> None:
        super().__init__("To get the partly trained agent: import sys; agent = sys.last_exc.agent")
        self.agent = agent


class InterruptHandler:
    def __init__(self) -> None:
        self.signal_number = 0  # of the first stop signal, if any
        self.is_deferring = False  # True while the weights are changing, or being saved

    def handle_signal(self, number: int, _: object) -> None:
        is_repeat, self.signal_number = bool(self.signal_number), self.signal_number or number
        # An unfinished rollout is no loss, and an environment may hang. A second Ctrl-C does not wait either.
        if (number == signal.SIGINT) if is_repeat else not self.is_deferring:
            raise KeyboardInterrupt  # which also passes through an environment's `except Exception`

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        try:
            with signals.handle_stop_signals(self.handle_signal):
                yield
        except KeyboardInterrupt:
            self.signal_number = self.signal_number or signal.SIGINT

    @contextlib.contextmanager
    def allow_interruption(self) -> Iterator[None]:
        self.is_deferring = False
        if self.signal_number:
            raise KeyboardInterrupt
        yield
        self.is_deferring = True

    def raise_if_stopped(self, agent: Agent) -> None:
        """Ctrl-C interrupts only the call to `train`. Other signals ask the whole process to exit."""
        if self.signal_number == signal.SIGINT:
            raise TrainingInterrupted(agent)
        if self.signal_number:
            raise SystemExit(128 + self.signal_number)
