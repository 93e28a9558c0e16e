"""One training run: the iteration counter, with the logging, saving and interruption around Algorithm 1."""

import contextlib
import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acbvae import Agent, Batch
from acbvae_kit import runtime, signals
from acbvae_kit.data import logs, sources
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.env.registry import EnvSource, get_env_package
from acbvae_kit.errors import UserError
from acbvae_kit.nn.introspection import inspect_behavior
from acbvae_kit.training import setup
from acbvae_kit.training.checkpointer import Checkpointer, find_latest_checkpoint
from acbvae_kit.training.diagnostics import check_divergence, diagnose_training, is_finite
from acbvae_kit.training.interrupts import InterruptHandler
from acbvae_kit.training.logger import Logger
from envs import VecEnv


@contextlib.contextmanager
def start_run(
    env: EnvSource,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    cores: int = 0,
    **options: Any,
) -> Iterator[tuple[Agent, VecEnv | TransitionDataset, Run]]:
    """Provide what `learn` needs: an agent, a source of transitions, and a Run."""
    if resume and not out:
        raise UserError("resume=True needs out=, the checkpoint to continue from.")
    checkpointer = Checkpointer(Path(out) if out else None)
    with signals.ignore_output_errors(), checkpointer.claim_outputs(resume, overwrite):
        if out and resume:
            agent, dataset, saved = setup.resume_agent(find_latest_checkpoint(Path(out)), env, **options)
        else:
            agent, dataset, saved = setup.create_new_agent(env, **options)
        agent.to(runtime.choose_device(agent.preprocessor.is_image, device))
        print(sources.describe_problem(agent), flush=True)
        env_threads = runtime.count_env_threads(get_env_package(agent.env) if agent.env else "", cores)
        settings, run = agent.settings, Run(agent, checkpointer, saved, env_threads)
        seed = [settings.seed, run.logger.step]  # a resumed run must not repeat its random numbers
        with runtime.configure_torch(agent, int(np.random.SeedSequence(seed).generate_state(1)[0]), cores):
            with run.guard(), contextlib.ExitStack() as stack:
                if dataset is None:
                    envs = VecEnv(agent.env, settings.num_envs, [settings.seed, 0, run.logger.step], run.env_threads)
                    run.logger.envs = stack.enter_context(envs)
                yield agent, envs if dataset is None else dataset, run
            run.finish()


class Run:
    def __init__(self, agent: Agent, checkpointer: Checkpointer, saved: dict[str, Any], env_threads: int) -> None:
        self.agent, self.checkpointer, self.saved, self.env_threads = agent, checkpointer, saved, env_threads
        self.total_steps = math.ceil(agent.settings.steps / agent.settings.batch_size) * agent.settings.batch_size
        self.logger = Logger(agent.settings, logs.read_log(saved), self.total_steps)
        self.interrupts = InterruptHandler()
        self.optimizer: torch.optim.Optimizer | None = None
        self.latest_rollout: Batch = {}

    def iterate_updates(self, optimizer: torch.optim.Optimizer) -> Iterator[float]:
        """Yield the fraction of training that is done, once for each remaining iteration."""
        self.checkpointer.restore_optimizer(self.agent, optimizer, self.saved)
        self.optimizer, self.interrupts.is_deferring = optimizer, True
        while self.logger.step < self.total_steps and not self.interrupts.signal_number:
            yield self.logger.step / self.total_steps
            check_divergence(self.agent, self.logger.pending_terms, self.logger.step, self.checkpointer.path)
            self.logger.finish_iteration()
            self.checkpointer.save_if_due(self.save)
        self.save()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """While a rollout is collected, the environments get the cores, and a stop signal acts at once."""
        with runtime.limit_torch_threads(self.env_threads), self.interrupts.allow_interruption():
            yield

    def record_update(self, rollout: Batch, terms: dict[str, torch.Tensor]) -> None:
        self.latest_rollout = rollout
        self.logger.record_losses(terms)

    def save(self) -> None:
        if self.optimizer and self.logger.step:
            self.checkpointer.save(self.agent, self.optimizer, self.logger.get_log())

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Save if training ends during a rollout, when the weights still match the log's last row."""
        with self.interrupts.handle_signals(), self.logger.progress_bar:
            try:
                yield
            finally:
                if not self.interrupts.is_deferring and is_finite(self.agent.state_dict()):
                    self.interrupts.is_deferring = True  # a signal must not abort this save
                    self.save()

    def finish(self) -> None:
        """Print the diagnostics, write the curves, and pass on any stop signal."""
        was_stopped = bool(self.interrupts.signal_number)
        if is_finite(self.agent.eval().state_dict()):
            inspect_behavior(self.agent)
        if self.latest_rollout and not was_stopped:
            for hint in diagnose_training(self.agent, self.latest_rollout):
                print("Hint:", hint)
        if self.logger.step:
            self.checkpointer.write_summary(self.agent, self.logger.get_log(), was_stopped)
        else:
            print("Stopped before the first update, so there is nothing to resume.")
        self.interrupts.raise_if_stopped(self.agent.cpu())
