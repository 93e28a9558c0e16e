"""A Gymnasium environment → batches of true transitions (s, a, r, s′).

A network is much faster on one batch of N states than on N single states, so we run N parallel
environments. Gymnasium's own vector environments reset automatically, and by default report the
jump from the end of one episode to the start of the next as a step. A decoder trained on that
would learn resets as dynamics. `VecEnv.step` therefore resets explicitly, and keeps the two apart.
"""

# `VecEnv` is the interface that training and evaluation use. Below it, a *group* steps the environments:
#
#     VecEnv ──► SyncEnvGroup, or a faster backend with the same methods
#
# Only `SyncEnvGroup` is needed to understand this file. acbvae_kit/env/backends.py selects among the others.
# Shapes: N parallel environments, T time steps.

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from acbvae_kit.env.backends import create_env_group
from acbvae_kit.env.calibration import create_validator
from acbvae_kit.env.registry import EnvSource, get_env_package, make_env
from acbvae_kit.env.wrappers import get_time_limit, preserve_global_rngs
from acbvae_kit.errors import UserError

MAX_EPISODE_STEPS = 27_000  # evaluation truncates episodes here: 30 minutes of an Atari game


class Transition(NamedTuple):
    """One step of N parallel environments. Each field has one row per environment."""

    obs: np.ndarray  # s_t
    action: np.ndarray  # a_t
    reward: np.ndarray  # r_t, as the agent learns from it
    next_obs: np.ndarray  # s_{t+1}, which is the final observation if the episode ended
    # An episode ends by termination (a fall) or by truncation (a time limit). The critic must tell them apart.
    terminated: np.ndarray  # nothing follows s_{t+1}, so V(s_{t+1}) = 0
    done: np.ndarray  # terminated or truncated
    # Training and every metric skip a row whose s_{t+1} is not a true successor, as after a simulator fault.
    valid: np.ndarray


def concatenate_transitions(steps: list[Transition]) -> Transition:
    """Join T steps of N environments into T·N rows. An environment's next step is N rows further down."""
    return Transition(*map(np.concatenate, zip(*steps, strict=True)))


