"""Run episodes and record transitions for traverse.py and govern.py."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import envs
from acbvae import Agent
from acbvae_kit import runtime
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.env.registry import EnvSource, get_env_package

PolicyFunction = Callable[[np.ndarray], np.ndarray]
BatchPolicy = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (observations, condition index of each) → actions
STALL_STEPS = 4500  # an Atari episode is stopped after this many steps without a reward (5 minutes of game time)


def limit_row_count(agent: Agent, count: int, numbers: int = 3_000_000) -> int:
    """Return `count`, reduced so that this many observations hold at most about `numbers` values."""
    return min(count, max(numbers // int(np.prod(agent.preprocessor.target_shape)), 2))


def make_eval_policy(agent: Agent) -> PolicyFunction:
    """Return the policy as it is scored: deterministic, except in Atari, where that can loop forever."""
    return lambda obs: agent.act(obs, sample=agent.preprocessor.stochastic_eval)


def make_exploration_policy(agent: Agent) -> PolicyFunction:
    """Return the policy as it acts in training: with sampled actions, or uniformly random ones."""
    if agent.settings.has_policy:
        return lambda obs: agent.act(obs, sample=True)
    return lambda obs: agent.action_codec.sample_uniform(len(obs))


def run_episodes(
    agent: Agent, act: BatchPolicy, condition_count: int, seed: int, count: int, offset: int = 0
) -> tuple[np.ndarray, np.ndarray, int]:
    """Run `count` episodes per condition, all in one batch. `seed` and `offset` select their shared initial states.

    Return the returns and whether each episode was stopped early, both (conditions, count), and the step count.
    """
    total, is_atari = condition_count * count, agent.preprocessor.is_atari
    cores = runtime.count_env_threads(get_env_package(agent.env))
    returns, done, stall = np.zeros(total), np.zeros(total, bool), np.zeros(total, int)
    # Atari episodes are expensive and differ in length, so each gets its own VecEnv, which stops when it ends.
    size = 1 if is_atari else total
    with ExitStack() as stack, runtime.limit_torch_threads(cores), runtime.use_seed(seed):
        groups = [stack.enter_context(envs.VecEnv(agent.env, size, cores=cores)) for _ in range(total // size)]
        map_groups = stack.enter_context(ThreadPoolExecutor(cores)).map if is_atari and cores > 1 else map
        seeds = [[seed, 1, offset + index % count] for index in range(len(groups))]
        list(map_groups(lambda group, key: group.reset(key, repeats=max(size // count, 1)), groups, seeds))
        for step_index in tqdm(range(envs.MAX_EPISODE_STEPS), "evaluating", 0, False, unit=" steps", delay=2):  # noqa: B007
            is_active = ~done & (stall < STALL_STEPS)
            if not is_active.any():
                break
            rows = np.flatnonzero(is_active) if is_atari else np.arange(total)  # the environments that step
            running, mask = [groups[row // size] for row in rows[::size]], is_active[rows]
            chosen = act(np.concatenate([group.obs for group in running])[mask], rows[mask] // count)
            actions = chosen[(mask.cumsum() - 1).clip(min=0)]  # a finished row gets any legal action
            steps = list(map_groups(envs.VecEnv.step, running, np.split(actions, len(running))))
            rewards = np.concatenate([group.raw_rewards for group in running])
            returns[rows] += rewards * mask
            done[rows] |= np.concatenate([step.done for step in steps])
            stall[rows] = np.where(is_atari & (rewards == 0), stall[rows] + 1, 0)
    return returns.reshape(-1, count), ~done.reshape(-1, count), step_index * total


def evaluate_policies(
    agent: Agent, policies: Mapping[str, PolicyFunction], seed: int, count: int = 10
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return each policy's returns from the same initial states, and how many episodes were stopped early."""

    def act(obs: np.ndarray, condition: np.ndarray) -> np.ndarray:
        batches = [(policy, obs[condition == k]) for k, policy in enumerate(policies.values())]
        return np.concatenate([policy(batch) for policy, batch in batches if len(batch)])

    returns, stopped, _ = run_episodes(agent, act, len(policies), seed, count)
    return dict(zip(policies, returns, strict=True)), dict(zip(policies, stopped.sum(1).tolist(), strict=True))


class Recording(NamedTuple):
    """Every field has one row per step. The steps of each environment are consecutive."""

    data: TransitionDataset
    reward: np.ndarray
    physics: np.ndarray  # MuJoCo's qpos and qvel before each step; no columns for other environments
    frames: list[np.ndarray]  # a video of the first environment, if `camera` was given

    def get_first_episode(self) -> Recording:
        end = int(self.data.done.argmax()) + 1
        return Recording(self.data.select_rows(slice(end)), self.reward[:end], self.physics[:end], self.frames[:end])


def record_rollout(
    agent: Agent,
    act: PolicyFunction,
    count: int,
    length: int,
    seed: int,
    camera: Callable[[envs.VecEnv], Any] | None = None,
    env: EnvSource | None = None,
) -> Recording:
    """Record `length` steps in each of `count` parallel instances of `env` (by default the agent's)."""
    steps, factors, physics, frames = [], [], [], []
    # On a small batch, more torch threads gain nothing, and are many times slower if a core is busy.
    threads = runtime.use_threads(1) if count <= 8 else nullcontext()
    with threads, envs.VecEnv(env or agent.env, count, [seed, 1]) as vec_env:
        unwrapped = [instance.unwrapped for instance in getattr(vec_env.group, "envs", [])]
        for _ in range(length):
            factors += [np.array(info["factors"]) for info in vec_env.group.infos if "factors" in info]
            physics += [instance.state_vector() for instance in unwrapped if hasattr(instance, "mujoco_renderer")]
            frames += [camera(vec_env)] if camera else []
            steps.append(vec_env.step(act(vec_env.obs)))
    order = np.arange(length * count).reshape(length, count).T.ravel()  # from time-major to environment-major
    rows = envs.Transition(*(column[order] for column in envs.concatenate_transitions(steps)))
    rows.done[length - 1 :: length] = True  # the next row belongs to another environment
    factor_rows = np.reshape(factors, (len(order), -1))[order] if len(factors) == len(order) else None
    data = TransitionDataset(rows.obs, rows.action, rows.next_obs, rows.done, factor_rows, rows.valid)
    return Recording(data, rows.reward, np.array(physics).reshape(len(order), -1)[order], frames)
