"""Detect a run that diverges, or that finishes without having learned anything to show."""

import math
from pathlib import Path

import torch
from torch import Tensor

from acbvae import Agent, Batch, kl_divergence
from acbvae_kit.errors import UserError
from acbvae_kit.nn.layers import inference

COLLAPSED_KL = 0.05  # nats. A latent with a smaller KL has collapsed to the prior.


def is_finite(tensors: dict[str, Tensor]) -> bool:
    return all(math.isfinite(tensor.sum()) for tensor in tensors.values())


def check_divergence(agent: Agent, loss_terms: list[dict[str, Tensor]], step: int, path: Path | None) -> None:
    """Runs before every save, so that NaN weights never replace a good checkpoint."""
    if all(map(is_finite, [*loss_terms[-1:], agent.state_dict()])):
        return
    causes = (f"the {name} loss" for terms in loss_terms for name, term in terms.items() if not term.isfinite().all())
    fallback = f" {path} holds the last good checkpoint." if path and path.exists() else ""
    raise UserError(
        f"Training diverged after step {step:,}: NaN or infinity in {next(causes, 'the weights')}.\n"
        f"Try a lower --lr, or smaller rewards and observations.{fallback}"
    )


def count_active_latents(mu: Tensor, sigma: Tensor) -> int:
    return int((kl_divergence(mu, sigma).mean(0) >= COLLAPSED_KL).sum())


@inference
def diagnose_training(agent: Agent, rollout: Batch) -> list[str]:
    """Return hints for the user, from up to 512 transitions of the last rollout."""
    if agent.settings.alpha == 0:
        return []  # the β-VAE was not trained
    rows, preprocessor, hints = torch.randperm(len(rollout["a"]))[:512], agent.preprocessor, []
    s, a = preprocessor(rollout["obs"][rows]), rollout["a"][rows]
    target = agent.get_target(preprocessor.get_newest_frame(s), preprocessor(rollout["next_obs"][rows], clip=False))
    mu, sigma, output = agent(s, a)
    if not count_active_latents(mu, sigma):
        hints.append("no latent is active (posterior collapse). Lower --beta, or train for longer.")
    # Squared error, even for images: a gray pixel's cross-entropy is never 0, and that offset would mask a paddle.
    outputs = output, agent(s, a.roll(1, 0)).next_s
    error, shuffled_error = (((x.sigmoid() if preprocessor.is_image else x) - target).square().sum() for x in outputs)
    if agent.num_mapped and shuffled_error < 1.002 * error:
        hints.append("the decoder ignores the action. Lower --beta, change --action-scale, or train for longer.")
    if not agent.decodes_from_latents:
        hints.append("this model's prediction is not decoder(condition(z, a)), so it has no latent traversals.")
    return hints
