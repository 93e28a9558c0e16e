"""Measurements that test one claim or assume one environment, and so are not part of traverse.py."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import envs
import govern
from acbvae import Agent
from acbvae_kit.env.registry import make_env
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.evaluation.rollouts import record_rollout
from acbvae_kit.evaluation.simulators import create_simulator
from traverse import compute_policy_response, compute_sweep_std, cosine_similarity, predict_open_loop


def sweep_prior(mu: np.ndarray, i: int) -> np.ndarray:
    """Sweep latent i over [−2, 2], so that all latents and models are comparable: (B, n) → (B·9, n)."""
    swept = mu.repeat(9, axis=0)
    swept[:, i] = np.tile(np.linspace(-2, 2, 9), len(mu))
    return swept


def measure_steering(agent: Agent, mu: np.ndarray, sigma: np.ndarray) -> float:
    """Return action i's fraction of the change in the mean action as μᵢ is swept. Chance is 1/m."""
    change = np.array(
        [np.ptp(compute_policy_response(agent, sweep_prior(mu, i), sigma), axis=0) for i in range(agent.m)]
    )
    return float((change.diagonal() / change.sum(1)).mean())


def measure_one_step(agent: Agent, sample: EvaluationSet, simulator: Any, reach: bool) -> float:
    """Steer μᵢ up and down by one action for one step. Return the cosine of the predicted and the real difference."""
    obs, cosines = simulator.obs, []
    for i in range(agent.m):
        ends = np.full((2, len(obs), agent.n), np.nan)
        ends[:, :, i] = agent.encode(obs)[0][:, i] + agent.settings.action_scale * np.array([[1], [-1]])
        predicted = np.subtract(*(govern.predict_steered_state(agent, obs, end) for end in ends))
        real = np.subtract(*(simulator.step(govern.select_steered_action(agent, reach, obs, end)) for end in ends))
        cosines.append(cosine_similarity(predicted / sample.obs_scale, real / sample.obs_scale).mean())
    return float(np.mean(cosines))


def measure_sweep_torques(agent: Agent) -> dict[str, float]:
    """For govern.py --sweep: how many joints a latent moves by a quarter of their range, and their similarity."""
    torques = np.zeros((agent.m, 5, agent.m))
    for i, k in np.ndindex(agent.m, 5):
        schedule = np.full((govern.SWEEP_STEPS, agent.n), np.nan)
        schedule[:, : agent.m] = np.eye(agent.m)[i] * 2.5 * (k - 2)
        recording = record_rollout(agent, govern.make_steered_policy(agent, schedule), 1, len(schedule), 0)
        torques[i, k] = recording.get_first_episode().data.action.mean(0)
    effect = torques[:, -1] - torques[:, 0]
    similarity = abs(cosine_similarity(effect[:, None], effect[None]))[~np.eye(len(effect), dtype=bool)]
    return {"joints": float((np.ptp(torques, axis=1) > 0.5).sum(1).mean()), "similarity": float(similarity.mean())}


def measure_robot(agent: Agent, sample: EvaluationSet) -> dict[str, Any]:
    rows = sample.sample_indices(256)
    mu, sigma = sample.mu[rows], sample.sigma[rows]
    stds = np.stack([compute_sweep_std(agent.decode(sweep_prior(mu, i)), sample.obs_scale) for i in range(agent.n)])
    with contextlib.ExitStack() as stack:
        simulator = create_simulator(agent, sample, None, stack)
        clamping, reaching = (measure_one_step(agent, sample, simulator, reach) for reach in (False, True))
    return {
        "prior_spread_ratio": stds[: agent.m].mean() / stds[agent.m :].mean(),
        "steering": measure_steering(agent, mu, sigma),
        "one_step": {"clamping": clamping, "reaching": reaching},
        "sweep": measure_sweep_torques(agent),
    }


def compute_goal_errors(agent: Agent, step_count: int) -> np.ndarray:
    """Reach for the μ of 500 random initial states. Return the final error in each factor: (500, factors)."""
    with envs.VecEnv(agent.env, 500, [0, 3]) as vec_env:
        goals, target = [info["factors"] for info in vec_env.group.infos], agent.encode(vec_env.obs)[0][:, : agent.m]
        vec_env.reset([0, 4])
        for _ in range(step_count):
            vec_env.step(agent.reach(vec_env.obs, target))
        return np.subtract([info["factors"] for info in vec_env.group.infos], goals)


def measure_sprites(agent: Agent, _: EvaluationSet) -> dict[str, Any]:
    """A goal is reached if, after 12 steps, the heart is within one step of it in all four factors."""
    return {"reached": (abs(compute_goal_errors(agent, 12)[:, :4]).max(1) <= 1 / 8).mean()}


def measure_point(agent: Agent, _: EvaluationSet) -> dict[str, Any]:
    """A goal is reached if, after 48 steps, the point is within a distance of 0.1."""
    is_position = [len(name) == 1 for name in make_env(agent.env).unwrapped.factor_names]
    return {"reached": (np.linalg.norm(compute_goal_errors(agent, 48)[:, is_position], axis=1) <= 0.1).mean()}


def measure_gains(agent: Agent, sample: EvaluationSet) -> dict[str, Any]:
    """Return the mean predicted change of each element for one unit of each action: (m, D)."""
    obs, action = sample.data.obs, np.zeros_like(sample.data.action)
    changes = [agent.predict(obs, action + step) - agent.predict(obs, action - step) for step in np.eye(agent.m) / 2]
    return {"gains": np.mean(changes, axis=1)}


