"""Atomic writes, and hashes that identify the files that we wrote."""

import contextlib
import hashlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any

from acbvae_kit.errors import translate_os_errors

RETRY_DELAYS = (0.05, 0.15, 0.3)  # seconds. Windows cannot replace a file while a virus scanner has it open.


def get_partial_path(path: Path) -> Path:
    """Return where a complete new version of `path` is kept if it could not replace the old one."""
    return path.with_name(path.name + ".partial")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a temporary file and rename it, so that `path` is always the complete old or new version."""
    temporary_path, partial_path = path.with_name(f".{path.name}.tmp"), get_partial_path(path)
    with translate_os_errors(f"write {path}", "Any earlier version of it is intact."):
        try:
            with open(temporary_path, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary_path, partial_path)
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()
    for delay in RETRY_DELAYS:
        with contextlib.suppress(OSError):
            return os.replace(partial_path, path)
        time.sleep(delay)
    with translate_os_errors(f"replace {path}", f"Is it open in another program? The new version is {partial_path}."):
        os.replace(partial_path, path)


def format_json(contents: Any) -> str:
    return json.dumps(contents, indent=1, default=lambda x: str(x) if isinstance(x, Path) else x.tolist()) + "\n"


def read_if_exists(path: Path) -> bytes:
    """Return a file's content, or b"" if `path` is not a readable file."""
    with contextlib.suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sign_png(png: bytes, command: str) -> bytes:
    """Add a text chunk with the image's hash, by which `command` recognizes its own unedited output."""
    text = f"tEXtSoftware\0acbvae {command} {compute_sha256(png)}".encode()
    chunk = (len(text) - 4).to_bytes(4) + text + zlib.crc32(text).to_bytes(4)
    return png[:-12] + chunk + png[-12:]  # before the IEND chunk


def is_signed_png(png: bytes, command: str) -> bool:
    return png == sign_png(png[: -12 - len(sign_png(b"", command))] + png[-12:], command)
