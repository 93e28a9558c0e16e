"""The metrics and verdicts of traverse.py, on models whose results are known."""

import json
import tracemalloc
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy
from conftest import CHEETAH, new_agent
from pytest import approx
from sklearn.ensemble import RandomForestRegressor

import acbvae
import envs
import traverse
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.evaluation import dci, evaluation_set, rollouts, simulators
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.report import verdicts


def create_perfect_model():
    """μ = (s, 0) and ŝ = z₁..₃, so that ŝ = s + (2·action, 0)."""
    agent = new_agent(partial(toy.Random, toy.VECTOR, toy.Point.action_space), latents=4, action_scale=1.0)
    agent.encoder.forward = lambda s: (F.pad(s, (0, 1)), torch.full((len(s), 4), 0.01))
    agent.decoder.forward = lambda z: z[:, :3]
    return agent.eval()


def create_transitions(count, seed=0):
    rng = np.random.default_rng(seed)
    obs, action = rng.normal(size=(count, 3)), rng.choice([-0.5, 0.5], (count, 2))
    return TransitionDataset(obs, action, obs + np.pad(2 * action, ((0, 0), (0, 1))), np.ones(count, bool))


def test_sweep_passes_through_mu_and_stays_in_range():
    agent, mu = create_perfect_model(), np.array([[0.5, 6, 1, 0]])
    sample = EvaluationSet(agent, create_transitions(20000), 0)
    mapped, unmapped = (traverse.sweep_latent(agent, sample, mu, i) for i in (0, 2))
    assert mapped[:, 0] == approx(np.linspace(-0.5, 1.5, 9)) and (mapped[:, 1:] == mu[:, 1:]).all()
    assert unmapped[[0, 4, 8], 2] == approx([-1.96, 1, 1.96], abs=0.05)
    displayed = traverse.sweep_latent(agent, sample, mu, 0, full_range=True)
    assert displayed[[0, 4, 8], 0] == approx([-2.65, 0.5, 2.65], abs=0.06)  # percentiles of N(0, 1) ± 1
    spread = traverse.compute_sweep_std(agent.decode(mapped), np.array([2, 1, 1]))
    assert spread == approx([np.sqrt(15 / 36) / 2, 0, 0], abs=1e-6)


def test_traversal_memory_is_linear_in_the_latent_count():
    agent = new_agent(partial(toy.Random, toy.VECTOR, toy.Point.action_space), latents=1024).eval()
    sample = EvaluationSet(agent, create_transitions(300), 0)
    tracemalloc.start()
    results = traverse.evaluate_traversals(agent, sample, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert results["spread"].shape == (1024, 3) and peak < 50e6


def test_perfect_model_beats_baselines_by_expected_margins():
    data, reference = create_transitions(5000), create_transitions(500, seed=1)
    errors = traverse.compute_prediction_errors(create_perfect_model(), data, reference, np.ones(3))[""]
    assert errors.pop("state_blind") == approx(1 + 1 / 16, abs=0.08)
    assert errors == approx({"model": 0, "shuffled_actions": 4 / 3, "copy_state": 2 / 3}, abs=0.04)


def test_action_only_baseline_wins_if_the_action_reveals_the_state():
    action = np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 2))
    obs = np.pad(4 * action, ((0, 0), (0, 1)))
    data = TransitionDataset(obs, action, 1.5 * obs, np.ones(2000, bool))
    parts = data.select_rows(slice(500)), data.select_rows(slice(500, None))
    errors = traverse.compute_prediction_errors(create_perfect_model(), *parts, 1)[""]
    assert errors["state_blind"] < 0.05 * errors["copy_state"]


@pytest.fixture(scope="module")
def atari_agent():
    return new_agent("BreakoutNoFrameskip-v4", policy_reads="z", hidden=16, channels=2)


