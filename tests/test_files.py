"""Only files that train.py wrote are replaced, and no interruption loses work."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from conftest import ROOT, TINY

import acbvae
from acbvae_kit import files
from acbvae_kit.training.checkpointer import lock_output
from acbvae_kit.training.logger import Logger
from train import train

TRAIN, RESUME = f"train --env bead:Bead-v0 {TINY}", "train --resume --env bead:Bead-v0"
posix_only = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")


@pytest.fixture(autouse=True)
def skip_retry_delays(cli, monkeypatch):
    monkeypatch.setattr(files, "RETRY_DELAYS", (0, 0))


def read_saved_steps():
    return torch.load("ckpt.pt")["log"][:, 0].tolist()


@pytest.mark.parametrize("name", ["model.csv", "model.png"])
def test_resume_does_not_replace_a_users_file(cli, name):
    cli(TRAIN)
    shutil.copy("ckpt.pt", "model.pt")
    Path(name).write_text("step,mark\n")
    assert f"{name} exists" in cli(f"{RESUME} --out model.pt --steps 48", fails=True)
    assert Path(name).read_text() == "step,mark\n"
    Path("ckpt.csv").unlink()
    cli(f"{RESUME} --steps 48")  # it recognizes its own curves without the log
    assert read_saved_steps() == [16, 32, 48]


def fail_renames(monkeypatch, name, times):
    replace, refusals = os.replace, iter(range(times))

    def refuse(source, target):
        if Path(target).name == name and next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)


@pytest.mark.parametrize(("name", "times"), [("ckpt.pt", 1), ("ckpt.pt", 4), ("ckpt.csv", 99)])
def test_failed_rename_does_not_stop_a_run(cli, monkeypatch, name, times):
    fail_renames(monkeypatch, name, times)
    assert (f"Warning: Cannot replace {name}" in cli(TRAIN)) == (times > 1)
    assert read_saved_steps() == [16, 32] and Path("ckpt.png").exists()


def test_final_save_keeps_partial_file_when_rename_fails(cli, monkeypatch):
    fail_renames(monkeypatch, "ckpt.pt", 99)
    assert "ckpt.pt.partial" in cli(TRAIN, fails=True)
    assert torch.load("ckpt.pt.partial")["log"][-1, 0] == 32


@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)])
def test_stop_signal_saves_with_closed_output_streams(monkeypatch, name):
    class ClosedStream:
        def write(self, *_):
            raise BrokenPipeError

        flush = write

    def finish_iteration(logger, original=Logger.finish_iteration):
        if logger.step == 32:
            signal.raise_signal(getattr(signal, name))
        original(logger)

    monkeypatch.setattr(Logger, "finish_iteration", finish_iteration)
    before = signal.signal(getattr(signal, name), signal.SIG_DFL)  # as it is without nohup
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit) as stop:
        patch.setattr(sys, "stdout", ClosedStream()), patch.setattr(sys, "stderr", ClosedStream())
        train("bead:Bead-v0", out="ckpt.pt", num_envs=2, rollout=8)
    signal.signal(getattr(signal, name), before)
    assert (stop.value.exit_status if name == "SIGINT" else stop.value.code) == 128 + getattr(
        signal, name
    ) and read_saved_steps() == [16, 32, 48]


@posix_only
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_run_whose_environment_hangs_can_be_stopped(name, code):
    script = "import train; train.train('bead:Hangs-v0', out='ckpt.pt', num_envs=2, rollout=8)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    run = subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE)
    while not Path("hanging").exists() and run.poll() is None:
        time.sleep(0.05)
    run.send_signal(getattr(signal, name))
    run.communicate(timeout=60)
    assert run.returncode == code and read_saved_steps() == [16]


@pytest.mark.parametrize("press_count", [1, 2])
def test_ctrl_c_leaves_the_interpreter_running_and_provides_the_agent(press_count):
    class InterruptedAgent(acbvae.Agent):
        def compute_extra_losses(self, batch, prediction):
            for _ in range(press_count * bool(batch["progress"] > 0)):
                signal.raise_signal(signal.SIGINT)
            return {}

    with pytest.raises(KeyboardInterrupt, match=r"sys\.last_exc\.agent") as interrupt:
        train("bead:Bead-v0", model=InterruptedAgent, num_envs=2, rollout=8, epochs=1)
    agent = interrupt.value.agent
    assert not agent.training and agent.critic.returns.count == 32 and agent.act([[1.0, 6.0]]).shape == (1,)


@pytest.mark.parametrize("name", ["a.csv", "a.png"])
def test_overwrite_does_not_replace_a_users_file(cli, name):
    Path(name).write_text("mine")
    assert f"{name} exists" in cli(f"{TRAIN} --out a.pt --overwrite", fails=True)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "mine")]


@pytest.mark.parametrize("command", [f"{RESUME} --steps 48", f"{TRAIN} --overwrite"])
def test_edited_log_is_backed_up(cli, command):
    cli(TRAIN)
    Path("ckpt.csv").write_text(edited := Path("ckpt.csv").read_text() + "my,note\n")
    assert "kept as ckpt-backup1.csv" in cli(command)
    assert Path("ckpt-backup1.csv").read_text() == edited and "note" not in Path("ckpt.csv").read_text()


def test_resume_continues_from_a_newer_partial_file(cli, monkeypatch):
    cli(TRAIN)
    with monkeypatch.context() as patch:
        fail_renames(patch, "ckpt.pt", 99)
        cli(f"{RESUME} --steps 64", fails=True)
    log = torch.load("ckpt.pt.partial")["log"]
    cli(f"{RESUME} --steps 80")
    assert torch.load("ckpt.pt")["log"][:4] == pytest.approx(log, nan_ok=True, abs=0)  # the same wall-clock times too
    assert not Path("ckpt.pt.partial").exists()


@posix_only
def test_lock_on_a_removed_file_is_not_accepted(monkeypatch):
    """The holder exits between another run's opening of the lock file and its locking."""
    lock_descriptor, holder = filelock.lock_descriptor, lock_output(Path("ckpt.pt"))
    holder.__enter__()

    def lock_after_release(*args, **kwargs):
        holder.__exit__(None, None, None)
        return lock_descriptor(*args, **kwargs)

    monkeypatch.setattr(filelock, "lock_descriptor", lock_after_release)
    with pytest.raises(ValueError, match="Another run"), lock_output(Path("ckpt.pt")):
        pass
