"""Create environments from ids and factories."""

import contextlib
import difflib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from acbvae_kit.env import wrappers
from acbvae_kit.env.validation import OLD_API_MESSAGE, OutputChecker
from acbvae_kit.errors import UserError
from acbvae_kit.imports import import_user_module

EnvSource = str | Callable[[], gym.Env[Any, Any]]  # an id, a module:ID, or a factory
STOCK_MODULES = ("gymnasium.", "ale_py.", "dsprites_env")
INSTALL_HINT = 'Install it with: pip install "gymnasium[{}]"'


class Names(NamedTuple):
    actions: list[str]
    observations: list[str]
    factors: list[str]


def find_spec(env: Any) -> gym.envs.registration.EnvSpec:
    """Look up an id, after importing the module of a `module:ID`."""
    module, _, name = env.rpartition(":")
    if module:
        import_user_module(module)
    import dsprites_env  # noqa: F401  (registers the sprite environments)

    if name not in gym.registry:
        try:
            import ale_py  # noqa: F401  (registers the Atari games)
        except ImportError:
            if name.startswith("ALE/") or "NoFrameskip" in name:
                raise UserError(f"{name} needs ale-py. {INSTALL_HINT.format('atari')}") from None
    if name not in gym.registry:
        ids = {key.lower(): key for key in gym.registry}
        matches = difflib.get_close_matches(name.lower(), ids, n=1)
        fix = f"Did you mean {ids[matches[0]]}?" if matches else "For one of your own, use --env module:ID."
        raise UserError(f"There is no environment called {name!r}. {fix}")
    return gym.registry[name]


def get_entry_point(env: EnvSource) -> str:
    """Return an id's entry point as "module:name", or "" for a factory."""
    entry = "" if callable(env) else find_spec(env).entry_point
    return entry if isinstance(entry, str) else f"{getattr(entry, '__module__', '')}:{getattr(entry, '__name__', '')}"


def get_env_package(env: EnvSource) -> str:
    """Return the name of the Gymnasium extra that provides an id, or ""."""
    extras = {"ale_py.": "atari", "gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}
    return next((extra for prefix, extra in extras.items() if get_entry_point(env).startswith(prefix)), "")


def is_stock_env(env: EnvSource) -> bool:
    """Return whether `env` runs none of the user's code: no factory, class, wrapper or patched method."""
    module, _, name = get_entry_point(env).partition(":")
    methods = inspect.getmembers(getattr(sys.modules.get(module), name, None), inspect.isfunction)
    modules = [module] + [method.__globals__["__name__"] for _, method in methods]
    return all(x.startswith(STOCK_MODULES) for x in modules) and not find_spec(env).additional_wrappers


def silence_mujoco() -> None:
    """Disable MuJoCo's warnings and its profiler, which spends up to a fifth of a step reading the clock."""
    import mujoco

    mujoco.set_mju_user_warning(lambda text: None)
    # The profiler is a callback that can only be removed together with all others, and the user's must stay.
    if not any(get_callback() for name, get_callback in vars(mujoco).items() if name.startswith("get_mjcb_")):
        mujoco.mj_resetCallbacks()


def make_env(env: EnvSource, flatten: bool = True, index: int = 0) -> Any:
    """Create an instance with array observations. `index` seeds the global generators for its constructor."""
    is_stock, package, rng = is_stock_env(env), get_env_package(env), np.random.MT19937(index)
    factory = env if callable(env) else lambda: gym.make(find_spec(env), disable_env_checker=True)
    try:
        with contextlib.suppress(ImportError):
            if package == "mujoco" or callable(env) or "mujoco" in sys.modules:
                silence_mujoco()
        with warnings.catch_warnings(action="ignore"):
            instance = wrappers.call_with_rng(rng, factory)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if isinstance(error, ImportError) and not is_stock:
            raise  # raised by the user's code
        fix = INSTALL_HINT.format(package) if package else error
        raise UserError(f"{env} needs a missing package. {fix}") from error
    except TypeError as error:
        if "gymnasium.Env" in str(error):  # how gym.make rejects a class from the old Gym
            raise UserError(OLD_API_MESSAGE) from error
        raise
    if not isinstance(instance, gym.Env):
        raise UserError(f"The function must return one Gymnasium environment, not a {type(instance).__name__}.")
    if not is_stock:
        wrappers.bypass_normalizers(instance)
        instance = wrappers.PrivateRng(OutputChecker(instance), rng)
    if type(getattr(instance.unwrapped, "data", None)).__name__ == "MjData":
        instance = wrappers.DivergenceGuard(instance)
    is_box = isinstance(instance.observation_space, gym.spaces.Box)
    return gym.wrappers.FlattenObservation(instance) if flatten and not is_box else instance


def get_names(env: Any) -> Names:
    """Return the optional labels of an EnvSource, or of an instance from `make_env`, which is reset."""
    if not isinstance(env, gym.Env):
        with make_env(env) as instance:
            return get_names(instance)
    env.reset(seed=0)  # if info["factors"] is a dict, its keys name the factors
    names = Names([], [], [])
    for layer in wrappers.list_layers(env):
        for labels, kind in zip(names, ("action", "observation", "factor"), strict=True):
            sizes = {gym.spaces.flatdim(getattr(x, f"{kind}_space")) for x in (layer, env) if kind != "factor"}
            own_labels = getattr(layer, f"{kind}_names", None)
            if own_labels is not None and len(sizes) < 2:  # a wrapper that resizes a space voids its labels
                labels[:] = map(str, own_labels)
    return names
