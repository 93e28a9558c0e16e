"""Devices, threads and seeding. Every change to torch's global state is undone afterwards."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acbvae_kit.errors import UserError

DEFAULT_CORES = min(torch.get_num_threads(), 4)  # torch counts physical cores, and respects OMP_NUM_THREADS
CGROUP = Path("/sys/fs/cgroup")


def choose_device(is_image: bool, name: str) -> torch.device:
    if name == "auto":  # for small MLPs, kernel launches and transfers cost more than a GPU saves
        name = "cuda" if is_image and torch.cuda.is_available() else "cpu"
    try:
        (probe := torch.zeros(1, device=name)).item()
    except Exception as error:  # each backend raises a different type
        raise UserError(f"--device {name} is not available here. Use --device cpu.") from error
    return probe.device


def read_cpu_quota() -> int:
    """Return a container's CPU limit, as set by Docker's --cpus. The core count does not reflect it."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        with contextlib.suppress(OSError, ValueError):  # "unlimited" is "max" in v2, and -1 in v1
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            return max(quota // period, 1) if quota > 0 else DEFAULT_CORES
    return DEFAULT_CORES


def count_usable_cores(requested: int = 0) -> int:
    return min(requested, os.cpu_count() or 1) or min(DEFAULT_CORES, read_cpu_quota())


def count_env_threads(env_package: str, cores: int = 0) -> int:
    """Only a physics engine or an emulator is slow enough to benefit from several cores."""
    return count_usable_cores(cores) if env_package in ("mujoco", "atari") else 1


@contextlib.contextmanager
def use_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextlib.contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`. torch.manual_seed would reseed every GPU, irreversibly."""
    accelerators = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat floats below 1e-38 as 0 in this thread, because CPUs are slow on them."""
    torch.ones(1_000_000).add_(1)  # start the thread pool first: a new thread would inherit the mode for good
    was_flushing = not torch.tensor(1e-39).mul(1).item()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextlib.contextmanager
def configure_torch(agent: Any, seed: int, cores: int = 0) -> Iterator[None]:
    """Seed torch and set its thread count for `agent`. Small MLPs are fastest on one thread."""
    # Once a block of this size has been freed, glibc's allocator reuses a minibatch's memory instead of unmapping it.
    np.empty(30_000_000, np.uint8)
    thread_count = count_usable_cores(cores) if agent.preprocessor.is_image else 1
    with use_seed(seed, agent.preprocessor.device), use_threads(thread_count), flush_denormals():
        yield


def limit_torch_threads(env_threads: int) -> contextlib.AbstractContextManager[None]:
    """torch's idle threads spin, and would compete with the environments for the cores."""
    return use_threads(1 if env_threads > 1 else torch.get_num_threads())
