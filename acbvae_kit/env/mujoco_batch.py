"""Gymnasium's planar robots on `mujoco.batch`: the same transitions, without a Python call per environment."""

import re
from typing import Any

import numpy as np

from acbvae_kit.env.registry import EnvSource, find_spec, is_stock_env, make_env
from acbvae_kit.env.wrappers import DIVERGENCE_WARNINGS

ENTRY_POINT = re.compile(r"gymnasium\.envs\.mujoco\.(half_cheetah|hopper|walker2d|swimmer)_v[45]:")


def supports_batching(env: EnvSource) -> bool:
    """Return whether `env` is one of those robots, with the default keywords that this module reimplements."""
    return is_stock_env(env) and not find_spec(env).kwargs and bool(ENTRY_POINT.match(str(find_spec(env).entry_point)))


class MujocoBatchGroup:
    """Parallel robots on `thread_count` threads, with the constants of one real instance. See `envs.SyncEnvGroup`."""

    def __init__(self, env: EnvSource, num_envs: int, thread_count: int) -> None:
        from mujoco.batch import Batch

        self.robot = robot = make_env(env).unwrapped
        self.observation_space, self.action_space, self.close = robot.observation_space, robot.action_space, robot.close
        self.name, self.max_episode_steps = type(robot).__name__, find_spec(env).max_episode_steps or 0
        self.batch = Batch(robot.model, num_envs, thread_count)
        self.qpos, self.qvel, self.ctrl = map(self.batch.bind, ("qpos", "qvel", "ctrl"))  # views of batch.state
        self.initial_state, self.step_counts = self.batch.state[0].copy(), np.zeros(num_envs, int)
        self.can_fall, self.is_v4 = hasattr(robot, "healthy_reward"), type(robot).__module__.endswith("v4")

    def get_obs(self) -> np.ndarray:
        qvel = self.qvel.clip(-10, 10) if self.can_fall else self.qvel
        return np.concatenate([self.qpos, qvel], axis=1)[:, -self.observation_space.shape[0] :]  # omits x (and y)

    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        if seeds is not None:
            self.rngs = [np.random.default_rng(seed) for seed in seeds]
        self.batch.state[mask], self.step_counts[mask] = self.initial_state, 0
        scale, size = self.robot._reset_noise_scale, self.qpos.shape[1]
        for i in np.flatnonzero(mask):  # each environment has its own generator, as in Gymnasium
            rng, is_gaussian = self.rngs[i], self.name == "HalfCheetahEnv"
            self.qpos[i] += rng.uniform(-scale, scale, size)
            self.qvel[i] += scale * rng.standard_normal(size) if is_gaussian else rng.uniform(-scale, scale, size)
        return self.get_obs()[mask]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        robot: Any = self.robot
        previous_x, self.ctrl[:] = self.qpos[:, 0].copy(), actions
        self.batch.step(nstep=robot.frame_skip)
        self.step_counts += 1
        reward = robot._forward_reward_weight * ((self.qpos[:, 0] - previous_x) / robot.dt)
        terminated = np.zeros(len(actions), bool)
        if self.can_fall:
            terminated = ~is_within(self.qpos[:, 1], robot._healthy_z_range)
            terminated |= ~is_within(self.qpos[:, 2], robot._healthy_angle_range)
            if self.name == "HopperEnv":
                terminated |= ~is_within(np.hstack([self.qpos[:, 2:], self.qvel]), robot._healthy_state_range).all(1)
            reward += robot._healthy_reward * (~terminated | self.is_v4)  # v4 pays it on the final step too
        reward -= robot._ctrl_cost_weight * np.square(actions).sum(1)
        diverged = self.batch.warning[:, DIVERGENCE_WARNINGS, 1].any(1)
        if diverged.any():  # as in wrappers.DivergenceGuard
            reward[diverged], terminated[diverged], self.batch.warning[:] = 0, False, 0
        done = terminated | diverged | (self.step_counts == self.max_episode_steps)
        return self.get_obs(), reward, terminated, done, diverged


def is_within(values: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return (bounds[0] < values) & (values < bounds[1])
