"""Measure what a subclass of Agent does, by calling its methods on fixed inputs.

The results decide which latents count as mapped and whether traversals are valid, so neither depends on a class name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acbvae_kit.errors import UserError
from acbvae_kit.nn.layers import inference


def create_probe_inputs(agent: Any) -> tuple[Tensor, Tensor]:
    """Return one fixed state s and action vector a, each as a batch of one."""
    preprocessor = agent.preprocessor
    s = torch.linspace(0, 1, preprocessor.size, device=preprocessor.device).view(1, *preprocessor.shape)
    return s, s.new_full((1, agent.m), 0.5)


@inference
def inspect_condition(agent: Any) -> tuple[int, int]:
    """Return the size of the decoder's input, and the number of mapped latents, which is m or 0.

    Latent i is mapped if zᵢ and aᵢ both change input i, and the action changes none of inputs m to n − 1.
    """
    n, m = agent.n, agent.m
    z, a = torch.ones(m, n), torch.zeros(m, m)  # row i perturbs entry i
    base = agent.condition(z, a)
    by_latent, by_action = agent.condition(z + torch.eye(m, n), a) != base, agent.condition(z, torch.eye(m)) != base
    is_mapped = (by_latent & by_action).diagonal().all() and not by_action[:, m:n].any()
    return base.shape[1], m if is_mapped else 0


def invert_target(get_target: Callable[[Tensor, Tensor], Tensor], s: Tensor, target: Tensor) -> Tensor:
    """Solve target = get_target(s, s′) for s′. That function must be affine in each element of s′."""
    offset = get_target(s, torch.zeros_like(s))
    slope = get_target(s, torch.ones_like(s)) - offset
    return torch.where(slope == 0, target, (target - offset) / slope)


@inference
def inspect_behavior(agent: Any) -> None:
    """Set the agent's `uses_action`, `predicts_next_state` and `decodes_from_latents`."""
    if agent.preprocessor.is_image and agent.critic.layers.run_trunk.__self__ not in agent.modules():
        raise UserError("The encoder was replaced after the critic was built on it. Override create_encoder instead.")
    s, a = create_probe_inputs(agent)
    mu, _, output = agent(s, a)
    frame = agent.preprocessor.get_newest_frame(s)
    if output.shape != frame.shape:
        raise UserError(f"The decoder returns the shape {tuple(output.shape)}, but must return {tuple(frame.shape)}.")
    next_frame = 0.9 - 0.7 * frame
    target = agent.get_target(frame, next_frame)
    agent.uses_action = not torch.equal(agent.condition(mu + 1, a), agent.condition(mu + 1, 0 * a))
    agent.predicts_next_state = not torch.equal(target, frame)
    is_state = torch.equal(target, next_frame) or not agent.predicts_next_state
    is_invertible = torch.allclose(invert_target(agent.get_target, frame, target), next_frame, atol=1e-3)
    if not is_state and (agent.preprocessor.is_image or not is_invertible):
        raise UserError("get_target must return s, next_s or, for vector states, an affine function of next_s.")
    decoded = agent.decoder(agent.condition(mu, a))
    agent.decodes_from_latents = is_state and torch.allclose(output, decoded, rtol=1e-4, atol=1e-4)