# The region where the agent sprite can be in the 84 × 84 frame, and its size: rows, columns, (height, width).
AGENT_REGIONS = {
    "Breakout": (slice(76, 78), slice(4, 84), (2, 8)),
    "Seaquest": (slice(17, 62), slice(4, 80), (2, 7)),
    "SpaceInvaders": (slice(75, 78), slice(10, 74), (3, 4)),
}
BALL_REGION = (slice(39, 73), slice(5, 79), (1, 1))  # Breakout's, between the bricks and the paddle


def locate_sprite(frames: np.ndarray, rows: slice, columns: slice, size: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The brightest box of that size in each frame: its (y, x), its brightness, and that of the best box elsewhere."""
    boxes = sliding_window_view(frames[:, rows, columns], size, axis=(1, 2)).mean((3, 4))
    flat, positions = boxes.reshape(len(boxes), -1), np.indices(boxes.shape[1:]).reshape(2, -1).T
    position = positions[flat.argmax(1)]
    return position, flat.max(1), (flat * (abs(positions - position[:, None]) >= size).any(2)).max(1)


def mask_walls(agent: Agent, frames: np.ndarray) -> np.ndarray:
    """Breakout's paddle touches walls that are brighter than it is, so mask the pixels that are always bright."""
    return frames * (np.asarray(agent.preprocessor.moments.mean[-1]) < 0.33)


def measure_game(agent: Agent, sample: EvaluationSet) -> dict[str, Any]:
    """Locate the agent sprite in decoded frames. Distances are in pixels of the 84 × 84 frame."""
    name = agent.settings.env.removesuffix("NoFrameskip-v4")

    def locate_agent(frames: np.ndarray) -> tuple[np.ndarray, ...]:
        return locate_sprite(mask_walls(agent, frames) if name == "Breakout" else frames, *AGENT_REGIONS[name])

    rows = sample.sample_indices(40)
    real_brightness = np.median(locate_agent(sample.data.obs[rows, -1])[1])
    sweeps = [locate_agent(agent.decode(sweep_prior(sample.mu[rows], i))) for i in range(agent.n)]
    position, bright, duplicate = (np.reshape(x, (agent.n, len(rows), 9, -1)) for x in zip(*sweeps, strict=True))
    moved, step = np.linalg.norm(np.ptp(position, axis=2), axis=2), np.diff(position[..., 1], axis=2)
    # In a clean sweep the sprite moves monotonically, keeps half its brightness, and has no duplicate that bright.
    clean = (
        ((step >= 0).all(2) | (step <= 0).all(2))
        & (bright > real_brightness / 2).all((2, 3))
        & (duplicate < real_brightness / 2).all((2, 3))
    )
    results = {
        "moved": np.median(moved, axis=1),
        "clean": clean.mean(1),
        "steering": measure_steering(agent, sample.mu[rows], sample.sigma[rows]),
    }
    return results | (
        measure_breakout(agent, sample, lambda frames: locate_agent(frames)[0][:, 1]) if name == "Breakout" else {}
    )


def measure_breakout(agent: Agent, sample: EvaluationSet, paddle: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    """Predict 10 steps open-loop, and reach for decoded paddle positions."""
    rows = sample.sample_segments(10, 300)
    start, real = sample.data.obs[rows[0]], sample.data.next_obs[rows, -1]
    predicted = predict_open_loop(agent, start, sample.data.action[rows])
    (ball, bright, _), (predicted_ball, predicted_ball_bright, _) = (
        locate_sprite(real[4], *BALL_REGION),
        locate_sprite(predicted[4], *BALL_REGION),
    )
    before, before_bright, _ = locate_sprite(start[:, -1], *BALL_REGION)
    in_play = (bright > 40) & (before_bright > 40)
    with envs.VecEnv(agent.env, 40, [sample.seed, 3]) as vec_env:
        # Each environment targets a value from the observed range of RIGHT's or LEFT's latent, for 30 steps.
        targets = np.full((40, agent.n), np.nan)
        for i in (2, 3):
            targets[i - 2 :: 2, i] = np.percentile(sample.mu[:, i], np.linspace(2.5, 97.5, 20))
        for _ in range(30):
            step = vec_env.step(govern.select_steered_action(agent, True, vec_env.obs, targets))
        # The goal is the frame in which both latents are where they settle, not one that follows the real paddle.
        goal = agent.encode(step.next_obs)[0]
        goal[:, 2:4] = np.where(np.isnan(targets[:, 2:4]), -targets[:, 3:1:-1], targets[:, 2:4])
        reached = abs(paddle(step.next_obs[:, -1]) - paddle(agent.decode(goal)))
    return {
        "paddle_after_1": abs(paddle(predicted[0]) - paddle(real[0])).mean(),
        "paddle_after_10": np.median(abs(paddle(predicted[9]) - paddle(real[9]))),
        "paddle_after_10_copying": np.median(abs(paddle(start[:, -1]) - paddle(real[9]))),
        "ball_after_5": np.median(np.linalg.norm(predicted_ball - ball, axis=1)[in_play]),
        "ball_after_5_copying": np.median(np.linalg.norm(before - ball, axis=1)[in_play]),
        "ball_brightness_after_5": np.median((predicted_ball_bright / bright.clip(1))[in_play]),
        "reach_error": np.median(reached),
        "reached": (reached <= 4).mean(),
    }
