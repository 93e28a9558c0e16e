"""Train an Action-Conditional beta-VAE: the paper's Algorithm 1.

    python train.py --env HalfCheetah-v4

writes the checkpoint ckpt.pt, its log ckpt.csv and its learning curves ckpt.png. The defaults depend
on the kind of environment (see acbvae_kit/presets.py), so no other flag is needed.
"""

# `learn` is the whole algorithm, and the functions after it are its steps, in the order that they run.
# Shapes: a rollout is T steps of N parallel environments, which makes B = T·N transitions.

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from acbvae import Agent, Batch, ac_loss, get_model_class, kl_divergence, reconstruction_loss, total_loss
from acbvae_kit import cli
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.data.logs import check_loss_terms
from acbvae_kit.env.registry import EnvSource
from acbvae_kit.nn.soap_adam import SoapAdam
from acbvae_kit.training.auxiliary_losses import build_auxiliary_columns, compute_auxiliary_losses
from acbvae_kit.training.run import Run, start_run
from envs import Transition, VecEnv, concatenate_transitions


def learn(agent: Agent, source: VecEnv | TransitionDataset, run: Run) -> None:
    """Algorithm 1: collect a rollout, update the networks on it, and repeat. `run` logs and saves."""
    settings = agent.settings
    optimizer = create_optimizer(agent)

    for progress in run.iterate_updates(optimizer):  # progress goes from 0 to 1
        # 1. Collect a rollout. The policy gradient is on-policy: it is valid only near the policy
        #    that collected the data, so each rollout is discarded after this iteration.
        agent.eval()
        with run.collecting():
            rollout = collect_rollout(agent, source)

        # 2. Update. The learning rate decays linearly to 0: large steps make fast progress
        #    early, and small ones reduce the gradient noise at the end.
        agent.train()
        for group in optimizer.param_groups:
            group["lr"] = settings.lr * group.get("lr_scale", 1) * (1 - progress)
        for batch in iterate_minibatches(rollout, settings.epochs, settings.minibatch):
            loss, terms = joint_loss(agent, batch, progress)
            optimizer.zero_grad()
            loss.backward()
            # Clip the gradient norm to `max_grad_norm`, so an outlier minibatch cannot destabilize training.
            clip_grad_norm_(agent.parameters(), settings.max_grad_norm)
            optimizer.step()
            run.record_update(rollout, terms)


def create_optimizer(agent: Agent) -> torch.optim.Optimizer:
    """Return Adam with SOAP preconditioning. `torch.optim.Adam(agent.parameters())` works here too."""
    decoder = set(agent.decoder.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in agent.parameters() if parameter not in decoder]},
        # The decoder has the most to learn, so it may use a higher learning rate.
        {"params": list(agent.decoder.parameters()), "lr_scale": agent.settings.decoder_lr_scale},
    ]
    # Adam scales each weight's step separately. SOAP also accounts for correlations between a layer's inputs.
    return SoapAdam(groups, max_precond_dim=agent.settings.max_precond_dim)


# ---------------------------------------------------------------------------------------------
# Step 1: collect a rollout, and estimate each action's advantage


@torch.no_grad()  # a rollout is data: no gradient flows through it
def collect_rollout(agent: Agent, source: VecEnv | TransitionDataset) -> Batch:
    """Return one iteration's transitions. The β-VAE needs only (s, a, s′), so it can train without a policy."""
    settings = agent.settings
    if isinstance(source, TransitionDataset):
        # An offline dataset.
        return build_batch(agent, source.sample(settings.rollout, settings.num_envs), {})
    if not settings.has_policy:
        # Uniformly random actions, as in the paper's sprite experiment.
        steps = [source.step(agent.action_codec.sample_uniform(source.num_envs)) for _ in range(settings.rollout)]
        return build_batch(agent, concatenate_transitions(steps), {})
    return collect_policy_rollout(agent, source)


def collect_policy_rollout(agent: Agent, envs: VecEnv) -> Batch:
    """Run the policy for T steps in all N environments. Episodes continue from one rollout to the next."""
    steps, policy_outputs = [], []
    with torch.inference_mode():  # like no_grad, with less overhead
        for _ in range(agent.settings.rollout):
            s = agent.preprocessor.preprocess(envs.obs)  # (N, ...)
            mu, sigma = agent.encoder(s)  # (N, n) each
            # a_t ~ π(a | h). Sampling is how the agent explores: it can learn that an action
            # is better only by sometimes taking it.
            raw_action = agent.get_action_distribution(mu, sigma).sample()
            # A Gaussian sample may be out of bounds. The environment and the decoder get the clipped
            # action, but the policy loss needs the probability of the raw one, so both are kept.
            steps.append(envs.step(agent.action_codec.to_env(raw_action)))
            policy_outputs.append((mu, sigma, raw_action, agent.critic(s)))
    transitions = concatenate_transitions(steps)
    mu, sigma, raw_action, values = map(torch.cat, zip(*policy_outputs, strict=True))  # B rows each

    # log π_old(a_t | h_t), from which PPO measures how far the policy has moved. The components
    # of an action are independent, so their log-probabilities add.
    log_prob = agent.get_action_distribution(mu, sigma).log_prob(raw_action).sum(1)  # (B,)
    returns, advantages = compute_returns_and_advantages(agent, transitions, values)
    columns = {"raw_action": raw_action, "log_prob": log_prob, "advantage": advantages, "return": returns}
    return build_batch(agent, transitions, columns)