def test_errors_on_changes_exclude_static_pixels(atari_agent, monkeypatch):
    monkeypatch.setattr(atari_agent, "predict", lambda obs, action: np.full((2, 84, 84), 204.0))
    obs, next_obs = np.zeros((2, 2, 4, 84, 84), np.uint8)
    next_obs[:, 3, 5, 5] = 255
    data = TransitionDataset(obs, np.zeros(2, int), next_obs, np.zeros(2, bool))
    errors = traverse.compute_prediction_errors(atari_agent, data, data, np.array(255))["_on_changes"]
    assert (errors["model"], errors["copy_state"]) == approx((0.2**2, 1))


def test_open_loop_prediction_feeds_back_its_output():
    predictions = traverse.predict_open_loop(create_perfect_model(), np.zeros((1, 3)), np.full((3, 1, 2), 0.5))
    assert predictions[:, 0, 0] == approx([1, 2, 3])


def test_segments_cross_neither_episode_ends_nor_invalid_rows():
    data = create_transitions(120)
    data.obs[:, 0], data.done, data.valid = np.arange(120), np.arange(120) % 12 == 10, np.arange(120) % 6 != 5
    sample = EvaluationSet(create_perfect_model(), data, 0)
    assert (sample.data.obs[sample.sample_segments(15, 8), 0] % 6 == np.arange(5)[:, None]).all()


def test_large_images_get_fewer_rows():
    space = gym.spaces.Box(0, 255, (256, 256, 3), np.uint8)
    agent = new_agent(partial(toy.Random, space, toy.CHOICE), channels=2, algo="random")
    agent.encode = lambda obs: np.zeros((2, len(obs), agent.n))
    assert 20e6 < evaluation_set.collect_evaluation_set(agent, None, seed=0).data.obs.nbytes < 80e6


def test_truncated_tree_equals_a_tree_of_that_depth():
    rng = np.random.default_rng(0)
    mu = rng.normal(size=(2000, 3))
    deep, shallow = (
        RandomForestRegressor(1, max_depth=depth, random_state=0).fit(mu, mu[:, 0] + 0.7 * mu[:, 2])
        for depth in (16, 4)
    )
    predictions, importances = dci.truncate_tree(deep[0], mu)
    assert predictions[1] == approx(shallow.predict(mu)) and importances[1] == approx(shallow.feature_importances_)
    assert predictions[-1] == approx(deep.predict(mu))


ERRORS = dict(model=1, copy_state=2, state_blind=2, shuffled_actions=2)
EFFECTS = dict(real=[[1, 0], [0, 0]], predicted=[[1, 0], [0, 0]], gain=[1, None])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "Yes."),
        ({"sweep_fidelity": 0.7}, "In part: the predicted effects of the actions only roughly"),
        ({"fidelity": 0.2}, "No."),
        ({"random_action_error": ERRORS | {"state_blind": 1}}, "than predicting from the action alone"),
        ({"action_effects": EFFECTS | {"gain": [2.4, None]}}, "2.40 times the real one"),
        ({"action_effects": EFFECTS | {"predicted": [[1, 0], [0, 1]]}}, "an action that has none"),
        ({"prediction_error": ERRORS | {"model": 4.8}, "prediction_error_on_changes": ERRORS}, "2.4 times"),
    ],
)  # fmt: skip
def test_prediction_verdict_reflects_all_evidence(changes, expected):
    results = dict(prediction_error=ERRORS, random_action_error=ERRORS, action_effects=EFFECTS, fidelity=0.9) | changes
    assert expected in verdicts.judge_predictions(results)
    assert verdicts.judge_predictions(results).startswith("Yes") == (not changes)


def test_estimated_effects_are_not_called_real():
    results = dict(prediction_error=ERRORS, action_effects=EFFECTS)
    assert "estimated ones on average" in verdicts.judge_predictions(results)
    results["action_effects"] = EFFECTS | {"predicted": [[0.3, 1], [0, 0]]}
    assert verdicts.judge_predictions(results).startswith("No.")


