"""One small environment with configurable observations. Tests use it as `bead:ID`, or through `world`."""

import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LINE = spaces.Box(-np.inf, np.inf, (2,), np.float64)


class Bead(gym.Env):
    """A bead at one of 8 positions, pushed left or right. `observe` maps the position to an observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=LINE, observe=lambda x: np.array([x, 7.0 - x])):
        self.observation_space, self.observe = space, observe

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = int(self.np_random.integers(8))
        return self.observe(self.x), {}

    def step(self, action):
        self.x = (self.x + 2 * int(action) - 1) % 8
        return self.observe(self.x), float(self.x == 3), False, False, {}


def world(space, observe):
    """Return a factory of beads with episodes of 10 steps."""
    return lambda: gym.wrappers.TimeLimit(Bead(space, observe), 10)


def draw_bead(x, brightness=255, dtype=np.uint8):
    image = np.zeros((16, 16), dtype)
    image[6:10, 2 * x : 2 * x + 2] = brightness
    return image


class FourValues(Bead):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, False, {}


class NoSeed(Bead):
    def reset(self):
        return super().reset()[0]


class NoInfo(Bead):
    def reset(self, seed=None, options=None):
        return super().reset()[0]


class NotGymnasium:
    pass


class GlobalNoise(Bead):
    """Draws from both global generators, in the constructor too."""

    def __init__(self):
        offset = np.random.rand()
        super().__init__(LINE, lambda x: np.array([offset + np.random.normal(), random.random()]))


class Hangs(Bead):
    """Once a checkpoint exists, creates the file `hanging` and blocks."""

    def step(self, action):
        if Path("ckpt.pt").exists():
            Path("hanging").touch()
            time.sleep(100)
        return super().step(action)


for env_class in (Bead, FourValues, NoSeed, NoInfo, NotGymnasium, GlobalNoise, Hangs):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=10)
