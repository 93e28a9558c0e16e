"""Invalid input is rejected, a run resumes exactly, and an invalid checkpoint is detected."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, TINY_SETTINGS

import acbvae
from acbvae_kit import runtime
from acbvae_kit.nn.soap_adam import SoapAdam
from acbvae_kit.training.checkpointer import lock_output
from train import train


def test_model_bug_keeps_its_traceback(cli, monkeypatch):
    cli(f"train --env bead:Bead-v0 {TINY}")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(acbvae.Agent, "condition", lambda *_: 1 / 0)
        cli("traverse ckpt.pt")
    saved = torch.load("ckpt.pt")
    torch.save(saved | {"settings": saved["settings"] | {"dropout": 0.1}}, "ckpt.pt")
    assert "setting called 'dropout'" in cli("traverse ckpt.pt", fails=True)


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_default_cores_respect_container_quota(cli, monkeypatch, limits, cores):
    Path("cpu").mkdir()
    for name, text in limits.items():
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(runtime, "CGROUP", Path())
    monkeypatch.setattr(runtime, "DEFAULT_CORES", 4)
    assert runtime.count_usable_cores() == cores


TRAIN = f"train --env toy:Point-v0 {TINY}"
RESUME = "train --resume --env toy:Point-v0"


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def read_logged_steps():
    return np.genfromtxt("ckpt.csv", delimiter=",", names=True)["step"].tolist()


def start_python(*words, code=None, **options):
    """A new process, with a console that cannot print β."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "PYTHONIOENCODING": "ascii"}
    start = ["-c", code] if code else [str(ROOT / "train.py")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *start, *words], env=env, **pipes, **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--env"),
        ("--env HalfCheeta-v4", "Did you mean HalfCheetah-v4?"),
        ("--env cartpole-v1", "Did you mean CartPole-v1?"),
        ("--env nowhere:My-v0", "Cannot import nowhere"),
        ("--env LunarLander-v3", 'pip install "gymnasium[box2d]"'),
        ("--env HalfCheetah-v4 --latents 6", "--latents 7 or more"),
        ("--env CartPole-v1 --steps 0", "--steps"),
        ("--env CartPole-v1 --steps 1.5", "--steps"),
        ("--env CartPole-v1 --steps 1e15", "--steps"),
        ("--env CartPole-v1 --seed -1", "--seed"),
        ("--env CartPole-v1 --beta nan", "--beta"),
        ("--env CartPole-v1 --alpha -1", "--alpha"),
        ("--env CartPole-v1 --changed-pixel-weight 2", "only to images"),
        ("--env CartPole-v1 --decoder-rank 4", "has no effect"),
        ("--env CartPole-v1 --attention 2", "has no effect"),
        ("--env CartPole-v1 --glimpse 0.3", "has no effect"),
        ("--env CartPole-v1 --consistency-weight 1", "has no effect"),
        ("--env CartPole-v1 --min-action-std 1", "has no effect"),
        ("--env CartPole-v1 --algo a2c --clip 0.1", "has no effect"),
        ("--env CartPole-v1 --gamma 2", "--gamma"),
        ("--env CartPole-v1 --algo dqn", "ppo, a2c, random"),
        ("--env CartPole-v1 --model vae --beta 4", "fixes beta"),
        ("--env CartPole-v1 --algo random --alpha 0", "nothing to learn"),
        ("--env DSprites-v0 --num-envs 1000 --rollout 10000", "past the limit"),
        ("--env CartPole-v1 --device quantum", "--device"),
        ("--env CartPole-v1 --out run.csv", ".pt"),
        ("--resume", "no checkpoint"),
        ("--data nothing.npz", "no file"),
    ],
)
def test_invalid_flags_are_rejected_before_anything_is_written(cli, flags, message):
    assert message in cli(f"train {flags}", fails=True)
    assert not read_files()


def test_a_run_writes_three_files_and_steps_round_up(cli):
    output = cli(f"{TRAIN} --steps 4e1")
    assert output.splitlines()[-1].endswith("Next: python traverse.py ckpt.pt --env toy:Point-v0")
    assert set(read_files()) == {"ckpt.pt", "ckpt.csv", "ckpt.png"}
    assert read_logged_steps() == [16, 32, 48]


def test_an_existing_run_is_replaced_only_on_request(cli):
    cli(TRAIN)
    before, message = read_files(), cli(TRAIN, fails=True)
    assert all(flag in message for flag in ("--out", "--resume", "--overwrite")) and read_files() == before
    cli(f"{TRAIN} --overwrite --seed 1")
    assert acbvae.load("ckpt.pt").settings.seed == 1