def ablate(env, encode, act_from, latents=(), sigma=0.01):
    """Return the ablation results and verdict of a policy whose encoder and action rule are given."""
    agent = new_agent(env, latents=5)
    agent.encode = lambda obs: (np.pad(encode(obs), ((0, 0), (0, 5)))[:, :5], np.full((len(obs), 5), sigma))
    agent.act_from = act_from
    rng = np.random.default_rng(0)
    sample = SimpleNamespace(mu=np.zeros((1, 5)), sigma=np.full((1, 5), sigma), seed=0, rng=rng)
    results = traverse.evaluate_ablations(agent, sample, list(latents)) | {
        "verdict": "Yes.",
        "latents": {"spread": [1] * 4},
    }
    results["audit"]["verdict"] = verdicts.judge_transparency(results)
    return results


def ablate_point(offset=0, **options):
    def make_env():
        return gym.wrappers.TransformReward(gym.make("toy:Point-v0"), lambda reward: reward + offset)

    return ablate(make_env, lambda obs: obs - 1000, lambda mu, sigma, sample: (-mu[:, :2]).clip(-0.5, 0.5), **options)


def test_ablations_find_the_latent_that_the_policy_uses():
    results = ablate_point(latents=[0, 2])
    audit = results["audit"]
    assert audit["all_frozen"] < audit["frozen"]["mu1"] < audit["frozen"]["mu3"] - 5
    assert audit["sigma_frozen"] == audit["free"] > audit["z_for_mu"] and audit["verdict"].startswith("Transparent")

    def judge(audit_changes=None, **changes):
        return verdicts.judge_transparency(results | changes | {"audit": audit | (audit_changes or {})})

    assert "needs μ1" in judge({"frozen": {"mu1": -99}}, latents={"spread": [0, 1, 1, 1]})
    assert judge({"episodes": audit["episodes"] | {"z_for_mu": np.tile([-99, 99], 5)}}).startswith("Inconclusive")
    assert judge(verdict="No. The model predicts black.").startswith("Not transparent")
    assert "noise hides" in ablate_point(sigma=10)["audit"]["verdict"]


def test_reward_offset_changes_neither_the_verdict_nor_kept_on_z():
    plain, shifted = (ablate_point(offset, sigma=0.1)["audit"] for offset in (0, 100))
    assert shifted["free"] == approx(plain["free"] + 2000) and shifted["verdict"] == plain["verdict"]
    assert shifted["kept_on_z"] == approx(plain["kept_on_z"]) and 0.8 < plain["kept_on_z"] < 0.99


def test_noisy_sparse_reward_gets_more_episodes():
    table = np.array([0, 3, 0, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 2, 0])  # reaches the goal in a minority of episodes
    results = ablate(
        lambda: gym.make("FrozenLake-v1", max_episode_steps=25),
        lambda obs: obs.argmax(1)[:, None] * 1.0,
        lambda mu, *_, **__: table[mu[:, 0].round().astype(int)],
    )
    assert results["audit"]["verdict"].startswith("Transparent") and len(results["returns"]) > 10
    rare = {"free": np.eye(10)[0], "all_frozen": np.zeros(10)}
    assert not verdicts.is_conclusive(rare) and not verdicts.is_conclusive(rare | {"free": np.zeros(10)})


