"""The notebook's metrics and plots. The raft's dynamics are known, so every metric has a ground truth."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

from acbvae import Agent, kl_divergence
from acbvae_kit.evaluation.dci import compute_dci
from lab.raft import Raft
from train import train
from traverse import cosine_similarity

RAFT = "lab.raft:Raft-v0"
Agents = Mapping[str, Sequence[Agent]]  # row name → one agent for each seed

# The settings that the lab does not discuss. They are fixed here, so that its results do not depend on the
# project's defaults, and so that an environment and an offline dataset get the same networks.
# fmt: off
FIXED_SETTINGS: dict[str, Any] = dict(
    alpha=1.0, alignment=0.0, sparsity=0.0, free_nats=0.0, hidden=32, decoder_hidden=32, layers=2, activation="silu",
    num_envs=16, rollout=64, epochs=5, minibatch=256, lr=0.01, decoder_lr_scale=2.0, max_precond_dim=0,
    max_grad_norm=1.0,
)
PPO_SETTINGS: dict[str, Any] = dict(
    algo="ppo", gamma=0.98, gae_lambda=0.92, clip=0.2, critic_weight=0.5, entropy=0.0, action_std=0.5,
    bound_penalty=0.05,
)
# fmt: on


def train_silently(env: Any = "", **settings: Any) -> Agent:
    """Call `train` without its progress bar and messages."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return train(env, **settings)


def simulate_step(obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return the true next state for each row of `obs` and `actions`."""
    raft, next_obs = Raft(), []
    for raft.state, action in zip(obs, actions, strict=True):
        next_obs.append(raft.step(action)[0])
    return np.array(next_obs)


@functools.cache
def get_test_set() -> tuple[np.ndarray, np.ndarray]:
    """Return 1,000 held-out states, each from a different episode, and a random action for each."""
    rng = np.random.default_rng(0)
    states = [rng.uniform(-3, 3, (1000, 3))]
    for _ in range(19):
        states.append(simulate_step(states[-1], rng.uniform(-1, 1, (1000, 2))))
    return np.array(states)[rng.integers(20, size=1000), np.arange(1000)], rng.uniform(-1, 1, (1000, 2))


def compute_prediction_error(agent: Agent, obs: np.ndarray, actions: np.ndarray) -> float:
    """Return the MSE of the predicted next state, with each element in units of its standard deviation."""
    return float(np.square((agent.predict(obs, actions) - simulate_step(obs, actions)) / obs.std(0)).mean())


def compute_fidelity(agent: Agent, obs: np.ndarray) -> float:
    """Return the cosine similarity of the predicted and real effects of changing one action from −0.5 to 0.5."""
    similarities = []
    for direction in np.eye(2):
        actions = np.tile(0.5 * direction, (len(obs), 1))
        predicted, real = (step(obs, actions) - step(obs, -actions) for step in (agent.predict, simulate_step))
        similarities.append(cosine_similarity(predicted / obs.std(0), real / obs.std(0)))
    return float(np.mean(similarities))


def compute_metrics(agent: Agent) -> dict[str, float]:
    """Return the default columns of the lab's tables. The raft's ground-truth factors are its state."""
    obs, actions = get_test_set()
    mu, sigma = agent.encode(obs)
    return {
        "disentanglement": compute_dci(mu, obs)["disentanglement"],
        "mapped correlation": np.mean([abs(np.corrcoef(mu[:, i], obs[:, i])[0, 1]) for i in range(2)]),
        "prediction error": compute_prediction_error(agent, obs, actions),
        "fidelity": compute_fidelity(agent, obs),
        "KL": kl_divergence(torch.tensor(mu), torch.tensor(sigma)).sum(1).mean().item(),
    }


def print_table(
    agents: Agents, evaluate: Callable[[Agent], dict[str, float]] = compute_metrics
) -> dict[str, dict[str, np.ndarray]]:
    """Print each metric's mean ± standard deviation over seeds. Return the per-seed values, by row and column."""
    results = {}
    for name, runs in agents.items():
        metrics = [evaluate(agent) for agent in runs]
        results[name] = {column: np.array([run[column] for run in metrics]) for column in metrics[0]}
    lines = [["", *metrics[0]]]
    for name, columns in results.items():
        cells = [f"{x.mean():.3f}" + (f" ± {x.std(ddof=1):.3f}" if len(x) > 1 else "") for x in columns.values()]
        lines.append([name, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(map(str.rjust, line, widths)))
    return results


def plot_latents(agents: Agents) -> None:
    """Plot the test states in the (x, y) plane, colored by each latent's μ, for the first seed of each row."""
    obs, n = get_test_set()[0], max(runs[0].n for runs in agents.values())
    size = (2.3 * n + 1.3, 2.2 * len(agents) + 0.3)
    figure, axes = plt.subplots(
        len(agents), n, figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for row, (name, runs) in zip(axes, agents.items(), strict=True):
        for i, mu in enumerate(runs[0].encode(obs)[0].T):
            points = row[i].scatter(obs[:, 0], obs[:, 1], c=mu, s=9, cmap="coolwarm", vmin=-2, vmax=2)
            row[i].set(title=f"{name}: μ{i + 1}", aspect="equal")
        for unused in row[runs[0].n :]:
            unused.set_visible(False)
    plt.setp(axes[-1], xlabel="x")
    plt.setp(axes[:, 0], ylabel="y")
    figure.colorbar(points, ax=axes, label="μ", shrink=0.6)
    plt.show()


def run_episodes(policy: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Run `policy` for 20 steps from each of four initial states, and return the states: (21, 4, 3)."""
    states = [np.array([[-3.0, 2, 0], [-1.5, -2, 0], [1.5, 2, 0], [3, -2, 0]])]
    for _ in range(20):
        states.append(simulate_step(states[-1], policy(states[-1])))
    return np.array(states)


def plot_trajectories(trajectories: Mapping[str, np.ndarray], predicted_x: float) -> None:
    """Plot x over time for each policy, beside the x that the decoder predicts."""
    count = len(trajectories)
    _, axes = plt.subplots(1, count, figsize=(3.2 * count, 3), sharey=True, layout="constrained")
    for panel, (name, states) in zip(axes, trajectories.items(), strict=True):
        panel.plot(states[:, :, 0], color="tab:blue")
        prediction_line = panel.axhline(predicted_x, color="tab:orange", linestyle="--")
        panel.set(title=name, xlabel="step", xticks=range(0, 21, 5))
    axes[0].set_ylabel("x")
    axes[0].legend([axes[0].lines[0], prediction_line], ["real", "predicted for μ₁ = 1"], frameon=False)
    plt.show()
