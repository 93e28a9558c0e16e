"""The action distribution of `--policy-reads z`, a policy that receives only what the decoder receives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class SampledLatentDistribution:
    """π(a | μ + σ·ε). A sample is [a, ε], so that PPO can evaluate a on the same ε that it was sampled with."""

    def __init__(self, get_distribution: Callable[[Tensor], Any], mu: Tensor) -> None:
        """`get_distribution` maps ε, which has the shape of `mu`, to the policy's distribution."""
        self.get_distribution, self.mu = get_distribution, mu

    def sample(self) -> Tensor:
        epsilon = torch.randn_like(self.mu)
        return torch.cat([self.get_distribution(epsilon).sample(), epsilon], dim=1)

    def log_prob(self, raw_action: Tensor) -> Tensor:
        n = self.mu.shape[1]
        return self.get_distribution(raw_action[:, -n:]).log_prob(raw_action[:, :-n])

    def entropy(self) -> Tensor:
        return self.get_distribution(torch.randn_like(self.mu)).entropy()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.get_distribution(torch.zeros_like(self.mu)), name)  # `mode` and `probs` are at z = μ
