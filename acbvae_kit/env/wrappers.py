"""Wrappers that make a user's environment reproducible and stationary."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from acbvae_kit.errors import UserError

DIVERGENCE_WARNINGS = slice(3, 6)  # mjWARN_BADQPOS, mjWARN_BADQVEL and mjWARN_BADQACC
NORMALIZERS = {"observation": gym.wrappers.NormalizeObservation, "reward": gym.wrappers.NormalizeReward}
thread_state = threading.local()


def list_layers(env: Any) -> list[Any]:
    """Return the unwrapped environment, followed by its wrappers from the innermost to the outermost."""
    return [*list_layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def get_time_limit(env: Any) -> int:
    return min((x._max_episode_steps for x in list_layers(env) if isinstance(x, gym.wrappers.TimeLimit)), default=0)


@contextlib.contextmanager
def preserve_global_rngs() -> Iterator[None]:
    """Restore the states of `np.random` and `random` on exit."""
    generator, numpy_state = np.random.get_bit_generator(), np.random.get_state(legacy=False)
    python_state = random.getstate()
    thread_state.is_preserved = True
    try:
        yield
    finally:
        thread_state.is_preserved = False
        np.random.set_bit_generator(generator)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def call_with_rng(bit_generator: np.random.MT19937, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with `np.random` and `random` drawing from `bit_generator`."""
    # Saving the caller's state is slow, so a group of environments does it once for all of them.
    with contextlib.nullcontext() if getattr(thread_state, "is_preserved", False) else preserve_global_rngs():
        np.random.set_bit_generator(bit_generator)
        random.seed(bit_generator.random_raw())
        return function(*args, **kwargs)


class PrivateRng(gym.Wrapper[Any, Any, Any, Any]):
    """Give each environment its own seeded stream of the global generators."""

    def __init__(self, env: Any, bit_generator: np.random.MT19937) -> None:
        super().__init__(env)
        self.bit_generator = bit_generator

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        if seed is not None:
            self.bit_generator = np.random.MT19937(seed)
            for space in (self.unwrapped.observation_space, self.unwrapped.action_space):
                space.seed(self.bit_generator.random_raw())  # the environment may sample its own spaces
        return call_with_rng(self.bit_generator, self.env.reset, seed=seed, **kwargs)

    def step(self, action: Any) -> Any:
        return call_with_rng(self.bit_generator, self.env.step, action)


class DivergenceGuard(gym.Wrapper[Any, Any, Any, Any]):
    """Truncate the episode when a simulation diverges. MuJoCo resets the state then, and only counts a warning."""

    def step(self, action: Any) -> Any:
        result, warning_counts = self.env.step(action), self.unwrapped.data.warning.number[DIVERGENCE_WARNINGS]
        if not warning_counts.any():
            return result
        warning_counts[:] = 0
        return result[0], 0.0, False, True, result[4] | {"simulation_diverged": True}


def bypass_normalizers(env: Any) -> None:
    """Disable running normalization, which would give each instance, and so each evaluation, its own units."""
    normalized: set[str] = set()  # what the layers so far would have normalized: "observation", "reward"
    for layer in list_layers(env):
        quantities = {name for name, normalizer in NORMALIZERS.items() if isinstance(layer, normalizer)}
        # A normalizer with frozen statistics is a fixed transformation, and stays.
        if layer.update_running_mean if quantities else any(is_clipping(layer, name) for name in sorted(normalized)):
            layer.is_bypassed, layer.reset, layer.step = True, layer.env.reset, layer.env.step
            normalized |= quantities


def is_clipping(layer: Any, quantity: str) -> bool:
    """Return whether `layer` only clips the normalized `quantity`. Raise UserError if it depends on it otherwise."""
    if callable(transform := getattr(layer, quantity, None)):
        shape = layer.env.observation_space.shape if quantity == "observation" else ()
        probe = np.linspace(-0.9, 0.8, int(np.prod(shape)), dtype=np.float32).reshape(shape)
        if np.array_equal(np.ravel(result := transform(probe)), probe.ravel()):
            return np.shape(result) == shape  # otherwise it reshapes, which suits raw values too
    elif type(layer).__module__.startswith("gymnasium.") or type(layer).step.__module__ == "gymnasium.core":
        return False
    name = NORMALIZERS[quantity].__name__
    raise UserError(f"{type(layer).__name__} depends on {name}. Remove {name}: acbvae normalizes by itself.")
