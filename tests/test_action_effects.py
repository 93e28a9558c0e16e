"""What each action controls, in environments whose true effects are known."""

import itertools
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, new_agent
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from pytest import approx

import acbvae
import train
import traverse
from acbvae_kit import runtime
from acbvae_kit.data import sources
from acbvae_kit.evaluation import action_effects, evaluation_set, simulators

CONTINUOUS = Box(-1, 1, (2,))
UNSEEDED_DRAWS = itertools.count()


class Plane(gym.Env):
    """The action adds 0.1·move(action, state) to the state (x, y, clutter). The factors are in reverse order."""

    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    observation_names, factor_names = ("obs x", "obs y", "obs clutter"), ("clutter", "y", "x")

    def __init__(self, action_space=CONTINUOUS, move=lambda a, s: [*a, 0], factors=True, seeded=True):
        self.action_space, self.move, self.has_factors, self.is_seeded = action_space, move, factors, seeded

    def get_info(self):
        return {"factors": self.state[::-1].copy()} if self.has_factors else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.uniform(-1, 1, 3), 0
        return self.state.copy(), self.get_info()

    def step(self, action):
        rng = self.np_random if self.is_seeded else np.random.default_rng(next(UNSEEDED_DRAWS))
        self.state = self.state + 0.1 * np.array(self.move(action, self.state)) + [0, 0, rng.normal(0, 0.05)]
        self.step_count += 1
        return self.state.copy(), 0.0, False, self.step_count == 30, self.get_info()


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(traverse, "collect_evaluation_set", partial(evaluation_set.collect_evaluation_set, brief=True))
    monkeypatch.setattr(traverse, "compute_dci", lambda mu, factors: {})


@pytest.fixture
def few_replays(monkeypatch):
    monkeypatch.setattr(simulators, "MAX_REPLAY_STATES", 30)


def create_linear_agent(encode=lambda s: F.pad(s, (0, 1)), decode=lambda z: z[:, :3], **options):
    """By default μ = (s, 0) and ŝ = s + (0.1·a, 0), which is the true model of `Plane`."""
    agent = new_agent(partial(Plane, **options), algo="random", latents=4, action_scale=0.1).eval()
    agent.preprocessor.moments.mean.zero_(), agent.preprocessor.moments.variance.fill_(1)
    agent.encoder.forward = lambda s: (encode(s), torch.full((len(s), 4), 0.01))
    agent.decoder.forward = decode
    return agent


def list_controls(results):
    return [latent["controls"] for latent in results["mapped_latents"]]


def test_true_model_gets_perfect_scores(few_replays):
    report = traverse.traverse(create_linear_agent(), show=False)
    results, effects = report.results, report.results["action_effects"]
    assert list_controls(results) == ["x", "y"] and effects["method"] == "replay"
    assert effects["real"] * report.sample.obs_scale == approx(0.1 * np.eye(2, 3), abs=1e-4)
    assert np.array(effects["predicted"]) == approx(np.array(effects["real"]), abs=1e-4)
    assert np.array(effects["factors"]) == approx(np.array(effects["real"])[:, ::-1], abs=1e-4)
    assert [results[key] for key in ("fidelity", "sweep_fidelity", "reach_success")] == approx([1, 1, 1], abs=1e-3)
    assert results["concentration"] == approx(1) and results["verdict"].startswith("Yes")
    assert "control x, y. 2 of 2 mapped latents encode" in report.summary[0] and "works" in report.summary[0]


def test_accurate_but_entangled_model_fails_to_reach(few_replays):
    # μ₁ and μ₂ are only channels for the action, and the state is stored in the other latents.
    agent = new_agent(Plane, algo="random", latents=5, action_scale=0.1).eval()
    agent.encoder.forward = lambda s: (F.pad(s, (2, 0)), torch.full((len(s), 5), 0.01))
    agent.decoder.forward = lambda z: z[:, 2:] + F.pad(z[:, :2], (0, 1))
    report = traverse.traverse(agent, show=False)
    assert report.results["fidelity"] == approx(1, abs=1e-3) and report.results["reach_success"] == 0
    assert "0 of 2 mapped latents encode" in report.summary[0] and "does not work" in report.summary[0]


