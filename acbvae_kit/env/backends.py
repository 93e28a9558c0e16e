"""Select the fastest way to step an environment's parallel instances. Every backend gives the same transitions."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from acbvae_kit.env.atari import AtariEnvGroup
from acbvae_kit.env.mujoco_batch import MujocoBatchGroup, supports_batching
from acbvae_kit.env.registry import EnvSource, get_env_package, is_stock_env


class ThreadedGroup:
    """One group of environments per thread. MuJoCo and the Atari emulator release the GIL while they step."""

    def __init__(self, group_class: Any, env: EnvSource, num_envs: int, thread_count: int) -> None:
        self.rows = np.array_split(np.arange(num_envs), thread_count)  # the environments of each group
        self.groups = [group_class(env, range(rows[0], rows[-1] + 1)) for rows in self.rows]
        self.action_space, self.max_episode_steps = self.groups[0].action_space, self.groups[0].max_episode_steps
        self.executor = ThreadPoolExecutor(thread_count - 1)

    def map_groups(self, function: Callable[[Any, np.ndarray], Any]) -> list[Any]:
        """Call function(group, rows) for all groups at once. The calling thread takes the first."""
        others = self.executor.map(function, self.groups[1:], self.rows[1:])
        return [function(self.groups[0], self.rows[0]), *others]

    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        parts = self.map_groups(lambda group, rows: group.reset(mask[rows], None if seeds is None else seeds[rows]))
        return np.concatenate(parts)

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        parts = self.map_groups(lambda group, rows: group.step(actions[rows]))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def close(self) -> None:
        self.executor.shutdown()  # waits for a step that Ctrl-C left running
        for group in self.groups:
            group.close()


def create_env_group(default_class: Any, env: EnvSource, num_envs: int, cores: int) -> Any:
    """Return a group with the methods of `envs.SyncEnvGroup`, which is `default_class`."""
    if cores and supports_batching(env):
        return MujocoBatchGroup(env, num_envs, cores)
    group_class = AtariEnvGroup if get_env_package(env) == "atari" else default_class
    if min(cores, num_envs) > 1 and is_stock_env(env):  # a user's code may not be thread-safe
        return ThreadedGroup(group_class, env, num_envs, min(cores, num_envs))
    return group_class(env, range(num_envs))
