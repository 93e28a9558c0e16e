"""Check that an environment returns what it declares. NumPy would otherwise cast or broadcast it silently.

Gymnasium's own checker inspects a single step, only warns, and also warns about harmless deviations.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from acbvae_kit.env.space_spec import get_bounds, is_image, serialize_space
from acbvae_kit.env.wrappers import list_layers
from acbvae_kit.errors import UserError

OLD_API_MESSAGE = (
    "The environment uses the old Gym API. Subclass gymnasium.Env, with reset(seed=None, options=None) returning "
    "(obs, info) and step(action) returning (obs, reward, terminated, truncated, info)."
)


class OutputChecker(gym.Wrapper[Any, Any, Any, Any]):
    """Reject observations that would be misread, and convert info["factors"] to a flat float array."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.space, spec = env.observation_space, serialize_space(env.observation_space)
        # Only an image is scaled by its bounds. A vector may exceed them, and many do.
        self.pixel_bounds = get_bounds(spec) if is_image(spec) else None
        names = env.get_wrapper_attr("factor_names") if env.has_wrapper_attr("factor_names") else None
        self.factor_names = [] if names is None else list(names)
        self.factor_count = len(self.factor_names)

    def reset(self, **kwargs: Any) -> Any:
        return self.check_result(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self.check_result(self.env.step(action))

    def check_result(self, result: Any) -> Any:
        obs, info = result[0], result[-1] or {}
        check_observation(obs, self.space)
        if self.pixel_bounds:
            (low, high), minimum, maximum = self.pixel_bounds, float(np.min(obs)), float(np.max(obs))
            if max(low - minimum, maximum - high) > 0.01 * (high - low):
                raise_mismatch(f"pixels from {minimum:g} to {maximum:g}", f"{low:g} to {high:g}")
        if "factors" in info:
            info = info | {"factors": self.flatten_factors(info["factors"])}
        return *result[:-1], info

    def flatten_factors(self, factors: Any) -> np.ndarray:
        if isinstance(factors, Mapping):
            names = [f"{k}[{i}]" if np.size(x) > 1 else str(k) for k, x in factors.items() for i in range(np.size(x))]
            self.factor_names = self.factor_names or names
            keys = self.factor_names if set(self.factor_names) == set(factors) else factors
            factors = [factors[key] for key in keys]
        values = np.hstack([[], *map(np.ravel, factors)]) if isinstance(factors, list | tuple) else np.ravel(factors)
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise UserError(f'info["factors"] must hold only finite numbers, but is {values.tolist()!r:.80}.')
        self.factor_count = self.factor_count or len(values)
        if len(values) != self.factor_count:
            origin = "factor_names has" if self.factor_names else "an earlier step had"
            raise UserError(f'info["factors"] has {len(values)} values, but {origin} {self.factor_count}. Fix either.')
        return values.astype(float)


def raise_mismatch(returned: str, declared: str) -> NoReturn:
    raise UserError(f"The environment returns {returned}, but its observation_space declares {declared}. Fix either.")


def check_observation(obs: Any, space: Any) -> None:
    if space.shape is None:  # a Dict or a Tuple
        for key in space.spaces if isinstance(space, gym.spaces.Dict) else range(len(space)):
            try:
                part = obs[key]
            except LookupError, TypeError:
                raise_mismatch(f"a {type(obs).__name__} with no part {key!r}", "one")
            check_observation(part, space[key])
        return
    x = np.asarray(obs)
    if x.shape != space.shape and not x.size == np.prod(space.shape) == 1:
        raise_mismatch(f"observations of shape {x.shape}", f"shape {space.shape}")
    if x.dtype != space.dtype and not x.dtype.kind == space.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            if x.dtype.kind not in "biuf" or (space.dtype.kind != "f" and (x.astype(space.dtype) != x).any()):
                raise_mismatch(f"{x.dtype} observations", f"{space.dtype}, which cannot hold them")
    if isinstance(space, gym.spaces.Discrete) and not space.start <= x < space.start + space.n:
        raise_mismatch(f"the observation {x}", str(space))


def check_api_version(env: Any) -> None:
    """Probe each of the user's layers, innermost first. Otherwise the old API fails deep in Gymnasium's wrappers."""
    for layer in (x for x in list_layers(env) if not type(x).__module__.startswith(("gymnasium.", "acbvae_kit."))):
        signature = inspect.getfullargspec(layer.reset)
        result = layer.reset(seed=0) if signature.varkw or "seed" in signature.args + signature.kwonlyargs else None
        returns_info = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)
        if not returns_info or len(layer.step(layer.action_space.sample())) == 4:
            raise UserError(OLD_API_MESSAGE)
