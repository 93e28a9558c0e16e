"""The output directory of traverse.py or govern.py.

It holds the latest results of one checkpoint, and superseded results move to earlier/. A manifest records the
SHA-256 of each file written, so that a user's file, or an output that the user edited, is never moved or replaced.
"""

import contextlib
import json
import os
import re
import tempfile
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from acbvae_kit.errors import UserError, translate_os_errors
from acbvae_kit.files import compute_sha256, format_json, read_if_exists, write_atomically

MANIFEST, RESULTS = ".acbvae.json", "results.json"
FIGURE_PATTERNS = {  # the names that each mode may write, so that a conflict is found before any work is done
    "traverse": r"index\.html|(agent|game|rollout)\.gif|(actions|audit|changes|channels|effects|factors|heatmap"
    r"|horizon|importance|latents|policy|prediction|rollout|traversal)\.png",
    "sweep": r"sweep_mu\d+\.(png|gif)|sweep_actions\.png",
    **dict.fromkeys(("set", "schedule", "search"), r"(governed|promise|compare)\.gif|(compare|actions)\.png"),
}
PathName = str | os.PathLike[str]


class ManifestEntry(NamedTuple):
    command: str
    checkpoint_sha256: str
    label: str  # names the run's subdirectory of earlier/
    digests: dict[str, str]  # file name → SHA-256


class OutputDirectory:
    def __init__(self, path: PathName, command: str, checkpoint: PathName | None, inputs: dict[str, Any]) -> None:
        """Create the directory. Raise UserError if it is not writable, or if an output would replace a user's file."""
        self.path, self.command = Path(path), command
        self.mode = next((mode for mode in FIGURE_PATTERNS if mode in inputs), command)
        self.digest = compute_sha256(read_if_exists(Path(checkpoint))) if checkpoint else ""
        self.label = f"{Path(checkpoint or 'agent').stem}-{self.mode}"
        self.metadata = dict(checkpoint=checkpoint and Path(checkpoint), checkpoint_sha256=self.digest, inputs=inputs)
        pattern = rf"results(_{self.mode})?\.json|{FIGURE_PATTERNS[self.mode]}"
        with translate_os_errors(f"write to the directory {self.path}", "Choose another with --out."):
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            owned = {name for entry in self.read_manifest() for name in self.list_unmodified(entry)}
            for name in sorted(set(os.listdir(self.path)) - owned):
                if re.fullmatch(pattern, name, re.IGNORECASE):
                    fix = "Move it, or choose another --out."
                    raise UserError(f"{self.path / name} was not written by {command}.py, or has been edited. {fix}")

    def read_manifest(self) -> list[ManifestEntry]:
        """Return one entry for each run whose files are at the top level. A corrupt manifest has none."""
        with contextlib.suppress(ValueError, TypeError):
            rows = json.loads(read_if_exists(self.path / MANIFEST))
            return [ManifestEntry(command, digest, str(label), dict(files)) for command, digest, label, files in rows]
        return []

    def list_unmodified(self, entry: ManifestEntry) -> list[str]:
        """Return the files of `entry` that this command wrote and that still have their recorded digest."""
        names = set(entry.digests) & set(os.listdir(self.path)) if entry.command == self.command else ()
        return [name for name in names if compute_sha256(read_if_exists(self.path / name)) == entry.digests[name]]

    def publish(self, contents: dict[str, bytes], results: dict[str, Any]) -> None:
        """Write `contents` (file name → bytes) and results.json, after archiving the runs that they supersede."""
        # The modes of govern.py share the directory, so each also keeps its own copy of results.json.
        names = [RESULTS] if self.mode == self.command else [RESULTS, f"results_{self.mode}.json"]
        contents = contents | dict.fromkeys(names, format_json(results | self.metadata).encode())
        new = ManifestEntry(self.command, self.digest, self.label, {k: compute_sha256(x) for k, x in contents.items()})
        with translate_os_errors(f"archive the earlier results in {self.path}", "Is one open in another program?"):
            kept = [entry for entry in self.read_manifest() if entry != new and self.keep_or_archive(entry, new)]
        write_atomically(self.path / MANIFEST, format_json([*kept, new]))  # first, so an interrupt orphans no file
        for name, content in contents.items():
            if read_if_exists(self.path / name) == content:
                continue
            if (path := self.save_unique(name, content)).name != name:  # someone else created that file during the run
                print(f"{self.path / name} was not written by {self.command}.py, so the new file is {path}.")

    def keep_or_archive(self, entry: ManifestEntry, new: ManifestEntry) -> bool:
        """Return True if the files of `entry` can stay beside those of `new`. Otherwise move them to earlier/."""
        names, conflicts = self.list_unmodified(entry), entry.digests.keys() & new.digests.keys() - {RESULTS}
        if entry.command != new.command or (self.digest and entry.checkpoint_sha256 == self.digest and not conflicts):
            if RESULTS in names:
                (self.path / RESULTS).unlink()  # results_MODE.json has the same content
            return True
        prefix = self.path / "earlier" / re.sub(r"[^\w-]", "_", entry.label)
        archive = next(path for k in count(1) if not os.path.lexists(path := Path(f"{prefix}-{k}")))
        for name in names:
            archive.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(archive / name)
        return False

    def save_unique(self, name: str, content: bytes | str) -> Path:
        """Write `content` to `name`, or to NAME-2, NAME-3, ... if that exists, and return the path."""
        path, numbers = self.path / name, count(2)
        while os.path.lexists(path):
            path = path.with_stem(f"{Path(name).stem}-{next(numbers)}")
        write_atomically(path, content)
        return path
