"""Hash what defines an environment: its parameters and the user's code, but no seed, path or comment."""

import dis
import hashlib
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from acbvae_kit.env.registry import EnvSource, make_env

IGNORED_NAMES = re.compile(r"seed|render|ezpickle|spec$|start_time|^__(?!init__|call__)", re.IGNORECASE)


def hash_env(env: EnvSource) -> str:
    """Describe two instances and keep what they share, which excludes timestamps, counters and unseeded draws."""
    descriptions = []
    for _ in range(2):
        with make_env(env) as instance:
            instance.reset(seed=0)  # overwrites any state that the factory drew with a seed of its own
            descriptions.append(set(describe_value(instance, "", {})))
    return hashlib.sha256(ascii(sorted(descriptions[0] & descriptions[1])).encode()).hexdigest()


def describe_value(value: Any, path: str, visited: dict[int, Any]) -> Iterator[str]:
    """Yield "path=value" for every number, string and array that is reachable from `value`."""
    if isinstance(value, float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        with np.errstate(over="ignore"):  # round, because the last bits of a computed value depend on the CPU
            rounded = np.where(abs(np.float64(value)) < 1e-12, 0, value).astype(np.float32)
        yield f"{path}={hashlib.sha256(rounded.tobytes()).hexdigest()}"
    elif isinstance(value, str | os.PathLike):
        yield f"{path}={os.path.basename(value) if os.path.isabs(value) else value}"
    elif value is None or isinstance(value, int | complex | bytes | range):
        yield f"{path}={value!r}"
    elif id(value) not in visited and path.count("/") < 50:
        visited[id(value)] = value  # the reference prevents reuse of the id
        yield f"{path}:{value.__name__ if isinstance(value, type | FunctionType | np.ufunc) else type(value).__name__}"
        for key, member in list_members(value).items():
            if not IGNORED_NAMES.search(name := str(key).partition(" at 0x")[0]):
                yield from describe_value(member, f"{path}/{name}", visited)


def list_members(value: Any) -> Mapping[Any, Any]:
    """Return the parts of a container, of an environment or of the user's code. Other library objects are opaque."""
    match value:
        case Mapping():
            return value
        case Sequence() | set() | frozenset():
            return dict(enumerate(value if isinstance(value, Sequence) else sorted(value, key=repr)))
        case CodeType():
            return {"code": value.co_code, "constants": value.co_consts, "names": value.co_names}
        case partial() | property() | staticmethod() | classmethod() | MethodType():
            return dict(enumerate(getattr(value, x, None) for x in ("func", "args", "keywords", "fget", "__func__")))
        case gym.wrappers.PassiveEnvChecker():  # it caches results from before the reset
            return {"env": value.env}
    if type(value).__name__ in ("MjModel", "MjOption"):
        return {k: x for k in dir(value) if isinstance(x := getattr(value, k), float | np.ndarray) or k == "opt"}
    if hasattr(type(value), "__array__"):  # a tensor, a data frame or an array of strings
        return {"values": value.tolist() if hasattr(value, "tolist") else np.asarray(value)}
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or "builtins"
    is_installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", "")) and module != "dsprites_env"
    if is_installed or module.partition(".")[0] in {*sys.stdlib_module_names, "acbvae_kit"}:
        return vars(value) if isinstance(value, gym.Env | gym.Space | Namespace | SimpleNamespace) else {}
    if isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name in list_global_names(value.__code__)}
        used |= dict(zip(value.__code__.co_freevars, (x.cell_contents for x in value.__closure__ or ()), strict=True))
        return used | {"code": value.__code__, "defaults": (value.__defaults__, value.__kwdefaults__)}
    return dict(getattr(value, "__dict__", {})) | {"class": getattr(value, "__bases__", type(value))}


def list_global_names(code: CodeType) -> list[str]:
    nested = [name for x in code.co_consts if isinstance(x, CodeType) for name in list_global_names(x)]
    return nested + [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
