"""Small problems whose controllable factors are known. Their ids are `experiments.problems:Bench/NAME-v0`."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import dsprites_env


class Point(gym.Env[np.ndarray, Any]):
    """A point that the action moves, rewarded near the origin. Wind and a distractor evolve independently of it.

    `variant` changes one thing: "reversed" lists the factors backwards, "mixed" rotates the observation,
    "discrete" has one action for each direction, "inertia" makes the action a force, and "image" renders discs.
    """

    def __init__(self, variant: str = "", gain: float = 0.1, dimension: int = 2, unit: float = 1.0) -> None:
        self.variant, self.gain, self.dimension, self.unit = variant, gain, dimension, unit
        prefixes = ["", "wind_", "distractor_", "velocity_"][: 4 if variant == "inertia" else 3]
        self.element_names = [prefix + axis for prefix in prefixes for axis in "xyzw"[:dimension]]
        size = len(self.element_names)
        self.factor_names = self.element_names[:: -1 if variant == "reversed" else 1]
        self.rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(size, size))).Q
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Box(-1, 1, (dimension,))
        if variant == "discrete":
            self.action_space = gym.spaces.Discrete(1 + 2 * dimension)
        if variant == "image":  # the wind is invisible
            self.observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
            self.factor_names = [name for name in self.factor_names if "wind" not in name]

    def observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        vector = self.state.ravel()[: len(self.element_names)]
        info = {"factors": vector[[self.element_names.index(name) for name in self.factor_names]]}
        if self.variant != "image":
            return (self.unit * (self.rotation @ vector if self.variant == "mixed" else vector)).astype("f4"), info
        centers = 32 + 32j + 26 * (self.state[:3] @ [1, 1j])  # in pixels, as x + iy
        is_inside = abs((dsprites_env.PIXEL_CENTERS - 0.5 - 0.5j)[..., None] - centers) < 5
        return is_inside * np.array([255, 0, 255], np.uint8), info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = np.zeros((4, self.dimension))  # position, wind, distractor, velocity
        self.state[0] = self.np_random.uniform(-1, 1, self.dimension)
        self.state[1] = self.np_random.normal(0, 0.5, self.dimension)
        self.state[2] = self.np_random.uniform(-1, 1, self.dimension)
        return self.observe()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        position, wind, distractor, velocity = self.state  # views, updated in place
        if self.variant == "discrete":  # 0 is the no-op, and then each axis has a positive and a negative action
            action = (np.arange(self.dimension) == (action - 1) // 2) * (1 if action % 2 else -1)
        velocity[:] = 0.8 * velocity + 0.3 * action if self.variant == "inertia" else action
        position[:] = (position + self.gain * (velocity + 0.2 * wind)).clip(-1, 1)
        wind[:] = 0.95 * wind + self.np_random.normal(0, 0.15, self.dimension)
        distractor[:] = (distractor + self.np_random.normal(0, 0.05, self.dimension)).clip(-1, 1)
        obs, info = self.observe()
        return obs, -float(np.linalg.norm(position)), False, False, info


TUNING_PROBLEMS: dict[str, dict[str, Any]] = {"Point": {}, "PointSlow": {"gain": 0.03}} | {
    f"Point{variant.title()}": {"variant": variant} for variant in ("reversed", "mixed", "discrete", "inertia", "image")
}
# No default was tuned on these.
HELD_OUT_PROBLEMS: dict[str, dict[str, Any]] = {
    "Point4DLarge": {"dimension": 4, "gain": 0.2, "unit": 500.0},
    "Point3DMixedTiny": {"dimension": 3, "variant": "mixed", "gain": 0.07, "unit": 0.001},
    "Point1DDiscrete": {"dimension": 1, "variant": "discrete", "gain": 0.06},
}
for name, options in (TUNING_PROBLEMS | HELD_OUT_PROBLEMS).items():
    gym.register(f"Bench/{name}-v0", f"{__name__}:Point", max_episode_steps=50, kwargs=options)
gym.register(
    "DSpritesColorLongStep-v0", "dsprites_env:DSprites", max_episode_steps=30, kwargs=dict(color=True, step=0.25)
)


def write_dataset(path: Path) -> None:
    """Write 10,000 random transitions: of Pendulum-v1 for pendulum.npz, and otherwise of s′ = s + 0.1·[a, 0]."""
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (10_000, 4)), rng.uniform(-1, 1, (10_000, 2))
    next_obs = obs + 0.1 * action @ np.eye(2, 4)
    if path.stem == "pendulum":  # one unit of torque adds 0.15 rad/s
        env, obs, action, next_obs = gym.make("Pendulum-v1"), obs[:, :3], 2 * action[:, :1], next_obs[:, :3]
        for row in range(len(obs)):
            obs[row] = next_obs[row - 1] if row % 200 else env.reset(seed=row)[0]
            next_obs[row] = env.step(action[row])[0]
    np.savez(path, obs=obs, action=action, next_obs=next_obs)