def compute_returns_and_advantages(agent: Agent, transitions: Transition, values: Tensor) -> tuple[Tensor, Tensor]:
    """From the rewards and the critic's V(s_t), return R_t and the standardized A_t, each (B,)."""
    settings, num_envs = agent.settings, agent.settings.num_envs
    # V(s_{t+1}) is usually the V(s_t) of the same environment's next step, N rows further down.
    next_values = values.roll(-num_envs)
    # At the end of an episode or of the rollout there is no such row, so evaluate the critic.
    # This is bootstrapping: its estimate replaces the rewards that were not observed.
    is_last = transitions.done.copy()
    is_last[-num_envs:] = True
    next_values[is_last] = agent.critic(agent.preprocessor.preprocess(transitions.next_obs[is_last]))

    columns = (transitions.reward, values.cpu(), next_values.cpu(), transitions.terminated, transitions.done)
    r, v, next_v, terminated, done = (np.asarray(column).reshape(-1, num_envs) for column in columns)  # (T, N) each
    gae = compute_gae(r, v, next_v, terminated, done, settings.gamma, settings.gae_lambda)
    advantages = values.new_tensor(gae.ravel())
    # R_t = A_t + V(s_t) is the critic's regression target.
    returns = advantages + values
    agent.critic.returns.update(returns)
    # Standardized advantages make the policy gradient independent of the reward's scale,
    # so one learning rate and one α suit many environments.
    return returns, (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)


def compute_gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    done: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Return generalized advantage estimates (GAE; Schulman et al., 2016). All arrays are (T, N).

    An advantage is how much better an action turned out than the critic expected. The return alone
    would reinforce every action taken in a good state; the baseline V(s_t) removes the state's part.

    With `gae_lambda` = 1 this is Algorithm 1's A_t = R_t − V(s_t), where R_t = r_t + γ·R_{t+1}.
    Smaller values reduce the variance of that sum, and add bias from the critic.
    """
    # TD error: δ_t = r_t + γ·V(s_{t+1}) − V(s_t). A terminal state, such as a fall, has value 0.
    # A truncated one does not: treating it so would penalize whatever preceded the time limit.
    advantages = rewards + gamma * next_values * ~terminated - values
    # A_t = δ_t + γλ·A_{t+1}, computed backwards in time. The sum stops at the end of an episode.
    decay = gamma * gae_lambda * ~(done | terminated)
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def build_batch(agent: Agent, transitions: Transition, columns: Batch) -> Batch:
    """Return (s_t, a_t, s_{t+1}) as tensors, beside `columns`. Of a frame stack, s_{t+1} is only the new frame."""
    preprocessor = agent.preprocessor
    obs, next_obs = preprocessor.to_tensor(transitions.obs), preprocessor.to_tensor(transitions.next_obs)
    # Update the mean and standard deviation that standardize states. Without them, a velocity of
    # 20 rad/s would dominate a height of 0.1 m in the reconstruction loss.
    if preprocessor.is_image:
        preprocessor.update_statistics(obs)
    else:  # s_{t+1} counts too, because an element may vary only in terminal states, which are never an s_t
        preprocessor.update_statistics(torch.cat([obs[transitions.valid], next_obs[transitions.valid]]))
    batch = {
        "obs": obs,
        "a": agent.embed_action(transitions.action),
        "next_obs": preprocessor.get_newest_frame(next_obs),
    }
    batch |= columns | build_auxiliary_columns(agent, batch, transitions)
    # Drop the rows whose next_obs is not a true successor, such as the stale frame that ends an Atari game.
    if transitions.valid.all():
        return batch
    return {name: column[transitions.valid] for name, column in batch.items()}


# ---------------------------------------------------------------------------------------------
# Step 2: the loss of one gradient step


def iterate_minibatches(rollout: Batch, epochs: int, size: int) -> Iterator[Batch]:
    """Iterate over the rollout `epochs` times, in minibatches of `size` rows.

    Consecutive transitions are strongly correlated, so each epoch shuffles them.
    """
    row_count, device = len(rollout["a"]), rollout["a"].device
    for _ in range(epochs):
        order = torch.randperm(row_count).to(device)
        for start in range(0, row_count, size):
            yield {name: column.index_select(0, order[start : start + size]) for name, column in rollout.items()}


def joint_loss(agent: Agent, batch: Batch, progress: float = 1.0) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss that one gradient step minimizes, and its terms by name, for the log."""
    settings, preprocessor = agent.settings, agent.preprocessor
    s, next_s = preprocessor(batch["obs"]), preprocessor(batch["next_obs"], clip=False)
    target = agent.get_target(preprocessor.get_newest_frame(s), next_s)

    # Encode s_t, sample z, add a_map and predict s_{t+1}. The rollout's μ and σ cannot be reused:
    # the encoder has changed since, and gradients have to flow through it.
    prediction = agent(s, batch["a"])
    terms = {
        # The two terms of L_ac. The first trains the decoder and the encoder, the second only the encoder.
        "reconstruction": reconstruction_loss(prediction.next_s, target, preprocessor.is_image),
        "kl": kl_divergence(prediction.mu, prediction.sigma).mean(0),  # (n,)
    }
    if settings.has_policy:
        # L_policy trains the policy and, through the same μ and σ, the encoder.
        terms["policy"] = policy_loss(agent, prediction.mu, prediction.sigma, batch)
        # L_critic = E[(R − V(s))²], in standard deviations of the return. On vectors it trains only the
        # critic. On images it also trains the encoder's convolutions, which the critic shares.
        terms["critic"] = ((batch["return"] - agent.critic(s)) / agent.critic.returns.std).square().mean()

    # Terms beyond the paper: our auxiliary losses, which --paper disables, and those of a subclass.
    batch = batch | {"s": s, "next_s": next_s, "target": target, "progress": torch.tensor(progress)}
    extra_terms = compute_auxiliary_losses(agent, batch, prediction)
    extra_terms |= check_loss_terms(agent.compute_extra_losses(batch, prediction))

    vae_loss = ac_loss(terms["reconstruction"], terms["kl"], settings.beta, settings.capacity * progress)
    vae_loss = sum(extra_terms.values(), vae_loss)
    if not settings.has_policy:
        return settings.alpha * vae_loss, terms | extra_terms
    # Algorithm 1 updates the critic in a step of its own. Adding its loss needs only one backward pass.
    loss = total_loss(terms["policy"], vae_loss, settings.alpha) + settings.critic_weight * terms["critic"]
    return loss, terms | extra_terms


