"""Time acbvae beside Stable-Baselines3 and SBX, and regenerate the tables of docs/speed.md.

    uv run --group benchmark python -m experiments.speed              # everything
    uv run --group benchmark python -m experiments.speed Hopper-v4    # or the jobs that start with a prefix

The machine must be otherwise idle. Every time is that of a whole process, including its start-up.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import acbvae
from acbvae_kit import cli
from acbvae_kit.data import sources
from acbvae_kit.errors import UserError
from acbvae_kit.presets import resolve_settings
from experiments import tables
from experiments.claims import CHEETAH, ROBOTS
from experiments.result_store import DIRECTORY, Result, store_result

ROOT, MILLION = DIRECTORY.parent, 1_000_000
COMMANDS = (
    "train.py --help",
    "train.py --env DSpritesColor-v0 --out color.pt",
    *(f"traverse.py pretrained/{name}.pt" for name in ("DSpritesColor-v0", "DSprites-v0", CHEETAH, "Breakout")),
    f"govern.py pretrained/{CHEETAH}.pt --sweep",
    f"govern.py pretrained/{CHEETAH}.pt --schedule pretrained/backflip.json",
    "govern.py pretrained/Breakout.pt --set mu1=3",
    "train.py --env Humanoid-v4 --steps 20000 --out humanoid.pt",
    "traverse.py humanoid.pt",
    "train.py --data large.npz --out large.pt",
    "traverse.py large.pt",
)


def time_process(directory: Path | str, *arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`, and return its start time and its duration."""
    start = time.time()
    process = subprocess.run([sys.executable, *map(str, arguments)], cwd=directory, capture_output=True)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{process.stderr.decode(errors='replace')}")
    return start, time.time() - start


def summarize_run(record: Result, start: float, steps: int) -> Result:
    """Extrapolate a run of under a million steps at the rate of its last two thirds, so start-up counts once."""
    (early_time, early_step), (last_time, last_step) = record["clock"][len(record["clock"]) // 3], record["clock"][-1]
    remainder = max(MILLION - last_step, 0) * (last_time - early_time) / (last_step - early_step) * (steps < MILLION)
    result = {
        "steps": steps,
        "seconds_for_a_million": record["end"] - start + remainder,
        "return": record.get("return"),
    }
    return result | ({"seconds_to_6000": (record["target_time"] or np.inf) - start} if "target_time" in record else {})


def time_training(library: str, env: str, steps: int, *flags: object) -> Result:
    settings = json.dumps(resolve_settings(sources.inspect_env(env)[0], {"env": env}).to_dict())
    with tempfile.TemporaryDirectory() as directory:
        arguments = [library, env, steps, *flags, "--settings", settings, "--out", out := Path(directory, "run.json")]
        start, _ = time_process(ROOT, "-m", "experiments.benchmark_run", *arguments)
        return summarize_run(json.loads(out.read_text()), start, steps)


def time_commands() -> Result:
    """Return the seconds of each of COMMANDS. large.npz holds two million random transitions."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(ROOT / "pretrained", Path(directory, "pretrained"))
        obs, action = (np.random.default_rng(size).random((2_000_000, size), np.float32) for size in (50, 6))
        np.savez(Path(directory, "large.npz"), obs=obs, action=action, next_obs=np.roll(obs, -1, axis=0))
        return {line: time_process(directory, ROOT / line.split()[0], *line.split()[1:])[1] for line in COMMANDS}


def time_calls() -> Result:
    """Return the milliseconds to load a pretrained agent, and for it to act on one observation."""
    timings = {}
    for name in (CHEETAH, "Breakout"):
        agent = (load := partial(acbvae.load, ROOT / "pretrained" / f"{name}.pt"))()
        act = partial(agent.act, np.zeros((1, *agent.preprocessor.obs_shape), agent.preprocessor.space["dtype"]))
        timings[f"acbvae.load, {name}"] = 1000 * np.median(timeit.repeat(load, number=1, repeat=9))
        timings[f"agent.act, {name}"] = 1000 * np.median(timeit.repeat(act, number=1, repeat=999))
    return timings


def list_jobs() -> dict[str, Callable[[], Result]]:
    """The libraries alternate, seed by seed, because a machine's speed drifts."""
    jobs: dict[str, Callable[[], Result]] = {}
    for env, steps in dict(zip(ROBOTS, (MILLION, 100_000, 100_000), strict=False)).items():
        for seed in (0, 1, 2):
            for library in ("acbvae", "sb3", "sbx"):
                jobs[f"{env}-{library}/{seed}"] = partial(time_training, library, env, steps, "--seed", seed)
    for seed in (0, 1, 2):
        for library in ("acbvae", "sb3"):
            flags = ("--seed", seed, "--threads", 2)
            jobs[f"Breakout-{library}/{seed}"] = partial(
                time_training, library, "BreakoutNoFrameskip-v4", 12_000, *flags
            )
    return jobs | {"commands/0": time_commands, "calls/0": time_calls}


def run_command(prefixes: Sequence[str] = ("",)) -> None:
    jobs = {name: job for name, job in list_jobs().items() if name.startswith(tuple(prefixes))}
    if not jobs:
        raise UserError(f"No job starts with {' or '.join(prefixes)}. See --help.")
    for name, job in jobs.items():
        store_result(f"speed/{name}", result := job())
        print(name, result, flush=True)
    tables.update_docs()


if __name__ == "__main__":
    parser = cli.Parser(__doc__)
    parser.add_argument("prefixes", nargs="*", help="an environment, commands or calls; default: all")
    cli.run_script(run_command, parser)
