"""The held-out transitions on which a trained agent is measured."""

from functools import cached_property

import numpy as np
import torch

from acbvae import Agent, reparameterize
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.evaluation.rollouts import limit_row_count, make_exploration_policy, record_rollout


class EvaluationSet:
    """The valid rows of `data`, with the encoder's μ and σ for each."""

    def __init__(self, agent: Agent, data: TransitionDataset, seed: int) -> None:
        self.agent, self.seed, self.rng = agent, seed, np.random.default_rng(seed)
        self.data = data.select_valid_rows()
        batches = np.array_split(self.data.obs, len(self.data.obs) // limit_row_count(agent, 256) + 1)
        self.mu, self.sigma = map(np.concatenate, zip(*map(agent.encode, batches), strict=True))

    def sample_indices(self, count: int, half: int | None = None) -> np.ndarray:
        """Return random row indices, optionally from half 0 or 1. The halves hold different episodes."""
        rows = np.arange(len(self.mu))
        return self.rng.permutation(rows if half is None or len(rows) < 2 else np.array_split(rows, 2)[half])[:count]

    def sample_segments(self, length: int, count: int) -> np.ndarray:
        """Return the rows of random segments within episodes, (length, count); shorter if the episodes are."""
        ends, starts = np.flatnonzero(self.data.done), self.sample_indices(2000)
        lengths = np.minimum(ends[np.searchsorted(ends, starts)] - starts + 1, length)
        longest = np.argsort(-lengths, kind="stable")[:count]
        return starts[longest] + np.arange(lengths[longest].min())[:, None]

    @cached_property
    def reference(self) -> TransitionDataset:
        """The transitions to which the action-only baseline is fitted."""
        return self.data.select_rows(self.sample_indices(limit_row_count(self.agent, 2000, 13_000_000), half=0))

    @cached_property
    def obs_scale(self) -> np.ndarray:
        """The divisor that makes elements comparable: their standard deviation, or the pixel range."""
        preprocessor = self.agent.preprocessor
        return np.array(preprocessor.high - preprocessor.low) if preprocessor.is_image else compute_scale(self.data.obs)

    @cached_property
    def decoder_input(self) -> np.ndarray:
        """A sample of z + a_map for each row, as the decoder receives it in training: (B, n)."""
        tensors = map(self.agent.to_latent_tensor, (self.mu, self.sigma, self.rng.normal(size=self.mu.shape)))
        with torch.no_grad():
            return self.agent.condition(reparameterize(*tensors), self.agent.embed_action(self.data.action)).numpy()


def compute_scale(values: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or infinity for a constant one, so that it has no weight."""
    return np.where((values != values[0]).any(0), values.std(0, dtype=float), np.inf)


def collect_evaluation_set(
    agent: Agent, dataset: TransitionDataset | None, seed: int, brief: bool = False
) -> EvaluationSet:
    """Return evenly spaced rows of `dataset`, or else new episodes. With `brief`, only 400 rows."""
    row_count = limit_row_count(agent, 400 if brief else 4000, numbers=75_000_000)
    if dataset:
        return EvaluationSet(agent, dataset.select_rows(slice(0, None, (len(dataset.obs) - 1) // row_count + 1)), seed)
    # A policy visits different states late in an episode, while random actions gain more from many initial states.
    count, length = (4, 300 if agent.preprocessor.is_image else 1000) if agent.settings.has_policy else (200, 30)
    length = min(length, max(row_count // count, 30))
    count = max(min(count, row_count // length), 2)
    return EvaluationSet(agent, record_rollout(agent, make_exploration_policy(agent), count, length, seed).data, seed)


def collect_random_action_transitions(agent: Agent, sample: EvaluationSet, count: int) -> TransitionDataset:
    """Return random actions in states that the policy visits, by overriding about every eighth of its actions."""
    num_envs, length = (2, min(4 * count, 400)) if agent.preprocessor.is_image else (8, 500)
    is_random = sample.rng.random((num_envs, length)) < 1 / 8
    is_random[:, 0] = True
    masks = iter(is_random.T)

    def act(obs: np.ndarray) -> np.ndarray:
        action, mask = agent.act(obs, sample=True), next(masks)
        action[mask] = agent.action_codec.sample_uniform(num_envs)[mask]
        return action

    data = record_rollout(agent, act, num_envs, length, sample.seed + 1).data
    return data.select_rows(sample.rng.permutation(np.flatnonzero(is_random.ravel() & data.valid))[:count])