def test_foreign_csv_is_not_replaced(cli):
    Path("ckpt.csv").write_text("name,mark\n")
    assert "ckpt.csv exists" in cli(TRAIN, fails=True)
    assert read_files() == {"ckpt.csv": Path("ckpt.csv").read_bytes()} and Path("ckpt.csv").read_text() == "name,mark\n"


def test_two_runs_cannot_claim_one_path(cli):
    with lock_output(Path("ckpt.pt")):
        assert "Another run" in cli(f"{TRAIN} --overwrite", fails=True)


def test_an_unwritable_out_fails_before_training(cli):
    Path("file").touch()
    assert "Cannot write" in cli(f"{TRAIN} --steps 1e9 --out file/ckpt.pt", fails=True)


def test_resume_restores_everything_and_continues_the_log(cli, monkeypatch):
    cli(TRAIN)
    before, log = torch.load("ckpt.pt"), Path("ckpt.csv").read_text()
    cli(RESUME)  # already finished
    assert all(map(torch.equal, before["weights"].values(), torch.load("ckpt.pt")["weights"].values()))
    Path("ckpt.csv").write_text(log + "48,1,1,1,1,1,1,1,1\n")  # a row that the checkpoint does not have
    rates, step = [], SoapAdam.step
    monkeypatch.setattr(SoapAdam, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or step(self))
    cli(f"{RESUME} --steps 80")
    after = torch.load("ckpt.pt")
    assert read_logged_steps() == [16, 32, 48, 64, 80] and Path("ckpt.csv").read_text().startswith(log)
    assert after["optimiser"]["state"][0]["step"] == 5 and after["weights"]["preprocessor.moments.count"] == 2 * 80
    assert rates == pytest.approx([after["settings"]["lr"] * left for left in (3 / 5, 2 / 5, 1 / 5)])
    assert "Omit --beta" in cli(f"{RESUME} --beta 7", fails=True)
    assert "already" in cli(f"{RESUME} --steps 16", fails=True)


def test_a_full_disk_leaves_the_last_checkpoint(cli, monkeypatch):
    cli(TRAIN)
    before = read_files()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli(f"{RESUME} --steps 64", fails=True)
    assert read_files() == before


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_can_be_resumed(cli, name):
    run = start_python("--env", "Reacher-v5", *TINY.split(), "--steps", "1e8", "--cores", "2", start_new_session=True)
    while not Path("ckpt.csv").exists() and run.poll() is None:
        time.sleep(0.05)
    time.sleep(0.3)
    (os.kill if name == "SIGKILL" else os.killpg)(run.pid, getattr(signal, name))
    output, errors = run.communicate(timeout=60)
    assert run.returncode != 0 and "Traceback" not in errors and "arning" not in errors
    step = int(torch.load("ckpt.pt")["log"][-1, 0])
    if name != "SIGKILL":
        assert "--resume" in output and step > 16
    cli(f"train --resume --cores 1 --steps {step + 32}")
    assert read_logged_steps() == list(range(16, step + 33, 16))
    assert set(read_files()) == {"ckpt.pt", "ckpt.csv", "ckpt.png"}


@pytest.mark.parametrize(
    ("fault", "source"), [(1, "infinite reward."), (2, "infinite observation."), (3, "in the policy loss.")]
)
def test_divergence_names_its_source_and_keeps_the_last_good_checkpoint(cli, fault, source):
    assert source in cli(f"train --env toy:Bad{fault}-v0 {TINY} --steps 9999", fails=True)
    assert all(x.isfinite().all() for x in acbvae.load("ckpt.pt").state_dict().values())


def test_shadowed_user_module_is_reported(cli):
    Path("envs.py").write_text("")
    assert "Rename" in cli("train --env envs:Mine-v0", fails=True)


def test_collapsed_latents_and_ignored_actions_get_hints(cli):
    assert "no latent is active" in cli("train --env toy:Point-v0 --beta 1e4 --steps 10000")
    assert "ignores the action" in cli("train --env toy:Offset-v0 --steps 5000 --overwrite")


def test_a_new_process_gives_the_same_actions_without_gymnasium(cli):
    cli(TRAIN)
    agent, obs = acbvae.load("ckpt.pt"), np.array([[1001.0, 999.0, 1000.0]])
    agent.act(obs + 5)  # using it must not move its statistics
    code = f"import acbvae, sys; print(acbvae.load('ckpt.pt').act({obs.tolist()}).tolist(), 'gymnasium' in sys.modules)"
    assert start_python(code=code).communicate()[0].strip() == f"{agent.act(obs).tolist()} False"


