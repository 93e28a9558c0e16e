"""Run the experiments behind docs/claims.md and docs/results.md, and regenerate those pages' tables.

    python -m experiments.reproduce table1          # a group
    python -m experiments.reproduce Hopper-v4/1     # or one run
    python -m experiments.reproduce --list

Each run uses one core and stores one line in experiments/results/NAME.json. A run that has its line is
skipped, and interrupted training resumes. To measure again, delete the line and the run in experiments/runs/.
"""

import contextlib
import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import acbvae
import govern
from acbvae_kit import cli, runtime
from acbvae_kit.data import checkpoints, logs
from acbvae_kit.errors import UserError
from experiments import metrics, problems, tables
from experiments.claims import CHEETAH, COLOR, GAMES, ROBOTS, ROTATION_READINGS, TABLE_1
from experiments.result_store import DIRECTORY, Result, read_results, store_result
from train import train
from traverse import traverse

SEEDS = (0, 1, 2)  # the defaults were tuned on seeds from 100 up
OMITTED_KEYS = ("spread", "simulator_spread", "policy_response", "sweep_values", "returns")  # large, and in no table


class Experiment(NamedTuple):
    group: str
    settings: dict[str, Any]  # the keywords of `train`
    measure: Callable[..., Result] | None = None  # adds to the results of `traverse`
    seeds: tuple[int, ...] = SEEDS


class Search(NamedTuple):
    """A back-flip search on the agents of another experiment."""

    agent_name: str
    using: Sequence[str] = ()
    group: str = "backflip"
    seeds: tuple[int, ...] = SEEDS


def list_experiments() -> dict[str, Experiment | Search]:
    all_experiments: dict[str, Experiment | Search] = {}

    def add(group: str, name: str, env: str, measure: Any = None, seeds: Any = SEEDS, **settings: Any) -> None:
        all_experiments[name] = Experiment(group, {"env": env} | settings, measure, seeds)

    for robot in ROBOTS:
        add("mujoco", robot, robot, metrics.measure_robot, (*SEEDS, 3, 4) if robot == CHEETAH else SEEDS)
    add("controls", f"{CHEETAH}-paper", CHEETAH, metrics.measure_robot, paper=True)
    add("controls", f"{CHEETAH}-paper-alpha0", CHEETAH, metrics.measure_robot, paper=True, alpha=0)
    add("controls", f"{CHEETAH}-alpha0", CHEETAH, metrics.measure_robot, alpha=0)
    for name in problems.TUNING_PROBLEMS | problems.HELD_OUT_PROBLEMS:
        seeds = SEEDS if name in problems.TUNING_PROBLEMS and name not in ("PointReversed", "PointInertia") else (0,)
        add("points", name, f"experiments.problems:Bench/{name}-v0", metrics.measure_point, seeds)
    point = "experiments.problems:Bench/Point-v0"
    for suffix, ablation in tables.ABLATIONS.items():
        add("ablations", f"Point-{suffix}", point, metrics.measure_point, steps=60_000, **ablation)
    add("ablations", f"{CHEETAH}-neither", CHEETAH, metrics.measure_robot, (0,), **tables.ABLATIONS["neither"])
    for name in ("linear", "pendulum"):
        add("datasets", name, "", metrics.measure_gains, data=f"{name}.npz")
    for env in ("CartPole-v1", "Pendulum-v1"):
        add("classic", env, env)
    for env in (COLOR, "DSprites-v0"):
        add("sprites", env, env, metrics.measure_sprites)
    for model in TABLE_1:
        add("table1", f"{COLOR}-paper-{model}", COLOR, paper=True, model=model)
    for suffix, settings in ROTATION_READINGS.items():
        add("rotation", f"{COLOR}-paper-{suffix}", seeds=(100,), paper=True, **{"env": COLOR} | settings)
    for game in GAMES:
        add("atari", game, f"{game}NoFrameskip-v4", metrics.measure_game, (0, 1) if game == "Breakout" else (0,))
    for suffix, settings in tables.BREAKOUT_VARIANTS.items():
        add("atari", f"Breakout-{suffix}", "BreakoutNoFrameskip-v4", metrics.measure_game, (0,), **settings)
    for suffix in ("", "-paper"):
        all_experiments[f"backflip{suffix}"] = Search(CHEETAH + suffix)
        all_experiments[f"backflip{suffix}-unmapped"] = Search(CHEETAH + suffix, [f"mu{i}" for i in range(7, 13)])
        all_experiments[f"backflip{suffix}-alpha0"] = Search(f"{CHEETAH}{suffix}-alpha0")
    return all_experiments