class Corridor(gym.Env):
    """Identical cells, of which the second swaps left and right. No deterministic policy reaches the end."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.cell = max(self.cell + (1 if action != (self.cell == 1) else -1), 0)
        self.step_count += 1
        return np.zeros(1, np.float32), -1.0, self.cell == 3, self.step_count == 100, {}


def test_both_action_modes_are_reported_when_they_differ():
    rng = np.random.default_rng(0)
    results = ablate(Corridor, lambda obs: obs, lambda mu, sigma, sample: rng.integers(1 - sample, 2, len(mu)))
    assert results["return"] == -100 and results["audit"]["sampled"] > -30 and results["audit"]["kept_on_z"] is None
    assert len(results["returns"]) > 10 and "about as well" in results["audit"]["verdict"]
    lines = "\n".join(verdicts.format_answers([verdicts.answer_transparency(results, "")]))
    assert "with deterministic actions" in lines and "sampled actions: -" in lines


def test_atari_policy_on_z_has_no_kept_on_z(atari_agent, monkeypatch):
    def run_episodes(agent, act, condition_count, seed, count, offset):
        return np.outer([1, 0], 10 + np.arange(count)), np.zeros((condition_count, count), bool), 10**6

    monkeypatch.setattr(traverse, "run_episodes", run_episodes)
    sample = SimpleNamespace(mu=np.zeros((1, atari_agent.n)), sigma=np.ones((1, atari_agent.n)), seed=0)
    results = traverse.evaluate_ablations(atari_agent, sample, []) | {"verdict": "Yes.", "latents": {"spread": [1]}}
    assert list(results["audit"]["episodes"]) == ["free", "all_frozen"] and results["audit"]["kept_on_z"] is None
    assert "by design" in verdicts.judge_transparency(results)


def test_stalled_atari_game_is_stopped_and_finished_games_are_dropped(atari_agent, monkeypatch):
    monkeypatch.setattr(rollouts, "STALL_STEPS", 300)
    calls = []
    policies = {
        name: lambda obs, a=a: calls.append(a) or np.full(len(obs), a) for name, a in (("noop", 0), ("fire", 1))
    }
    _, stopped = rollouts.evaluate_policies(atari_agent, policies, seed=0, count=1)
    assert stopped == {"noop": 1, "fire": 0} and calls.count(1) < 300 <= calls.count(0) < 400


@pytest.mark.parametrize(("cap", "expected", "stopped"), [(27_000, 1200, 0), (50, 50, 2)])
def test_episodes_run_to_their_end_or_to_the_cap(cap, expected, stopped, monkeypatch):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", cap)
    agent = new_agent(lambda: gym.make("toy:Endless-v0", disable_env_checker=True, max_episode_steps=1200))
    returns, counts = rollouts.evaluate_policies(agent, {"one": lambda obs: np.zeros(len(obs), int)}, seed=0, count=2)
    assert returns["one"].tolist() == [expected] * 2 and counts["one"] == stopped


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(traverse, "collect_evaluation_set", partial(evaluation_set.collect_evaluation_set, brief=True))
    monkeypatch.setattr(simulators, "MAX_REPLAY_STATES", 10)


class DifferenceAgent(acbvae.Agent):
    def get_target(self, s, next_s):
        return next_s - s


def test_model_that_cannot_be_decoded_gets_a_report_without_traversals(tmp_path, small_samples):
    agent = new_agent("toy:Point-v0", model=DifferenceAgent, algo="random")
    report = traverse.traverse(agent, tmp_path / "report", show=False)
    assert "There are no traversals" in report.summary[0] and "traversal.png" not in report.figures
    assert "spread" not in report.results and "fidelity" in report.results


def test_agent_on_an_accelerator_is_evaluated_as_a_cpu_copy(monkeypatch, small_samples):
    agent = new_agent("toy:Point-v0", algo="random")
    original = agent.preprocessor
    devices = property(lambda self: torch.device("cuda" if self is original else "cpu"))
    monkeypatch.setattr(type(original), "device", devices)
    assert traverse.traverse(agent, show=False).agent.preprocessor is not original


def test_pretrained_cheetah_runs_and_is_readable(cli, tmp_path):
    printed = cli("traverse", CHEETAH)
    output_directory = tmp_path / "HalfCheetah-v4_traverse"
    assert list(tmp_path.iterdir()) == [output_directory] and "The actions control back thigh" in printed
    results = json.loads((output_directory / "results.json").read_text())
    errors = results["prediction_error"]
    assert results["return"] > 6000 and results["fidelity"] > 0.88 and results["own_joint"]["decoder"] == 6
    assert errors["model"] < 0.5 * min(errors["shuffled_actions"], errors["copy_state"], errors["state_blind"])
    assert all(latent["controls"].startswith(latent["action"]) for latent in results["mapped_latents"])
    assert "is not visible in it" in (output_directory / "index.html").read_text(encoding="utf-8")
