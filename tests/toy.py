"""Tiny environments whose correct results are known. Tests name them as `toy:ID`, like a user's own."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces as s


class Counter(gym.Env):
    """s' = s + 1 and r = 1, in one reused buffer."""

    observation_space = s.Box(0, np.inf, (1,))
    action_space = s.Discrete(2)

    def __init__(self, length=None, fault=None):
        self.length, self.fault, self.buffer, self.total = length, fault, np.zeros(1, np.float32), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        self.total += 1
        active_fault = self.fault if self.total > 250 else None
        obs = self.buffer * np.nan if active_fault == "observation" else self.buffer
        return obs, {"reward": np.inf, "huge": 1e300}.get(active_fault, 1.0), self.buffer[0] == self.length, False, {}


class Random(gym.Env):
    """Random observations from any space. It asserts that actions are legal."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


class Point(gym.Env):
    """Push a point to the center, which is at 1000. Action i moves element i; the third is a clock."""

    observation_space = s.Box(990, 1010, (3,), np.float64)
    action_space = s.Box(-0.5, 0.5, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-2, 2, 3)
        return 1000 + self.x, {}

    def step(self, action):
        self.x = (self.x + np.array([*action, 0.1])).clip(-5, 5)
        return 1000 + self.x, -abs(self.x[:2]).sum(), False, False, {}


gym.register("Three-v0", Counter, kwargs={"length": 3})
gym.register("Five-v0", Counter, max_episode_steps=5)
gym.register("Endless-v0", Counter)
for number, fault in enumerate(
    ("reward", "observation", "huge"), start=1
):  # error messages include the id, so it must not name the fault
    gym.register(f"Bad{number}-v0", Counter, kwargs={"length": 3, "fault": fault})
gym.register("Point-v0", Point, max_episode_steps=20)

VECTOR, CHOICE = s.Box(-1, 1, (3,)), s.Discrete(3, start=-1)
SPACES = {
    "Offset": (VECTOR, CHOICE),
    "Multi": (s.Box(-np.inf, np.inf, (2, 3)), s.MultiDiscrete([[2, 3], [3, 4]], start=[[0, -1], [5, 0]])),
    "Bits": (s.MultiBinary(4), s.MultiBinary([2, 2])),
    "Skewed": (s.Discrete(5, start=2), s.Box(np.float32([[0, 10]]), np.float32([[0.1, 400]]))),
    "Unbounded": (s.Tuple([s.Discrete(3), VECTOR]), s.Box(np.float32([-np.inf, 5]), np.inf)),
    "Scalar": (s.Box(0, 1, ()), s.Box(-3, 3, ())),
    "Whole": (s.Dict(z=VECTOR, a=s.Dict(b=s.Discrete(2))), s.Box(0, 9, (2,), np.int32)),
    "Last": (s.Box(0, 255, (64, 64, 3), np.uint8), CHOICE),
    "First": (s.Box(0, 255, (3, 64, 64), np.uint8), VECTOR),
    "Odd": (s.Box(0, 255, (40, 56, 1), np.uint8), CHOICE),
    "Flat": (s.Box(-1, 1, (17, 23)), CHOICE),
}
REFUSED = {"Text": (s.Text(5), CHOICE), "Dict": (VECTOR, s.Dict(a=CHOICE)), "Sequence": (s.Sequence(CHOICE), CHOICE)}
for name, (observations, actions) in (SPACES | REFUSED).items():
    gym.register(f"{name}-v0", Random, max_episode_steps=6, kwargs={"observations": observations, "actions": actions})
