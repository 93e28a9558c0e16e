"""The metrics of each training iteration, and the progress bar."""

import threading
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from acbvae_kit.data.logs import Log
from acbvae_kit.settings import Settings
from envs import VecEnv


class ProgressBar(tqdm):
    _lock = threading.RLock()  # tqdm's default is a process-shared semaphore, which leaks if the process is killed


class Logger:
    def __init__(self, settings: Settings, log: Log, total_steps: int) -> None:
        self.settings, self.columns = settings, {name: column.tolist() for name, column in log.items()}
        self.step, seconds = (int(log["step"][-1]), log["seconds"][-1]) if log else (0, 0.0)
        self.start_time = time.monotonic() - seconds
        self.envs: VecEnv | None = None  # an offline dataset has no returns
        self.pending_terms: list[dict[str, Tensor]] = []  # of this iteration's gradient steps
        self.reward_totals = deque([(0, 0.0)])  # after each rollout: the steps and total reward per environment
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"
        self.progress_bar = ProgressBar(
            total=total_steps, mininterval=0.5, initial=self.step, unit_scale=True, bar_format=layout
        )

    def get_log(self) -> Log:
        return {name: np.array(column, float) for name, column in self.columns.items()}

    def record_losses(self, terms: dict[str, Tensor]) -> None:
        self.pending_terms.append({name: term.detach() for name, term in terms.items()})

    def estimate_return(self, envs: VecEnv) -> float:
        """Return the mean reward sum of the latest L steps, or NaN unless every episode has lasted exactly L steps.

        With a time limit L, all parallel environments finish together. For 64 cheetahs that is once in
        64,000 steps, and the measured return is constant in between.
        """
        limit, steps = envs.max_episode_steps, self.reward_totals[-1][0] + self.settings.rollout
        total_reward = (envs.finished_return_sum + envs.episode_returns.sum()) / envs.num_envs
        self.reward_totals.append((steps, total_reward))
        if self.reward_totals[1][0] <= steps - limit:
            self.reward_totals.popleft()
        if not limit or envs.episode_count != envs.num_envs * (steps // limit):
            return np.nan
        window = min(steps, limit)  # before step L, extrapolate
        return (total_reward - np.interp(steps - window, *np.transpose(self.reward_totals))) * limit / window

    def finish_iteration(self) -> None:
        """Append a row, in which each loss term is averaged over the gradient steps that had it."""
        pending, self.pending_terms = self.pending_terms, []
        names = dict.fromkeys(name for terms in pending for name in terms)
        means = {name: torch.stack([t[name] for t in pending if name in t]).mean(0).tolist() for name in names}
        kl: Any = means.pop("kl", [np.nan] * self.settings.latents)
        envs = self.envs
        self.step += self.settings.batch_size
        row: dict[str, Any] = {"step": self.step, "seconds": time.monotonic() - self.start_time}
        row["return"] = float(np.mean(envs.recent_returns)) if envs and envs.recent_returns else np.nan
        row |= {"reconstruction": means.pop("reconstruction", np.nan), "kl": sum(kl)}
        row |= {f"kl{i + 1}": nats for i, nats in enumerate(kl)}
        row |= {"return_estimate": self.estimate_return(envs) if envs else np.nan} | means
        row_count = len(self.columns.get("step", ()))
        for name in [*(self.columns | row)]:  # a term may start or stop during training
            if name not in self.columns:
                self.columns[name] = [np.nan] * row_count
            self.columns[name].append(row.get(name, np.nan))
        status = f"return {row['return']:,.0f}, " if self.settings.has_policy and not np.isnan(row["return"]) else ""
        self.progress_bar.set_postfix_str(
            f"{status}reconstruction {row['reconstruction']:.3g}, KL {sum(kl):.1f}", False
        )
        self.progress_bar.update(self.settings.batch_size)
