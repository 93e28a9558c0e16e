"""The error for invalid input. Any other exception is a bug, in this code or the user's, and keeps its traceback."""

import contextlib
from collections.abc import Iterator


class UserError(ValueError):
    """Invalid input. The commands print the message without a traceback."""


@contextlib.contextmanager
def translate_os_errors(operation: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {operation}: {error.strerror}. {fix}".strip()) from error
