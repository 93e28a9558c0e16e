"""The generated tables in docs/ match the committed results, and the metrics give known answers."""

import re

import numpy as np
import pytest
from conftest import ROOT, new_agent
from pytest import approx

from experiments import claims, metrics, problems, speed, tables
from train import train
from traverse import traverse


def test_every_table_in_the_docs_is_current():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert dict(re.findall(r"<!-- table: (\S+) -->\n(.*?)\n<!-- end -->", text, re.DOTALL)) == tables.generate_tables()


@pytest.mark.parametrize(
    ("tests", "verdict"),
    [([True, True], "reproduced"), ([True, False], "partly"), ([False, False], "not reproduced"), ([], "not tested")],
)
def test_verdict_follows_from_the_tests(tests, verdict):
    assert claims.Finding("", tests).verdict == verdict


@pytest.mark.parametrize(("score", "verdict"), [(2, "not tested"), (50, "not reproduced")])
def test_run_that_did_not_learn_tests_nothing(monkeypatch, score, verdict):
    result = {"return": score, "steps": 1000, "m": 1, "moved": [0, 0]}
    monkeypatch.setattr("experiments.result_store.read_results", lambda name: {"0": result})
    assert claims.evaluate_claim(claims.check_paddle, "Breakout-paper").verdict == verdict


@pytest.mark.parametrize(("columns", "fraction"), [([0, 1], 1), ([1, 0], 0)])
def test_steering_is_one_only_if_each_latent_changes_its_own_action(columns, fraction):
    agent = new_agent("toy:Point-v0")
    agent.policy.layers.forward = lambda h: 0.1 * h[:, columns]
    assert metrics.measure_steering(agent, np.zeros((3, 4)), np.ones((3, 4))) == approx(fraction)


def test_sprite_and_its_duplicate_are_located():
    frame = np.zeros((1, 84, 84))
    frame[0, 76:78, 30:38], frame[0, 76:78, 60:68] = 90, 40
    position, brightness, duplicate = metrics.locate_sprite(frame, *metrics.AGENT_REGIONS["Breakout"])
    assert (position.tolist(), brightness[0], duplicate[0]) == ([[0, 30 - 4]], 90, 40)


def test_short_run_is_extrapolated_without_its_startup():
    record = {"clock": [(105 + t, 10_000 * t) for t in range(11)], "end": 116, "target_time": 110}
    result = speed.summarize_run(record, start=100, steps=100_000)
    assert (result["seconds_for_a_million"], result["seconds_to_6000"]) == approx((16 + 90, 10))


def test_default_recipe_finds_what_each_action_controls_and_reaches_goals():
    agent = train(f"{problems.__name__}:Bench/PointReversed-v0", steps=30_000)
    results = traverse(agent).results
    assert [entry["controls"] for entry in results["mapped_latents"]] == ["x", "y"]
    assert metrics.measure_point(agent, None)["reached"] > 0.8 and results["dci"]["disentanglement"] > 0.85
