"""`govern.py --search`: optimize a schedule for a goal with the cross-entropy method."""

import signal
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import trange

from acbvae import Agent
from acbvae_kit import runtime, signals
from acbvae_kit.data.output_directory import OutputDirectory
from acbvae_kit.env.registry import find_spec, get_env_package
from acbvae_kit.errors import UserError
from acbvae_kit.evaluation.rollouts import PolicyFunction, evaluate_policies
from acbvae_kit.steering.goals import GOALS, Goal, Scores
from acbvae_kit.steering.schedules import check_steerable, format_schedule, get_value_limit, parse_row
from envs import Transition, VecEnv

POPULATION_SIZE, ELITE_COUNT, TEST_EPISODES = 64, 16, 50
PolicyFactory = Callable[[np.ndarray], PolicyFunction]  # schedule → steered policy


def run_trials(policy: PolicyFunction, envs: VecEnv, goal: Goal, length: int, seed: list[int]) -> Scores:
    """Score `length` steps from new initial states. If `goal` defines success, termination is a failure."""
    envs.reset(seed)
    steps = Transition(*map(np.stack, zip(*[envs.step(policy(envs.obs)) for _ in range(length)], strict=True)))
    score, success = goal.objective(steps)
    lost_steps = (np.cumsum(steps.terminated, axis=0) > 0).sum(0)
    return (score, None) if success is None else (score - lost_steps, success & (lost_steps == 0))


def optimize_schedule(
    agent: Agent, make_policy: PolicyFactory, goal: Goal, latents: list[int], reach: bool, seed: int
) -> Iterator[np.ndarray]:
    """Sample schedules from a Gaussian and refit it to the elite samples. Yield its mean after each round."""
    shape, rng, limit = (len(goal.segments), len(latents)), np.random.default_rng(seed), get_value_limit(reach)
    cores = runtime.count_env_threads(get_env_package(agent.env))
    mean, variance = np.zeros(shape), np.full(shape, (0.6 * limit) ** 2)
    weights = np.log((ELITE_COUNT + 0.5) / np.arange(1, ELITE_COUNT + 1))  # by rank, as in CMA-ES
    with runtime.limit_torch_threads(cores), VecEnv(agent.env, POPULATION_SIZE, cores=cores) as envs:
        for index in (progress_bar := trange(goal.rounds, desc="searching", unit="round")):
            # Extra noise, annealed to 0, prevents premature convergence.
            std = np.sqrt(variance + (0.1 * limit * (1 - index / goal.rounds)) ** 2)
            values = rng.normal(mean, std, (POPULATION_SIZE, *shape)).clip(-limit, limit)
            candidates = goal.build_schedules(values, latents, agent.n)
            length = len(candidates) + min(goal.steps_after, 8)  # 8 further steps suffice for ranking
            # Every trial has a new initial state, so the search cannot overfit to one.
            score, _ = run_trials(make_policy(candidates), envs, goal, length, [seed, 2, index])
            elite = values[np.argsort(-score)[:ELITE_COUNT]]
            variance += 0.1 * (np.average((elite - mean) ** 2, 0, weights) - variance)
            mean += 0.5 * (np.average(elite, 0, weights) - mean)
            progress_bar.set_postfix_str(f"mean score {score.mean():.2f}", refresh=False)
            yield goal.build_schedules(mean[None].round(2), latents, agent.n)[:, 0]


def validate_schedule(agent: Agent, make_policy: PolicyFactory, goal: Goal, schedule: np.ndarray, seed: int) -> dict:
    """Return the success count and the mean score on TEST_EPISODES initial states that the search did not use."""
    with VecEnv(agent.env, TEST_EPISODES, cores=runtime.count_env_threads(get_env_package(agent.env))) as envs:
        score, success = run_trials(make_policy(schedule), envs, goal, len(schedule) + goal.steps_after, [seed, 1])
    if success is None:  # a paired comparison over whole episodes
        policies = {"steered": make_policy(schedule), "unsteered": make_policy(schedule[:0])}
        returns, _ = evaluate_policies(agent, policies, seed, TEST_EPISODES)
        success = returns["steered"] > returns["unsteered"]
        print("Mean return: " + ", ".join(f"{x.mean():,.1f} {name}" for name, x in returns.items()) + ".")
    return {"successes": success.sum(), "starts": TEST_EPISODES, "score": score.mean()}


def find_schedule(
    agent: Agent, make_policy: PolicyFactory, directory: OutputDirectory, seed: int, reach: bool, flags: dict[str, Any]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Search as `flags` specifies, and save the schedule even if interrupted. Return it with its test results."""
    name = flags["search"]
    goal = GOALS[name]._replace(rounds=flags.get("rounds", GOALS[name].rounds))
    if goal.env_names and find_spec(agent.env).name not in goal.env_names:
        raise UserError(f"The goal {name} supports only {', '.join(goal.env_names)}. Try --search reward.")
    selected = parse_row([(latent, 0) for latent in flags.get("using", [])], agent.n, "--using")
    check_steerable(agent, reach, selected[None])
    latents, round_count = np.flatnonzero(selected == 0).tolist() or list(range(agent.m)), 0
    try:
        with signals.handle_stop_signals(signal.default_int_handler):  # SIGTERM and SIGHUP act like Ctrl-C
            for schedule in optimize_schedule(agent, make_policy, goal, latents, reach, seed):  # noqa: B007
                round_count += 1
    finally:
        if round_count:
            with signals.handle_stop_signals(lambda *_: None):
                path = directory.save_unique(f"{name}.json", format_schedule(schedule, agent, reach))
            print(f"Saved {path} after {round_count} of {goal.rounds} rounds.")
    results = validate_schedule(agent, make_policy, goal, schedule, seed)
    print(f"The schedule succeeds on {results['successes']} of {TEST_EPISODES} held-out initial states.")
    return schedule, {"goal": name, "schedule": path.name} | results
