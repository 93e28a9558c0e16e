"""Checkpoints of every released format load, predict what they did, and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from pytest import approx

import acbvae
from acbvae_kit.data import checkpoints

# Versions 0.1.0, 0.2.0 and 0.4.0 wrote these files, and the outputs in expected.json beside them.
OLDEST = [(1, "CartPole"), (1, "Breakout"), (2, "CartPole")]
FORMAT_3 = [(3, "Hopper"), (3, "DSpritesColor"), (3, "Breakout")]


def load_fixture(version, name):
    directory = ROOT / "tests" / f"format{version}"
    agent = acbvae.load(directory / f"{name}.pt")
    obs = (np.arange(agent.preprocessor.size) % 251).reshape(1, *agent.preprocessor.obs_shape)
    return agent, obs, json.loads((directory / "expected.json").read_text())[name]


@pytest.mark.parametrize(("version", "name"), OLDEST)
def test_formats_1_and_2_predict_as_they_did(version, name):
    agent, obs, expected = load_fixture(version, name)
    assert [*agent.encode(obs)[0][0], *agent.predict(obs, np.array([1])).ravel()[-4:]] == approx(expected, abs=1e-3)


@pytest.mark.parametrize(("version", "name"), FORMAT_3)
def test_format_3_predicts_as_it_did(version, name):
    agent, obs, expected = load_fixture(version, name)
    obs = obs if agent.preprocessor.is_image else obs / 10
    prediction = agent.predict(obs, np.ones((1, *agent.action_codec.shape), int)).ravel()
    assert prediction[:: len(prediction) // 32 + 1] == approx(expected["prediction"], abs=1e-3)
    assert np.ravel(agent.encode(obs)) == approx(expected["mu"] + expected["sigma"], abs=1e-3)
    assert not agent.settings.has_policy or agent.act(obs).ravel() == approx(expected["action"], abs=1e-3)


@pytest.mark.parametrize(("version", "name"), OLDEST + FORMAT_3)
def test_migration_keeps_the_optimizer_state_and_the_log_and_resumes(cli, version, name):
    shutil.copy(ROOT / "tests" / f"format{version}" / f"{name}.pt", "ckpt.pt")
    old = torch.load("ckpt.pt")
    assert old["acbvae_format"] == version and f"{old['log'][-1, 4]:.3g}" in cli("compare ckpt.pt --out table.csv")
    cli("train --resume")  # the run is complete, so this only saves it in the current format
    new, agent = torch.load("ckpt.pt"), acbvae.load("ckpt.pt")
    before, after = old["optimiser"]["state"], new["optimiser"]["state"]
    assert new["acbvae_format"] == checkpoints.FORMAT and after[0]["step"] == 2
    for key in ("exp_avg", "exp_avg_sq"):
        sums = [sorted(entry[key].double().sum().item() for entry in state.values()) for state in (before, after)]
        assert sums[0] == approx(sums[1], abs=1e-12)
    assert torch.equal(after[0]["exp_avg"], before[0]["exp_avg"])
    assert [after[index]["exp_avg"].shape for index in range(len(after))] == [p.shape for p in agent.parameters()]
    old_bases = [axes for axes, _ in old["optimiser"].get("axes", [])] + [
        x["axes"] for x in before.values() if "axes" in x
    ]
    new_bases = [entry["eigenvectors"] for entry in after.values() if "eigenvectors" in entry]
    assert sorted(x.tolist() for x in old_bases) == sorted(x.tolist() for x in new_bases)

    cli("train --resume --steps 48")
    log, width = torch.load("ckpt.pt")["log"], old["log"].shape[1]
    assert log[:, 0].tolist() == [16, 32, 48] and log[:-1, :width] == approx(old["log"], nan_ok=True)
    assert log[:-1, width:].isnan().all()
    assert np.genfromtxt(Path("ckpt.csv"), delimiter=",", names=True)["kl1"] == approx(log[:, 5], rel=1e-5)
