"""Goals for `govern.py --search`. To add one, write an objective function and list it in GOALS.

An objective takes a Transition whose fields are (T, trials, ...). It returns each trial's score, which the
search maximizes, and whether each trial succeeded. None means "succeeds if it beats the unsteered return".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from envs import Transition

Scores = tuple[np.ndarray, np.ndarray | None]
ROBOTS = ("HalfCheetah", "Walker2d", "Hopper", "Swimmer")
SPEED_INDEX = {17: 8, 11: 5, 8: 3}  # observation size → index of the robot's forward speed


class Goal(NamedTuple):
    objective: Callable[[Transition], Scores]
    segments: list[int]  # lengths in steps; the search chooses constant latent values for each segment
    repeats: int = 1  # how many times the sequence of segments runs
    steps_before: int = 0  # unsteered steps before the first segment
    steps_after: int = 0  # unsteered steps that the objective sees after the last segment
    env_names: tuple[str, ...] = ()  # the environments that `objective` supports; empty means all
    rounds: int = 100

    def build_schedules(self, values: np.ndarray, latents: list[int], n: int) -> np.ndarray:
        """Expand candidate `values`, (trials, segments, latents), to schedules, (T, trials, n)."""
        segment_indices = np.tile(np.repeat(np.arange(len(self.segments)), self.segments), self.repeats)
        schedules = np.full((self.steps_before + len(segment_indices), len(values), n), np.nan)
        schedules[self.steps_before :, :, latents] = values.swapaxes(0, 1)[segment_indices]
        return schedules


def get_speed_and_overturned(steps: Transition) -> tuple[np.ndarray, np.ndarray]:
    """Return the forward speed in m/s, (T, trials), and whether the angle in element 1 ever exceeds 2 rad."""
    return steps.next_obs[..., SPEED_INDEX[steps.next_obs.shape[-1]]], abs(steps.next_obs[..., 1]).max(0) > 2


def score_stop(steps: Transition) -> Scores:
    """Stand still for the last 20 steps, without overturning."""
    speed, overturned = get_speed_and_overturned(steps)
    final_speed = abs(speed[-20:]).mean(0)
    return -final_speed - overturned, (final_speed < 0.1) & ~overturned


def score_reverse(steps: Transition) -> Scores:
    """Move backward, without overturning."""
    speed, overturned = get_speed_and_overturned(steps)
    return -speed.mean(0) - 5 * overturned, (speed.mean(0) < -0.5) & ~overturned


def score_reward(steps: Transition) -> Scores:
    """Maximize the total reward, in any environment. Steps after a reset belong to another episode."""
    in_first_episode = np.cumsum(steps.done, axis=0) - steps.done == 0
    return (steps.reward * in_first_episode).sum(0), None


def compute_clearance(height: np.ndarray, pitch: np.ndarray) -> np.ndarray:
    """Return the distance in meters from the ground to the lowest point of the cheetah's torso or head."""
    # The end points of those two capsules, as (forward, up) from the torso's center. Their radius is 0.046.
    ends = [(-0.5, 0.0), (0.5, 0.0), (0.485, 0.003), (0.715, 0.197)]
    return 0.7 + height + np.min([up * np.cos(pitch) - x * np.sin(pitch) for x, up in ends], axis=0) - 0.046


def score_backflip(steps: Transition) -> Scores:
    """Rotate backward once and land on the feet (the paper's Fig. 9)."""
    height, pitch = steps.next_obs[..., 0], steps.next_obs[..., 1]
    clearance, pitch_error = compute_clearance(height, pitch), abs(pitch[-1] + 2 * np.pi)
    success = (clearance.min(0) > 0.01) & (pitch_error < 0.6)
    # Reward shaping: success is too sparse to optimize, so height and rotation before a crash also count.
    before_crash = np.cumsum(clearance < 0, axis=0) == 0
    rotation = np.minimum(-(pitch * before_crash).min(0), 2 * np.pi)
    # Successful trials are ranked by their safety margin only, since a higher jump is no safer.
    margin = 5 * np.minimum(clearance.min(0), 0.1) - 0.3 * pitch_error
    return margin + np.where(success, 12, 2 * height.max(0) + rotation), success


GOALS = {
    "backflip": Goal(score_backflip, segments=[8] + [2] * 12, steps_after=40, env_names=("HalfCheetah",), rounds=800),
    "stop": Goal(score_stop, segments=[5, 5, 10, 40], steps_before=40, env_names=ROBOTS),
    "reverse": Goal(score_reverse, segments=[2] * 4, repeats=12, env_names=ROBOTS, rounds=200),
    "reward": Goal(score_reward, segments=[2] * 4, repeats=12),
}