def policy_loss(agent: Agent, mu: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
    """Return L_policy. The paper uses A2C for Atari and PPO for MuJoCo."""
    settings = agent.settings
    # log π(a_t | h_t): the probability of the rollout's actions under the current policy.
    distribution = agent.get_action_distribution(mu, sigma)
    log_prob = distribution.log_prob(batch["raw_action"]).sum(1)  # (B,)
    if settings.algo == "a2c":
        loss = a2c_loss(log_prob, batch["advantage"])
    else:
        loss = ppo_loss(log_prob, batch["log_prob"], batch["advantage"], settings.clip)
    if settings.bound_penalty and agent.action_codec.is_continuous:
        # Not in the paper. If the Gaussian's mean is far outside ±1, every sample is clipped to the same
        # action and exploration stops. This penalty keeps the mean near the bounds.
        loss = loss + settings.bound_penalty * (distribution.mode.abs() - 1).relu().square().sum(1).mean()
    # The entropy bonus delays premature convergence to a deterministic policy, which no longer explores.
    return loss - settings.entropy * distribution.entropy().sum(1).mean() if settings.entropy else loss


def a2c_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The policy gradient: raise the probability of actions with a positive advantage, and lower the others'.

    Nothing in it limits how far the policy moves, so it is valid for one gradient step on each rollout.
    """
    # L_policy = −E[log π(a | h)·A]
    return -(log_prob * advantage).mean()


def ppo_loss(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's clipped surrogate objective (Schulman et al., 2017), which allows several epochs on one rollout.

    Advantages are noisy, and describe the policy that collected them. Many unconstrained steps would
    overfit them. So the gradient of a sample stops once its probability has changed by the fraction
    c = `clip` in the direction that its advantage favors.
    """
    # ρ = π(a | h) / π_old(a | h). At ρ = 1 this loss has the same gradient as A2C's.
    ratio = (log_prob - old_log_prob).exp()
    # L_policy = −E[min(ρ·A, clip(ρ, 1 − c, 1 + c)·A)]
    # Outside [1 − c, 1 + c] the clipped term has no gradient. The minimum selects it only if ρ has moved
    # in the favorable direction, so a move in the unfavorable direction keeps its gradient.
    return -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


# ---------------------------------------------------------------------------------------------
# Entry points


def train(env: EnvSource = "", **settings: Any) -> Agent:
    """Train an agent on a Gymnasium id, or on the environment that a function without arguments creates.

    Every flag of the command is a keyword: train("Hopper-v4", steps=200_000, beta=1.0).
    Files are written only with out="name.pt". Ctrl-C raises a KeyboardInterrupt whose `agent`
    attribute is the partly trained agent.
    """
    with start_run(env, **settings) as (agent, source, run):
        learn(agent, source, run)
    return agent


def main() -> None:
    cli.run_script(train, cli.TrainParser(__doc__, get_model_class))


if __name__ == "__main__":
    main()
