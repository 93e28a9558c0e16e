"""Fixtures and helpers that all test modules share."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist runs one process on each core; this must precede torch's import

import sys

sys.modules["triton"] = None  # torch.optim would import this GPU compiler, which is slow and reports leaks at exit

from io import BytesIO
from pathlib import Path

import hypothesis
import pytest
import torch
from PIL import Image

import envs
import train
from acbvae_kit.rendering import curves
from acbvae_kit.training import setup

ROOT = Path(__file__).parent.parent
CHEETAH = ROOT / "pretrained" / "HalfCheetah-v4.pt"
TINY = "--num-envs 2 --rollout 8 --steps 32 --epochs 1 --hidden 16"
TINY_SETTINGS = dict(num_envs=2, rollout=8, steps=32, epochs=1, hidden=16)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def new_agent(env, paper=False, **flags):
    return setup.create_new_agent(env, paper=paper, **flags)[0]


def collect_batch(agent):
    torch.manual_seed(0)
    with envs.VecEnv(agent.env, agent.settings.num_envs, [0]) as vec_env:
        return train.collect_rollout(agent, vec_env)


@pytest.fixture(autouse=True)
def curve_figures(request, monkeypatch):
    """The figures of learning curves, in a test that requests them. Other tests skip the slow plotting."""
    figures, encode = [], curves.encode_curves
    if "curve_figures" in request.function.__code__.co_varnames:
        monkeypatch.setattr(curves, "encode_curves", lambda *args: figures.append(args[0]) or encode(*args))
    else:
        Image.new("L", (2, 2)).save(png := BytesIO(), "png")
        monkeypatch.setattr(curves, "plot_training_curves", lambda *_: png.getvalue())
    return figures


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run "train --env ..." in an empty directory. Returns its output or, with fails=True, its error message."""
    monkeypatch.chdir(tmp_path)

    def run(line, *arguments, fails=False):
        script, *words = line.split()
        monkeypatch.setattr(sys, "argv", [f"{script}.py", *words, *map(str, arguments)])
        monkeypatch.delenv("UV_RUN_RECURSION_DEPTH", raising=False)
        code = None
        try:
            __import__(script).main()
        except SystemExit as stop:
            code = stop.code
        output = capsys.readouterr().out
        if fails:
            assert isinstance(code, str) and len(code.splitlines()) <= 2, code
            return code
        assert not code, code
        return output

    return run