@pytest.mark.parametrize(
    ("matrix", "fidelity", "verdict"),
    [([[-1, 0], [0, -1]], -1, "No."), ([[0, 1], [1, 0]], 0, "No."), ([[1, 0], [0, 0.3]], 1, "0.30 times the real")],
)
def test_wrong_action_effects_change_the_verdict(matrix, fidelity, verdict, few_replays, monkeypatch):
    monkeypatch.setattr(traverse, "evaluate_reach", lambda *_: {"reach_success": None})
    agent = create_linear_agent()
    agent.condition = lambda z, a: z + F.pad(a @ torch.tensor(matrix, dtype=torch.float32), (0, 2))
    results = traverse.traverse(agent, show=False).results
    assert results["fidelity"] == approx(fidelity, abs=1e-3) and verdict in results["verdict"]
    assert list_controls(results) == ["x", "y"]  # measured in the environment, whatever the model predicts


def select_move(*moves):
    return lambda action, state: moves[int(action)]


STAY, RIGHT, LEFT, UP = [0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0]
CASES = {
    "unused entry": (CONTINUOUS, lambda a, s: [0, a[0], 0], ["y", None]),
    "cancels on average": (CONTINUOUS, lambda a, s: [a[0] * s[2], a[1] + 0.05 * a[0], 0], ["x", "y"]),
    "two no-ops": (Discrete(4), select_move(RIGHT, STAY, UP, STAY), ["x", None, "y", None]),
    "no no-op": (Discrete(2), select_move(RIGHT, LEFT), ["x", "x"]),
    "two speeds": (Discrete(3), select_move(STAY, RIGHT, [2, 0, 0]), [None, "x", "x"]),
    "no-op with drift": (Discrete(3), lambda a, s: [a - 1 - 3 * s[0] + 3 * s[1], 0, 0], ["x", None, "x"]),
    "multi-discrete": (MultiDiscrete([2, 3], start=[0, -1]), lambda a, s: [a[1], a[0], 0], [None, "y", "x"]),
    "bits": (MultiBinary(2), lambda a, s: [a[1], a[0], 0], ["y", "x"]),
    "integer box": (Box(0, 1, (2,), np.int64), lambda a, s: [*a, 0], ["x", "y"]),
}


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_controls_is_measured_by_replay_or_else_by_regression(case, seeded, few_replays, monkeypatch):
    monkeypatch.setattr(traverse, "evaluate_reach", lambda *_: {"reach_success": None})
    action_space, move, expected = CASES[case]
    agent = new_agent(partial(Plane, action_space, move, seeded=seeded), algo="random")
    results = traverse.traverse(agent, show=False).results
    assert list_controls(results) == expected
    assert results["action_effects"]["method"] == ("replay" if seeded else "regression")
    assert ("fidelity" in results) == seeded and results["verdict"].startswith("No")  # the model is untrained


def test_without_factors_controls_names_an_observation_element(few_replays):
    results = traverse.traverse(create_linear_agent(factors=False), show=False).results
    assert list_controls(results) == ["obs x", "obs y"] and results["reach_success"] == 1
    assert "factors" not in results["action_effects"]


def test_untrained_agent_does_not_reach_one_hot_goals():
    results = traverse.traverse(new_agent("FrozenLake-v1", algo="random"), show=False).results
    assert results["reach_success"] < 0.25


def train_offline(path, obs, action, next_obs):
    np.savez(path, obs=obs, action=action, next_obs=next_obs)
    return train.train(data=str(path), steps=1)