class SyncEnvGroup:
    """Gymnasium environments that step one after another. The Atari and MuJoCo groups have the same methods."""

    def __init__(self, env: EnvSource, indices: range) -> None:
        self.envs = [make_env(env, index=index) for index in indices]
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        self.max_episode_steps = get_time_limit(self.envs[0])
        self.infos: list[dict[str, Any]] = [{} for _ in indices]  # the info of each current observation

    @preserve_global_rngs()  # an environment may draw from `np.random` or `random`
    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        """Start a new episode where `mask` is True, and return those environments' first observations."""
        obs = np.empty((mask.sum(), *self.observation_space.shape), self.observation_space.dtype)
        for row, i in enumerate(np.flatnonzero(mask)):
            obs[row], self.infos[i] = self.envs[i].reset(seed=None if seeds is None else int(seeds[i]))
        return obs

    @preserve_global_rngs()
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return (next_obs, reward, terminated, done, corrupted). `corrupted` marks a wrong `next_obs`."""
        next_obs = np.empty((len(actions), *self.observation_space.shape), self.observation_space.dtype)
        reward = np.empty(len(actions))
        terminated, truncated = np.empty((2, len(actions)), bool)
        for i, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            # Assigning to a row copies the data, so an environment may reuse its observation buffer.
            next_obs[i], reward[i : i + 1], terminated[i], truncated[i], self.infos[i] = env.step(action)
        # A MuJoCo simulation that diverges resets itself, so that step does not show the action's effect.
        corrupted = np.array(["simulation_diverged" in info for info in self.infos])
        return next_obs, reward, terminated, terminated | truncated, corrupted

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VecEnv:
    """N parallel environments. `obs` holds their current observations, and `step` advances them.

    Without a `seed`, call `reset` first. With `cores` = 0 the environments are ordinary Gymnasium
    instances, in `group.envs`. With `cores` ≥ 1 they may run on a faster backend, which gives the same results.
    """

    def __init__(self, env: EnvSource, num_envs: int, seed: list[int] | None = None, cores: int = 0) -> None:
        self.num_envs, self.is_atari = num_envs, get_env_package(env) == "atari"
        self.validator = create_validator(env)  # decides `Transition.valid`
        self.group = create_env_group(SyncEnvGroup, env, num_envs, cores)
        self.max_episode_steps: int = self.group.max_episode_steps  # the time limit, or 0 if unknown
        self.recent_returns: deque[float] = deque(maxlen=max(num_envs, 20))  # of the latest finished episodes
        self.episode_count, self.finished_return_sum = 0, 0.0  # over all finished episodes
        try:
            if seed:
                self.reset(seed)
        except BaseException:  # `__exit__` does not run if the constructor fails
            self.group.close()
            raise

    def reset(self, seed: list[int], repeats: int = 1) -> None:
        """Reset every environment. `seed` is a list of integers that together determine the initial states.

        With `repeats`, the same initial states occur that many times, so that policies can be compared in pairs.
        """
        # Hashing makes runs independent: with seed + i, seeds 0 and 1 would share all environments but one.
        seeds = np.random.SeedSequence(seed).generate_state(self.num_envs // repeats) >> 1  # Atari takes 31 bits
        obs = self.group.reset(np.ones(self.num_envs, bool), np.tile(seeds, repeats).astype(int))
        self.obs = check_finite("observation", obs)
        self.episode_returns = np.zeros(self.num_envs)  # of the episodes in progress

    def step(self, action: np.ndarray) -> Transition:
        """Take one action in each environment, and reset those whose episode ends."""
        # The environments get a copy in the declared dtype, so they cannot alter the recorded action.
        action_copy = np.array(action, self.group.action_space.dtype)
        next_obs, self.raw_rewards, terminated, done, corrupted = self.group.step(action_copy)
        check_finite("observation", next_obs)
        # An episode's return is the undiscounted sum of its rewards: G = r_0 + r_1 + ... + r_T
        self.episode_returns += check_finite("reward", self.raw_rewards)
        # Reward clipping: one Atari game pays 1 where another pays 200. Learning from the sign alone
        # lets one set of hyperparameters suit them all. Logged returns use the raw rewards.
        reward = np.sign(self.raw_rewards) if self.is_atari else self.raw_rewards
        valid = self.validator.find_valid_rows(self.obs, next_obs, corrupted)
        transition = Transition(self.obs, action, reward, next_obs, terminated, done, valid)

        # The agent acts next on s_{t+1}, except where a new episode begins. There the transition
        # keeps the final observation, which is the decoder's target and the critic's bootstrap state.
        self.obs = next_obs
        if done.any():
            self.obs = next_obs.copy()
            self.obs[done] = check_finite("observation", self.group.reset(done, None))
            # These statistics are only logged. Learning uses the rewards in the transitions.
            finished_returns = self.episode_returns[done].tolist()
            self.recent_returns.extend(finished_returns)
            self.episode_count += len(finished_returns)
            self.finished_return_sum += sum(finished_returns)
            self.episode_returns[done] = 0
        return transition

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.group.close()


def check_finite(name: str, values: np.ndarray) -> np.ndarray:
    """Return `values`, or raise UserError. One NaN would spread to every weight in a single update."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UserError(f"The environment gave a NaN or infinite {name}. Check its step() and reset().")
    return values


def evaluate_policy(
    envs: VecEnv,
    act: Callable[[np.ndarray], np.ndarray],
    seed: int,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    repeats: int = 1,
) -> tuple[np.ndarray, int]:
    """Return one episode's return per environment, and the number of episodes cut off at `max_episode_steps`.

    Each environment counts once. Taking the first episodes to finish would bias the mean toward short ones.
    """
    returns, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    envs.reset([seed, 1], repeats)  # training uses [seed, 0, step], so these initial states are held out
    for _ in range(max_episode_steps):
        transition = envs.step(act(envs.obs))
        # An environment whose episode has ended starts another, whose rewards `running` masks out.
        returns += envs.raw_rewards * running
        running &= ~transition.done
        if not running.any():
            break
    return returns, int(running.sum())
