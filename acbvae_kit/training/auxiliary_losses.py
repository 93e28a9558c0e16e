"""Our auxiliary losses. None is in the paper, and --paper disables them all.

They use the interface of `Agent.compute_extra_losses`: named terms that are added to L_ac, and logged.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acbvae import Agent, Batch, Prediction, kl_divergence
from envs import Transition

SPRITE_WARMUP_STEPS = 200_000  # by then, the layered decoder's sprites must have found their objects
OPEN_LOOP_STEPS = 8  # between real frames, in the consistency loss


def compute_auxiliary_losses(agent: Agent, batch: Batch, prediction: Prediction) -> dict[str, Tensor]:
    """Return the enabled terms, each multiplied by its weight."""
    settings, progress, terms = agent.settings, float(batch["progress"]), {}
    frame = agent.preprocessor.get_newest_frame(batch["s"])
    if settings.free_nats:
        kl = kl_divergence(prediction.mu, prediction.sigma).mean(0)
        floored_kl = apply_free_bits(kl, settings.free_nats, agent.m if agent.uses_action else 0, progress)
        terms["free_bits"] = settings.beta * (floored_kl - kl).sum()  # turns L_ac's β·KL into β·max(KL, floor)
    # On vectors these two losses would cost as much as the rest, and a quarter of the minibatch is enough.
    rows = slice(None if agent.preprocessor.is_image else len(frame) // 4 + 1)
    if "later_obs" in batch:
        later_mu, _ = agent.encoder(agent.preprocessor(batch["later_obs"][rows]))
        mu, a_sum = prediction.mu[rows], batch["a_sum"][rows]
        mu_change = (later_mu - mu)[:, : agent.m]
        if agent.num_mapped:  # align with a variant's own `condition`; for the paper's sum this subtracts 0
            with torch.no_grad():
                offset = agent.condition(mu, a_sum)[:, : agent.m] - (mu[:, : agent.m] + a_sum)
            mu_change = mu_change - offset
        terms["alignment"] = settings.alignment * alignment_loss(agent, mu_change, a_sum)
    if settings.sparsity and agent.uses_action:
        weight = settings.sparsity * max(0.3, 1 - progress)  # annealed, because the penalty biases predictions
        terms["sparsity"] = weight * sparsity_loss(agent, prediction.mu[rows], batch["a"][rows])
    if settings.changed_pixel_weight:
        loss = changed_pixel_loss(prediction.next_s, batch["target"], frame)
        terms["changed_pixels"] = settings.changed_pixel_weight * loss
    if decoder := agent.layered_decoder:
        warmup_weight = float(np.clip(2 - 2 * progress * max(settings.steps / SPRITE_WARMUP_STEPS, 2), 0, 1))
        z, change = agent.condition(prediction.mu, batch["a"]), batch["target"] - frame
        terms["sprite_guidance"] = decoder.compute_guidance_loss(z, change, batch["a"].argmax(1), warmup_weight)
        if not warmup_weight and "open_loop_obs" in batch and (mask := batch["is_open_loop"]).any():
            # Consistency: the encoder must give predicted frames the same μ as the real ones.
            mu, _ = agent.encoder(agent.preprocessor(batch["open_loop_obs"][mask]))
            terms["consistency"] = settings.consistency_weight * decoder.compute_distance(mu, prediction.mu[mask])
    return terms


def apply_free_bits(kl: Tensor, free_nats: float, num_mapped: int, progress: float) -> Tensor:
    """Return max(KL, floor) for each latent. Free bits prevent posterior collapse early in training.

    For unmapped latents the floor decays to 0 by two thirds of training, so that spare ones can collapse.
    """
    floor = torch.full_like(kl, free_nats * max(0, 1 - 1.5 * progress))
    floor[:num_mapped] = free_nats
    return kl.maximum(floor)  # (n,); there is no gradient below the floor


def changed_pixel_loss(logits: Tensor, target: Tensor, frame: Tensor) -> Tensor:
    """The reconstruction loss on only the pixels that change. Without it, a ball is too small to matter."""
    indices = torch.from_numpy(np.flatnonzero((target != frame).cpu().numpy())).to(target.device)
    changed_logits, changed_target = (x.flatten().index_select(0, indices) for x in (logits, target))
    return F.binary_cross_entropy_with_logits(changed_logits, changed_target, reduction="sum") / len(target)


def alignment_loss(agent: Agent, mu_change: Tensor, a_sum: Tensor) -> Tensor:
    """Require that μᵢ really changes by action i, as the decoder assumes. Both arguments are (B, m).

    Without it, the decoder can use latent i merely as a channel for action i, and the encoder can store the
    controlled quantity in any other latent. Predictions are then accurate, but `reach` fails.
    """
    expected = a_sum
    if agent.action_codec.has_indicators:
        # LEFT also lowers RIGHT's latent, so a one-hot target is unattainable. Track the mean change with a
        # least-mean-squares update, and move it 30% toward the one-hot. That converges to the nearest attainable one.
        measured = a_sum @ agent.latent_effects
        agent.latent_effects += 0.1 * a_sum.T @ (mu_change.detach() - measured) / (a_sum.square().sum() + 1e-6)
        expected = measured.lerp(a_sum, 0.3)
    # L_align = Σ_{i ≤ m} (μᵢ(s_{t+k}) − μᵢ(s_t) − (a_t + … + a_{t+k−1})ᵢ)²
    error = (mu_change - expected).square().sum(1)  # (B,)
    if width := agent.settings.alignment_width * agent.settings.action_scale:
        # The Cauchy form, m·ln(1 + L_align / (m·width²)), has a large gradient where alignment is attainable,
        # and a small one where it is not, as in a robot whose joints are also moved by contacts.
        error = agent.m * (error / (agent.m * width**2)).log1p()
    return error.mean()


def sparsity_loss(agent: Agent, mu: Tensor, a: Tensor) -> Tensor:
    """Penalize an unmapped latent that changes many elements: a finite-difference penalty on the decoder's Jacobian."""
    index = torch.randint(agent.m, agent.n, (len(mu), 1), device=mu.device)
    perturbed = mu.scatter(1, index, mu.roll(1, 0).gather(1, index))  # one latent takes another row's value
    before, after = agent.decoder(agent.condition(torch.cat([mu, perturbed]), a.repeat(2, 1))).chunk(2)
    # L_sparse = (n − m)·(‖Δ‖₁ − 0.8·‖Δ‖₂). The norms are equal if one element changes, which then costs little.
    change = after - before
    return (agent.n - agent.m) * (change.abs().sum(1) - 0.8 * change.norm(dim=1)).mean()


