"""Counterfactuals: what would have followed another action in the same state?

A simulator holds B visited states as `obs`, with the `action` taken in each. `step(action)` tries one action per
state. Its result and `state` are (B, elements + factors): the flattened observation, then the true factors.
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from acbvae import Agent
from acbvae_kit import runtime
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.env.atari import get_emulator_options
from acbvae_kit.env.registry import EnvSource, make_env
from acbvae_kit.env.wrappers import preserve_global_rngs
from acbvae_kit.evaluation.evaluation_set import EvaluationSet, compute_scale
from acbvae_kit.evaluation.rollouts import limit_row_count, make_exploration_policy, record_rollout

TOLERANCE = 1e-3  # in standard deviations; a smaller difference between two outcomes is rounding error
MAX_REPLAY_STATES = 100  # actions are tried in at most this many states
MAX_PREFIX_LENGTH = 20  # replay repeats every action since the reset, so it only reaches early states


def flatten_state(agent: Agent, obs: np.ndarray, factors: Any = None) -> np.ndarray:
    """Return (B, elements + factors). Of a frame stack, only the newest frame counts."""
    parts = [agent.preprocessor.get_newest_obs(obs), *([] if factors is None else [factors])]
    dtype = np.float32 if agent.preprocessor.is_image else np.float64
    return np.concatenate([np.reshape(part, (len(obs), -1)) for part in parts], axis=1, dtype=dtype)


class AtariSnapshotEnv(gym.Env[Any, Any]):
    """An Atari game, without sticky actions, whose state can be restored. The vector emulator's cannot."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    # Area resampling from 210 × 160 to 84 × 84 pixels is one matrix product per axis. It is torch's, because
    # NumPy's thread pool would compete with the policy's.
    RESIZE = tuple(torch.eye(n).repeat_interleave(84, 0).view(84, n, n).mean(1) for n in (210, 160))

    def __init__(self, ale: Any, initial_state: Any, actions: list[Any], frameskip: int) -> None:
        self.ale, self.initial_state, self.actions, self.frameskip = ale, initial_state, actions, frameskip
        self.action_space = gym.spaces.Discrete(len(actions))

    @classmethod
    def create_factory(cls, env: EnvSource) -> EnvSource:
        """Return a factory whose instances share one emulator, because loading the ROM is slow."""
        from ale_py import Action, ALEInterface, roms

        ale, options = ALEInterface(), get_emulator_options(env)
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("random_seed", 0)
        ale.loadROM(str(roms.get_rom_path(options["game"])))
        ale.act(Action.FIRE)  # as the vector emulator does at the start of a game
        actions = ale.getLegalActionSet() if options["full_action_space"] else ale.getMinimalActionSet()
        return functools.partial(cls, ale, ale.cloneState(include_rng=True), actions, options["frameskip"])

    def set_state(self, emulator_state: Any, frames: np.ndarray) -> None:
        self.snapshot = emulator_state, frames

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.set_state(self.initial_state, np.zeros((4, 84, 84), np.uint8))
        return self.step(0)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.ale.restoreState(self.snapshot[0])
        screens = []
        for remaining in reversed(range(self.frameskip)):
            self.ale.act(self.actions[int(action)])
            if remaining < 2:  # sprites flicker, so a frame is the maximum of the last two screens
                screens.append(self.ale.getScreenGrayscale()[:210])
        screen = torch.from_numpy(np.max(screens, axis=0)).float()
        frame = (self.RESIZE[0] @ screen @ self.RESIZE[1].T).round().byte().numpy()
        self.set_state(self.ale.cloneState(include_rng=True), np.concatenate([self.snapshot[1][1:], frame[None]]))
        return self.snapshot[1], 0.0, self.ale.game_over(), False, {}


