"""A run's output files: locking their path, saving them, and never destroying a file that we did not write."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from acbvae import Agent
from acbvae_kit import files
from acbvae_kit.cli import format_command
from acbvae_kit.data import checkpoints, logs
from acbvae_kit.data.sources import FACTORY_ID
from acbvae_kit.errors import UserError, translate_os_errors
from acbvae_kit.training.setup import identify_code

SAVE_INTERVAL = 15  # seconds


def find_latest_checkpoint(path: Path) -> Path:
    """Return `path`, or its .partial file if that is a newer, complete save that could not replace it."""
    partial_path = files.get_partial_path(path)
    with contextlib.suppress(UserError):
        checkpoints.read_checkpoint(partial_path)
        if not path.exists() or partial_path.stat().st_mtime >= path.stat().st_mtime:
            return partial_path
    return path


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Exclude other runs from `path`. The operating system releases the lock even if this process is killed."""
    from filelock import lock_descriptor  # slow to import, and only a run that writes files needs it

    lock_path = path.with_suffix(".pt.lock")
    with translate_os_errors(f"write to {path.parent}", "Choose another --out."):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_file = lock_path.open("ab")
    with lock_file:
        # The previous holder may have removed the file since we opened it, and a lock on that file excludes nobody.
        if not (lock_descriptor(lock_file.fileno(), blocking=False) and os.fstat(lock_file.fileno()).st_nlink):
            raise UserError(f"Another run is writing {path}. Choose another --out; --resume and --overwrite must wait.")
        try:
            yield
        finally:
            if os.name == "nt":  # Windows cannot remove a file that anyone has open, which prevents the same race
                lock_file.close()
            with contextlib.suppress(OSError):
                lock_path.unlink()


@contextlib.contextmanager
def warn_on_write_error() -> Iterator[None]:
    """A file that cannot be written at the moment, perhaps because a spreadsheet has it open, must not end the run."""
    try:
        yield
    except UserError as error:
        tqdm.write(f"Warning: {error}")


class Checkpointer:
    """Writes NAME.pt, NAME.csv and NAME.png. If `path` is None, it writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.last_save_time, self.code_identity = path, -np.inf, ""
        if path and (path.suffix != ".pt" or os.path.isdir(path)):
            raise UserError(f"--out must name a file that ends in .pt, not {path}.")

    @contextlib.contextmanager
    def claim_outputs(self, resume: bool, overwrite: bool) -> Iterator[None]:
        with lock_output(self.path) if self.path else contextlib.nullcontext():
            if self.path:
                self.check_existing_files(self.path, resume, overwrite)
            yield

    def check_existing_files(self, path: Path, resume: bool, overwrite: bool) -> None:
        """Reject files that are not a run's. Back up a log that has rows which no checkpoint contains."""
        csv_path, png_path = path.with_suffix(".csv"), path.with_suffix(".png")
        latest_path = find_latest_checkpoint(path)
        if os.path.lexists(latest_path) and not (resume or overwrite):
            fix = "Choose another --out, continue with --resume, or replace it with --overwrite."
            raise UserError(f"{latest_path} exists. {fix}")
        csv, png = files.read_if_exists(csv_path), files.read_if_exists(png_path)
        is_log, expected_csv = csv.startswith(",".join(logs.FIRST_COLUMNS).encode()), ""
        with contextlib.nullcontext() if resume else contextlib.suppress(UserError):  # a failed resume moves nothing
            expected_csv = logs.format_csv(logs.read_log(checkpoints.read_checkpoint(latest_path)))
        is_unedited = {
            csv_path: csv and expected_csv.encode().startswith(csv),
            png_path: files.is_signed_png(png, "train"),
        }
        for other_path in (p for p in (csv_path, png_path) if os.path.lexists(p) and not is_unedited[p]):
            if not is_log:
                raise UserError(
                    f"{other_path} exists, and train.py did not write it. Move it, or choose another --out."
                )
            candidates = (other_path.with_stem(f"{path.stem}-backup{index}") for index in count(1))
            with translate_os_errors(f"back up {other_path}", "Is it open in another program?"):
                backup_path = other_path.rename(next(p for p in candidates if not os.path.lexists(p)))
            print(f"{other_path} does not match a checkpoint, so it is kept as {backup_path}.")

    def restore_optimizer(self, agent: Agent, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint numbers the state in the order of `agent.parameters()`, whatever the parameter groups are."""
        by_index = saved.get("optimiser", {}).get("state", {})
        by_parameter = {p: by_index[index] for index, p in enumerate(agent.parameters()) if index in by_index}
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state = {index: by_parameter[p] for index, p in enumerate(parameters) if p in by_parameter}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.code_identity = identify_code(type(agent)) if self.path else ""

    def save_if_due(self, save: Callable[[], None]) -> None:
        if time.monotonic() > self.last_save_time + SAVE_INTERVAL:
            with warn_on_write_error():
                save()

    def save(self, agent: Agent, optimizer: torch.optim.Optimizer, log: logs.Log) -> None:
        """The checkpoint contains the log and the CSV is a copy, so the two cannot disagree after resuming."""
        self.last_save_time = time.monotonic()
        if self.path:
            state = {index: optimizer.state[p] for index, p in enumerate(agent.parameters()) if p in optimizer.state}
            table = {"log": torch.tensor(np.column_stack([*log.values()])), "log_columns": list(log)}
            checkpoints.save_checkpoint(
                self.path, agent, optimiser={"state": state}, code_identity=self.code_identity, **table
            )
            with warn_on_write_error():
                files.write_atomically(self.path.with_suffix(".csv"), logs.format_csv(log))

    def suggest_command(self, agent: Agent, was_stopped: bool) -> str:
        """Return the command to run next, or "" if the environment or the model exists only in this process."""
        env, model = agent.settings.env, agent.settings.model
        if env == FACTORY_ID or model.startswith("__main__:"):
            return ""
        modules = ["--env", env] * (":" in env) + ["--model", model] * (":" in model)
        if was_stopped:
            return f"Stopped early. Continue with: {format_command('train', '--resume', '--out', self.path, *modules)}"
        return f"Next: {format_command('traverse', self.path, *modules)}"

    def write_summary(self, agent: Agent, log: logs.Log, was_stopped: bool) -> None:
        if self.path:
            from acbvae_kit.rendering.curves import plot_training_curves  # matplotlib is slow to import

            png = plot_training_curves(log, agent.num_mapped, agent.settings.has_policy)
            with warn_on_write_error():
                files.write_atomically(self.path.with_suffix(".png"), files.sign_png(png, "train"))
            print(f"Wrote {self.path}, its log and its curves. {self.suggest_command(agent, was_stopped)}")