def build_auxiliary_columns(agent: Agent, batch: Batch, transitions: Transition) -> Batch:
    """Return the extra columns of a rollout that the enabled losses need."""
    columns = (
        build_alignment_columns(agent, batch, transitions) if agent.settings.alignment and agent.uses_action else {}
    )
    if agent.settings.consistency_weight and agent.layered_decoder:
        columns |= build_open_loop_columns(agent, transitions)
    return columns


def build_alignment_columns(agent: Agent, batch: Batch, transitions: Transition) -> Batch:
    """Follow each transition for `alignment_steps` steps, or to the end of its episode or of the rollout."""
    rows, a_sum, num_envs = np.arange(len(transitions.done)), batch["a"].clone(), agent.settings.num_envs
    # The same environment's next step is `num_envs` rows further down.
    has_successor = ~transitions.done & np.roll(transitions.valid, -num_envs) & (rows + num_envs < len(rows))
    for _ in range(agent.settings.alignment_steps - 1):
        continues = has_successor[rows]
        rows = rows + num_envs * continues
        a_sum[torch.from_numpy(continues)] += batch["a"][torch.from_numpy(rows[continues])]
    return {"later_obs": agent.preprocessor.to_tensor(transitions.next_obs[rows]), "a_sum": a_sum}


def build_open_loop_columns(agent: Agent, transitions: Transition) -> Batch:
    """In every fourth environment, predict s_t open-loop from a real state at most OPEN_LOOP_STEPS earlier."""
    obs, num_envs, preprocessor = transitions.obs.copy(), agent.settings.num_envs, agent.preprocessor
    t, env_index = np.divmod(np.arange(len(obs)), num_envs)
    rows, is_open_loop = np.flatnonzero((t % OPEN_LOOP_STEPS == 0) & (env_index % 4 == 0)), np.zeros(len(obs), bool)
    for _ in range(OPEN_LOOP_STEPS - 1):
        rows = rows[(rows + num_envs < len(obs)) & ~transitions.done[rows]]
        if len(rows):
            predicted = agent.predict(obs[rows], transitions.action[rows])
            obs[rows + num_envs] = preprocessor.append_prediction(obs[rows], predicted)
        is_open_loop[rows := rows + num_envs] = True
    return {
        "open_loop_obs": preprocessor.to_tensor(obs),
        "is_open_loop": torch.from_numpy(is_open_loop).to(preprocessor.device),
    }