class ReplaySimulator:
    """Returns the environment to a visited state, from a snapshot or by replaying a seed and an action prefix."""

    def __init__(self, sample: EvaluationSet, source: EnvSource, env: Any, use_snapshots: bool) -> None:
        self.sample, self.source, self.env, self.uses_snapshots = sample, source, env, use_snapshots
        agent, seed = sample.agent, sample.seed
        policy, rng = make_exploration_policy(agent), np.random.default_rng([seed, 2])
        records, done = [], True
        prefix: list[np.ndarray]  # the actions since the last reset
        count = limit_row_count(agent, int(np.clip(2000 // agent.m, 8, MAX_REPLAY_STATES)), numbers=750_000)
        for _ in range(count * (10 if use_snapshots and not agent.preprocessor.is_image else 4)):
            if done:
                episode_seed, prefix = int(rng.integers(2**31)), []
                obs, info = env.reset(seed=episode_seed)
            start, state = np.array(obs), self.flatten(obs, info)
            origin = (episode_seed, prefix, get_snapshot(env) if use_snapshots else None)
            prefix = [*prefix, policy(start[None])[0]]
            obs, _, terminated, truncated, info = env.step(prefix[-1].copy())
            if "simulation_diverged" not in info:
                records.append((origin, start, state, prefix[-1], self.flatten(obs, info)))
            done = terminated or truncated or (len(prefix) == MAX_PREFIX_LENGTH and not use_snapshots)
        self.origins, *columns = zip(*(records[k] for k in rng.permutation(len(records))[:count]), strict=True)
        self.obs, self.state, self.action, self.outcome = map(np.array, columns)

    def flatten(self, obs: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        factors = None if self.sample.data.factors is None else info["factors"]
        return flatten_state(self.sample.agent, np.array([obs]), factors)[0]

    @preserve_global_rngs()  # once for all replays, which is much faster than once per step
    def step(self, action: np.ndarray) -> np.ndarray:
        outcomes = []
        for (seed, prefix, snapshot), last_action in zip(self.origins, action, strict=False):
            if snapshot:
                self.env.unwrapped.set_state(*snapshot)
            else:
                self.env.reset(seed=seed)
            for replayed in [last_action] if snapshot else [*prefix, last_action]:
                obs, *_, info = self.env.step(replayed.copy())
            outcomes.append(self.flatten(obs, info))
        return np.array(outcomes)


def get_snapshot(env: Any) -> tuple[Any, ...] | None:
    """Return the arguments of `set_state` for MuJoCo and Atari, and None for any other environment."""
    if hasattr(inner := env.unwrapped, "mujoco_renderer"):
        return inner.data.qpos.copy(), inner.data.qvel.copy()
    return inner.snapshot if isinstance(inner, AtariSnapshotEnv) else None


class RegressionSimulator:
    """Estimates outcomes from transitions: s′ − s ≈ f(s) + B(s)·(a − E[a | s]), with B linear in s.

    Subtracting E[a | s] removes what the action merely reveals about the state (Robinson, 1988).
    """

    def __init__(self, agent: Agent, data: TransitionDataset, rng: np.random.Generator) -> None:
        # A row's next factors are in the following row, unless a trajectory ends there.
        factors = data.factors if (data.valid & ~data.done).mean() > 0.25 else None
        rows = np.flatnonzero(data.valid if factors is None else data.valid & ~data.done)
        rows = rng.permutation(rows)[: limit_row_count(agent, 10_000, numbers=20_000_000)]
        state = flatten_state(agent, data.obs[rows], None if factors is None else factors[rows])
        change = flatten_state(agent, data.next_obs[rows], None if factors is None else factors[rows + 1]) - state
        # The regressors are the state's whitened principal components, and random features of those for f.
        standardized = torch.tensor((state - state.mean(0)) / compute_scale(state), dtype=torch.float32)
        vectors, values, _ = torch.svd_lowrank(standardized, min(32, *state.shape))
        components = vectors[:, values > 1e-3 * values[0]].double().numpy() * np.sqrt(len(rows))
        linear = np.column_stack([np.ones(len(rows)), components])
        weights = rng.normal(size=(linear.shape[1], min(64, len(rows) // 20))) / np.sqrt(linear.shape[1])
        controls = np.hstack([linear, np.tanh(2 * linear @ weights)])
        linear = linear[:, : 1 + 128 // agent.m]  # B has about 128 coefficients per element at most
        a = agent.action_codec.to_vector(data.action[rows]).double().numpy()
        expected = controls @ np.linalg.lstsq(controls, a)[0]
        is_identified = (a - expected).std(0) > 0.05 * a.std(0)  # False if the state determines the action
        treatments = ((is_identified * (a - expected))[:, :, None] * linear[:, None]).reshape(len(rows), -1)
        design = np.hstack([treatments, controls])
        inverse = np.linalg.pinv(design, rcond=1e-6)
        coefficients, leverage = inverse @ change, (design * inverse.T).sum(1, keepdims=True)
        # Keep only the coefficients of B that are significant under robust (HC3) standard errors.
        variance = inverse**2 @ np.square((change - design @ coefficients) / np.maximum(1 - leverage, 1e-9))
        slopes, drift = np.split(coefficients, [treatments.shape[1]])
        slopes *= abs(slopes) > (1.5 + np.sqrt(2 * np.log(slopes.size))) * np.sqrt(variance[: len(slopes)])
        kept = slice(limit_row_count(agent, 500, numbers=750_000 * 4 // max(agent.m, 4)))
        self.agent, self.slopes, self.linear, self.expected = agent, slopes, linear[kept], expected[kept]
        self.obs, self.action, self.state = data.obs[rows[kept]], data.action[rows[kept]], state[kept]
        self.baseline = self.state + controls[kept] @ drift

    def step(self, action: np.ndarray) -> np.ndarray:
        residual = self.agent.action_codec.to_vector(action).numpy() - self.expected
        return self.baseline + (residual[:, :, None] * self.linear[:, None]).reshape(len(action), -1) @ self.slopes


Simulator = ReplaySimulator | RegressionSimulator


def compute_state_scale(sample: EvaluationSet, simulator: Simulator) -> np.ndarray:
    """Return the divisor of each column of `simulator.state`."""
    elements = np.broadcast_to(sample.obs_scale.ravel(), np.prod(sample.agent.preprocessor.target_shape))
    scale = np.append(elements, [] if sample.data.factors is None else compute_scale(sample.data.factors))
    return scale[: simulator.state.shape[1]].astype(simulator.state.dtype)


@runtime.use_threads(1)  # it steps one environment at a time
def create_simulator(agent: Agent, sample: EvaluationSet, dataset: TransitionDataset | None, stack: Any) -> Simulator:
    """Return the first simulator that reproduces the recorded outcomes, or else a regression.

    The regression is fitted to `dataset`, or to random actions. `stack` is the ExitStack that closes the environment.
    """
    if not dataset:
        source = AtariSnapshotEnv.create_factory(agent.env) if agent.preprocessor.is_atari else agent.env
        env = stack.enter_context(make_env(source))
        env.reset(seed=0)
        for use_snapshots in (True, False) if get_snapshot(env) else (False,):
            simulator = ReplaySimulator(sample, source, env, use_snapshots)
            error = abs(simulator.step(simulator.action) - simulator.outcome) / compute_state_scale(sample, simulator)
            # MuJoCo's snapshot omits the contact solver's warm start, which alters a few steps.
            if (error.max(1) < TOLERANCE).mean() >= (0.9 if use_snapshots else 1):
                return simulator
        length = limit_row_count(agent, 4000, numbers=20_000_000) // 8 + 2
        dataset = record_rollout(agent, lambda _: agent.action_codec.sample_uniform(8), 8, length, sample.seed).data
    return RegressionSimulator(agent, dataset, sample.rng)
