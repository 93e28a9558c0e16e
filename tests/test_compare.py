"""compare.py: grouping by experiment, the table in each format, the curves, and evaluation."""

import csv
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import TINY, TINY_SETTINGS
from pytest import approx

import compare
from train import train
from traverse import traverse

TRAIN = f"train --env toy:Point-v0 {TINY}"


def write_runs(runs):
    """Copy a.pt under each name, with a seed, other settings and a KL column."""
    saved = torch.load("a.pt")
    for name, (seed, settings, kl) in runs.items():
        log = saved["log"][: len(kl)].clone()
        log[:, 4] = torch.tensor(kl)
        torch.save(saved | {"log": log, "settings": saved["settings"] | {"seed": seed} | settings}, f"{name}.pt")


def test_runs_that_differ_only_in_seed_are_averaged(cli, curve_figures):
    cli(f"{TRAIN} --steps 48 --out a.pt")
    low, high = {"beta": 1.0}, {"beta": 2.0}
    write_runs({"a": (0, low, [1, 1, 1]), "b": (0, high, [7, 8, 9]), "c": (1, low, [2, 3]), "d": (2, low, [3, 5, 0])})
    _, first, second, *_ = (" ".join(line.split()) for line in cli("compare ?.pt").splitlines())
    assert first.startswith("beta=1.0 3 32 ") and first.endswith(" 3 ± 2")  # c was stopped early
    assert second.startswith("beta=2.0 1 48 ") and second.endswith(" 9")
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
    axes = curve_figures[-1].axes[-1]
    assert [text.get_text() for text in curve_figures[-1].legends[0].texts] == ["beta=1.0", "beta=2.0"]
    assert [line.get_ydata().tolist() for line in axes.lines] == [[2, 3], [7, 8, 9]]
    assert {*map(tuple, axes.collections[0].get_paths()[0].vertices)} == {(16, 1), (16, 3), (32, 1), (32, 5)}


def test_tables_keep_text_as_text_and_only_unedited_outputs_are_replaced(cli):
    cli(f"{TRAIN} --out a.pt")
    write_runs({"=50%_&": (0, {}, [1, 2]), "b": (1, {}, [1, 4])})
    command = "compare =50%_&.pt b.pt --out new/t.csv --out new/t.tex --out new/t.pdf"
    cli(command)
    (row,) = csv.DictReader(Path("new/t.csv").read_text().splitlines())
    assert (row["label"], row["kl"], float(row["kl_std"])) == ("'=50%_&", "3.0", approx(2**0.5))
    latex = Path("new/t.tex").read_text()
    assert r"=50\%\_\& & 2 & 32 &" in latex and r"3 $\pm$ 1.41 \\" in latex
    assert Path("new/t.pdf").read_bytes().startswith(b"%PDF")
    cli("compare b.pt --out new/t.csv")
    Path("new/t.tex").write_text(latex + "% my note")
    for name in ("new/t.tex", "a.csv"):
        assert "not written by compare.py" in cli(f"compare b.pt --out {name}", fails=True)


def test_repeated_seed_is_not_a_sample_and_invalid_input_is_rejected(cli):
    cli(f"{TRAIN} --out a.pt")
    shutil.copy("a.pt", "b.pt")
    assert [row["label"] for row in compare.compare(["a.pt", "b.pt"])] == ["a", "b"]
    assert "no checkpoint" in cli("compare a.pt c.pt", fails=True)
    assert ".png" in cli("compare a.pt --out a.pt", fails=True)
    assert "20 groups" in cli("compare" + " a.pt" * 21, fails=True)


def test_different_factories_are_separate_rows_and_evaluation_matches_traverse(cli):
    factories = [partial(gym.make, "Pendulum-v1", g=g, max_episode_steps=20) for g in (2.0, 25.0)]
    for seed, factory in enumerate([factories[0], *factories]):
        train(factory, seed=seed, out=f"{seed}.pt", **TINY_SETTINGS)
    rows = compare.compare(sorted(Path().glob("*.pt")), evaluate=True, env=factories)
    assert [row["seeds"] for row in rows] == [2, 1] and all("source=" in row["label"] for row in rows)
    results = traverse("2.pt", env=factories[1]).results
    assert (rows[1]["eval_return"], rows[1]["fidelity"]) == (results["return"], results["fidelity"])
    assert rows[0]["prediction_error_std"] > 0 and np.isnan(rows[0]["disentanglement"])


@pytest.mark.parametrize(("edit", "row_count"), [("  # a comment", 1), (" + 1", 2)])
def test_edited_code_is_a_separate_row(cli, monkeypatch, edit, row_count):
    monkeypatch.syspath_prepend(Path.cwd())
    source = "import acbvae\nclass Mine(acbvae.Agent):\n    def condition(self, z, a):\n        return z"
    for seed, suffix in enumerate(("", edit)):
        Path("edited.py").write_text(f"{source}{suffix}\n")
        cli(f"{TRAIN} --model edited:Mine --seed {seed} --out {seed}.pt")
        del sys.modules["edited"]
    assert len(compare.compare(["0.pt", "1.pt"])) == row_count