def test_offline_effects_are_adjusted_for_the_state_and_the_data_is_named(tmp_path):
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (3000, 4))
    # The action is correlated with element 3, which changes element 4 by itself.
    action = (0.7 * obs[:, 2:3] + rng.uniform(-0.3, 0.3, (3000, 2))).clip(-0.95, 0.95)
    next_obs = obs + np.column_stack([0.1 * action, 0 * obs[:, 2], obs[:, 2]]) + rng.normal(0, 0.01, obs.shape)
    report = traverse.traverse(train_offline(tmp_path / "a.npz", obs, action, next_obs), show=False)
    results = report.results
    assert list_controls(results) == ["s1", "s2"] and results["reach_success"] is None
    assert results["action_effects"]["real"] * report.sample.obs_scale == approx(0.095 * np.eye(2, 4), abs=0.005)
    assert results["data"]["name"] == "a.npz" and "fidelity" not in results
    assert results["data"]["sha256"] == report.agent.source_identity != ""


def test_memorized_noise_is_scored_on_held_out_rows(tmp_path):
    rng = np.random.default_rng(0)
    obs, action, next_obs = rng.normal(size=(300, 4)), rng.uniform(-1, 1, (300, 2)), rng.normal(size=(300, 4))
    agent = train_offline(tmp_path / "noise.npz", obs, action, next_obs)
    report = traverse.traverse(agent, show=False)
    assert not np.isin(report.sample.data.obs, sources.reopen_source(agent).obs).any()
    assert list_controls(report.results) == [None, None] and report.results["verdict"].startswith("No")


def create_simulator(agent, stack):
    sample = evaluation_set.collect_evaluation_set(agent, None, 0, brief=True)
    return sample, simulators.create_simulator(agent, sample, None, stack)


@pytest.mark.parametrize("stack_size", [0, 2])
def test_mujoco_uses_snapshots_unless_a_wrapper_has_state(stack_size, monkeypatch):
    monkeypatch.setattr(simulators, "limit_row_count", lambda *_, **__: 10)
    agent = new_agent(
        (lambda: gym.wrappers.FrameStackObservation(gym.make("Hopper-v5"), 2)) if stack_size else "Hopper-v5"
    )
    with ExitStack() as stack, runtime.use_seed(0):
        _, simulator = create_simulator(agent, stack)
        assert simulator.uses_snapshots == (not stack_size)
        assert simulator.step(simulator.action) == approx(simulator.outcome, abs=1e-4)


def test_sprite_model_passes_and_its_start_state_shows_the_heart(monkeypatch):
    report = traverse.traverse(ROOT / "pretrained" / "DSprites-v0.pt", show=False)
    assert list_controls(report.results) == ["vertical", "horizontal", "rotation", "scale"]
    assert report.results["fidelity"] > 0.6 and report.results["reach_success"] > 0.6
    assert report.examples["action_effects"]["real"].shape == (4, 64, 64, 1)
    # Where the decoder draws no heart but is close to it, the real image must show no square.
    row = [report.examples["start_row"]]
    heart = torch.tensor(report.agent.decode(report.sample.mu[row])[..., 0] > 64).float()
    ring = (F.max_pool2d(heart, 7, 1, 3) - F.max_pool2d(heart, 3, 1, 1)).numpy() > 0
    assert (report.sample.data.obs[row][..., 0][ring] > 0).mean() < 0.03


def test_breakout_effects_and_pixel_reach(monkeypatch):
    agent = acbvae.load(ROOT / "pretrained" / "Breakout.pt")
    sources.reopen_source(agent)
    monkeypatch.setattr(traverse, "GOAL_COUNT", 36)
    with ExitStack() as stack, runtime.configure_torch(agent, 0):
        sample, simulator = create_simulator(agent, stack)
        effects = action_effects.measure_action_effects(agent, sample, simulator)
        # The snapshot emulator's frames match the vector emulator's, apart from what moves.
        assert np.median(abs(np.median(simulator.obs, axis=(0, 1)) - np.median(sample.data.obs, axis=(0, 1)))) <= 1
        assert effects.controls[0] is None and all(index // 84 in range(74, 80) for index in effects.controls[2:])
        assert traverse.evaluate_fidelity(agent, simulator, effects)["fidelity"] > 0.7
        assert traverse.evaluate_reach(agent, sample, effects)["reach_success"] > 0.7
        reach = agent.reach
        agent.reach = lambda obs, target: reach(obs, -target)  # toward the mirror image of each goal
        assert traverse.evaluate_reach(agent, sample, effects)["reach_success"] < 0.4
