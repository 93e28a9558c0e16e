"""A minimal environment to copy and modify: python train.py --env lab.raft:Raft-v0 --steps 50000"""

from typing import Any

import gymnasium as gym
import numpy as np


class Raft(gym.Env[np.ndarray, np.ndarray]):
    """Move a raft to the origin. The state is (x, y, clock), and no action affects the clock."""

    observation_space = gym.spaces.Box(-9, 9, (3,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))
    # Optional labels for the report of traverse.py.
    action_names = ("move x", "move y")
    observation_names = factor_names = ("x", "y", "clock")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-3, 3, 3)
        return self.state, self.get_info()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.state = (self.state + np.array([*action, 0.1])).clip(-9, 9)
        return self.state, -abs(self.state[:2]).sum(), False, False, self.get_info()

    def get_info(self) -> dict[str, Any]:
        """Return the ground-truth factors, each in [0, 1]. traverse.py reads them, but training never does."""
        return {"factors": (self.state + 9) / 18}


gym.register("Raft-v0", f"{__name__}:Raft", max_episode_steps=20)