EXPERIMENTS = list_experiments()


def train_run(name: str, seed: int | str) -> Path:
    """Train, or finish training, one run of an experiment, and return its checkpoint."""
    experiment, path = EXPERIMENTS[name], DIRECTORY / "runs" / name / f"{seed}.pt"
    assert isinstance(experiment, Experiment)
    settings: dict[str, Any] = experiment.settings | {"seed": int(seed)}
    if "data" in settings:
        settings["data"] = path.with_suffix("") / settings["data"]
        settings["data"].parent.mkdir(parents=True, exist_ok=True)
        problems.write_dataset(settings["data"])
    if not path.exists():
        train(out=path, **settings)
    elif (saved := checkpoints.read_checkpoint(path))["log"][-1, 0] < saved["settings"].steps:
        train(settings["env"], out=path, resume=True)
    return path


def perform_run(run: str) -> Result:
    name, seed = run.split("/")
    experiment, directory = EXPERIMENTS[name], DIRECTORY / "runs" / run
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "output.txt", "w", encoding="utf-8") as output, contextlib.redirect_stderr(output):
        if isinstance(experiment, Search):
            using: dict[str, Any] = {"using": experiment.using} if experiment.using else {}
            govern.run_command(train_run(experiment.agent_name, seed), out=directory, search="backflip", **using)
            return {"successes": json.loads((directory / "results.json").read_text())["successes"]}
        agent = acbvae.load(path := train_run(name, seed))
        report = traverse(agent, env=experiment.settings["env"], show=False)
        with runtime.configure_torch(agent, seed=0):
            extra = experiment.measure(agent, report.sample) if experiment.measure else {}
    log = logs.read_log(checkpoints.read_checkpoint(path))
    result: Result = {"settings": experiment.settings, "steps": log["step"][-1], "seconds": log["seconds"][-1]}
    result |= {"training_return": log["return"][-len(log["step"]) // 20 :].mean()}
    report.results.get("audit", {}).pop("episodes", None)
    return result | {key: value for key, value in report.results.items() if key not in OMITTED_KEYS} | extra


def run_command(names: Sequence[str] = (), jobs: int = 0, list_runs: bool = False) -> None:
    groups = {f"{name}/{seed}": x.group for name, x in EXPERIMENTS.items() for seed in x.seeds}
    if list_runs:
        return print("\n".join(f"{run}\t{group}" for run, group in groups.items()))
    runs = []
    for name in names:
        if not (selected := [run for run, group in groups.items() if name in (run, run.split("/")[0], group)]):
            raise UserError(f"There is no group or run called {name}. See --list.")
        runs += [run for run in selected if run.split("/")[1] not in read_results(run.split("/")[0])]
    os.environ["OMP_NUM_THREADS"] = "1"  # for the worker processes
    with ProcessPoolExecutor(jobs or None, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(perform_run, run): run for run in dict.fromkeys(runs)}
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future]} failed: {error!r}", flush=True)
            else:
                store_result(futures[future], future.result())
    tables.update_docs()
    if any(future.exception() for future in futures):
        raise SystemExit(1)


if __name__ == "__main__":
    parser = cli.Parser(__doc__)
    parser.add_argument("names", nargs="*", help="groups or runs; without any, only the tables are regenerated")
    parser.add_argument("--jobs", type=cli.parse_count, help="runs at a time; default: one for each core")
    parser.add_argument("--list", dest="list_runs", action="store_true", help="print every run and its group")
    cli.run_script(run_command, parser)