def test_classic_control_needs_neither_mujoco_nor_atari(cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("mujoco", "ale_py", "pygame"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "gymnasium[mujoco]" in cli("train --env Hopper-v4", fails=True)
    assert "gymnasium[atari]" in cli("train --env ALE/Nothing-v5", fails=True)
    cli(f"train --env CartPole-v1 {TINY}")
    cli("traverse ckpt.pt")
    assert "render() failed" in Path("ckpt_traverse/index.html").read_text(encoding="utf-8")


def test_a_checkpoint_from_a_gpu_opens_and_resumes(cli, monkeypatch):
    with monkeypatch.context() as patch:  # label every tensor in the file as torch does on a GPU
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        cli(TRAIN)
    assert b"cuda:0" in Path("ckpt.pt").read_bytes()
    cli(f"{RESUME} --steps 48")
    assert read_logged_steps() == [16, 32, 48]


def zero_block(content):
    start = len(content) // 2
    return content[:start] + bytes(4096) + content[start + 4096 :]


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "not an acbvae checkpoint"),
        (lambda path: path.write_text("step,return\n"), "not an acbvae checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "corrupt"),
        (lambda path: path.write_bytes(zero_block(path.read_bytes())), "corrupt"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not an acbvae checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"extra": MaliciousPickle()}, path), "not an acbvae checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"acbvae_format": 99}, path), "newer"),
    ],
)
def test_invalid_checkpoint_is_rejected(cli, damage, message):
    cli(TRAIN)
    damage(Path("ckpt.pt"))
    before = read_files()
    for command in ("traverse ckpt.pt", "govern ckpt.pt --sweep", RESUME):
        assert message in cli(command, fails=True)
    assert read_files() == before


def test_user_module_is_imported_only_on_request(cli):
    cli(TRAIN)
    saved = torch.load("ckpt.pt")
    saved["settings"]["env"] = "mine:Point-v0"
    torch.save(saved, "ckpt.pt")
    Path("mine.py").write_text("import toy, pathlib\npathlib.Path('imported').touch()\n")
    for command in ("traverse ckpt.pt", "govern ckpt.pt --sweep", "train --resume --out ckpt.pt"):
        script, rest = command.split(maxsplit=1)
        assert cli(command, fails=True).endswith(f"\npython {script}.py {rest} --env mine:Point-v0")
    assert "Check --env" in cli("traverse ckpt.pt --env other:Point-v0", fails=True)
    assert not Path("imported").exists()
    cli("govern ckpt.pt --sweep --env mine:Point-v0")
    assert Path("imported").exists()


def test_dataset_path_is_stored_relative_to_the_checkpoint(cli):
    Path("project/data").mkdir(parents=True)
    obs = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("project/data/a.npz", obs=obs, action=obs[:, :2], next_obs=obs + 0.1)
    cli(f"train --data project/data/a.npz --out project/runs/a.pt {TINY}")
    assert torch.load("project/runs/a.pt")["settings"]["data"] == "../data/a.npz"
    Path("project").rename("moved")
    cli("train --resume --out moved/runs/a.pt --steps 48")
    assert torch.load("moved/runs/a.pt")["log"][-1, 0] == 48


def test_paper_prints_which_values_are_the_papers(cli):
    stated, ours = cli(f"train --env Hopper-v4 --paper {TINY}").splitlines()[:2]
    assert "algo=ppo, latents=6" in stated and "alpha" not in stated and "alpha=0.001" in ours
    assert acbvae.load("ckpt.pt").settings.max_precond_dim == 0


def test_training_restores_the_floating_point_mode_of_every_thread():
    code = (
        "import torch, train; torch.set_num_threads(2)\n"
        "train.train('toy:Odd-v0', steps=16, num_envs=2, rollout=8, cores=2)\n"
        "print(torch.full((1_000_000,), 1e-39).mul(1).count_nonzero().item())"
    )
    assert start_python(code=code).communicate()[0].splitlines()[-1] == "1000000"


def test_resuming_on_a_changed_environment_is_reported(cli, capsys):
    train(lambda: gym.make("Pendulum-v1", g=2.0), out="a.pt", **TINY_SETTINGS)
    for g, is_reported in ((2.0, False), (25.0, True)):
        train(lambda g=g: gym.make("Pendulum-v1", g=g), out="a.pt", resume=True)
        assert ("has changed" in capsys.readouterr().out) == is_reported
