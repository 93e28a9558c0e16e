"""The columns of the log, and its estimate of the return."""

import csv
from pathlib import Path

import gymnasium as gym
import matplotlib.style
import numpy as np
import pytest
from conftest import TINY
from PIL import Image
from pytest import approx

from train import train


class Rising(gym.Env):
    """The reward of its k-th step overall is k. An episode may terminate after `length` steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length=None):
        self.length, self.total = length, 0

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.total, self.age = self.total + 1, self.age + 1
        return np.zeros(1, np.float32), self.total, self.age == self.length, False, {}


def read_column(name):
    return [float(row[name] or "nan") for row in csv.DictReader(Path("ckpt.csv").read_text().splitlines())]


def train_with_rising_rewards(limit, length=None):
    spec = gym.envs.registration.EnvSpec("Rising-v0", Rising, max_episode_steps=limit, kwargs={"length": length})
    train(lambda: gym.make(spec), out="ckpt.pt", num_envs=3, rollout=2, steps=36, epochs=1)


def test_return_estimate_changes_between_episode_ends(cli, curve_figures):
    train_with_rising_rewards(limit=6)
    assert read_column("return") == approx([np.nan, np.nan, 21, 21, 21, (21 + 57) / 2], nan_ok=True)
    estimates = [(1 + 2) * 6 / 2, (1 + 2 + 3 + 4) * 6 / 4, 21, sum(range(3, 9)), sum(range(5, 11)), 57]
    assert read_column("return_estimate") == estimates
    panel = curve_figures[0].axes[0]
    solid, dotted, dots = panel.lines
    assert np.isnan(solid.get_ydata()).all() and (dotted.get_linestyle(), dotted.get_ydata().tolist()) == (
        ":",
        estimates,
    )
    assert dots.get_xydata()[-2:].tolist() == [[18, 21], [36, 39]]
    assert "estimate" in panel.get_legend().texts[1].get_text()


@pytest.mark.parametrize(("limit", "estimated"), [(None, 0), (6, 1)])
def test_return_estimate_is_missing_after_early_termination(cli, curve_figures, limit, estimated):
    train_with_rising_rewards(limit, length=3)
    assert np.isfinite(read_column("return_estimate")).tolist() == [True] * estimated + [False] * (6 - estimated)
    assert len(curve_figures[0].axes[0].lines) == 1


def test_curves_ignore_a_dark_matplotlib_style(cli, curve_figures):
    with matplotlib.style.context("dark_background"):
        cli(f"train --env toy:Point-v0 {TINY}")
        cli("compare ckpt.pt")
    for name in ("ckpt.png", "comparison.png"):
        pixels = np.array(Image.open(name).convert("L"))
        assert len(curve_figures) == 2 and np.median(pixels) == 255 and pixels.min() == 0
