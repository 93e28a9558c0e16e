"""What did each latent learn? Traverse the latents of a trained model, and check its predictions.

    python traverse.py ckpt.pt

writes figures, results.json and index.html to ckpt_traverse/.
"""

# Each `evaluate_*` function is one experiment and returns its part of results.json. `traverse`, at the
# end, runs them all and passes the results to `Report`, which draws the figures on demand.
#
#     evaluate_traversals       what does each latent change in the decoded observation?
#     evaluate_action_effects   what does each action really change, and does its latent encode that?
#     evaluate_fidelity         does a mapped latent's traversal show the action's real effect?
#     evaluate_reach            can the mapped latents steer the environment to a goal?
#     evaluate_predictions      is the one-step prediction better than three baselines?
#     evaluate_open_loop        how fast does the error grow over many steps?
#     evaluate_ablations        does the policy depend only on what the decoder sees?
#
# `sample` is always the evaluation set: transitions that training never saw, with their μ and σ.
# `examples` collects the observations that the figures show, which are too large for results.json.
#
# Shapes: B states, n latents, m action entries, D observation elements (or pixels), F true factors.

import copy
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

import acbvae
from acbvae import Agent, kl_divergence
from acbvae_kit import cli, runtime
from acbvae_kit.data import sources
from acbvae_kit.data.dataset import TransitionDataset
from acbvae_kit.data.output_directory import OutputDirectory
from acbvae_kit.env.registry import EnvSource
from acbvae_kit.evaluation.action_effects import ActionEffects, measure_action_effects
from acbvae_kit.evaluation.dci import compute_correlation, compute_dci
from acbvae_kit.evaluation.evaluation_set import (
    EvaluationSet,
    collect_evaluation_set,
    collect_random_action_transitions,
)
from acbvae_kit.evaluation.rollouts import limit_row_count, make_exploration_policy, record_rollout, run_episodes
from acbvae_kit.evaluation.simulators import ReplaySimulator, create_simulator, flatten_state
from acbvae_kit.nn.layers import inference
from acbvae_kit.report import verdicts
from acbvae_kit.report.report import Examples, Report, select_shown_latents

SWEEP_OFFSETS = np.linspace(-1, 1, 9)  # positions along a sweep: −1 is its low end, 0 the state's μ, 1 its high end
HORIZON = 15  # steps of open-loop prediction
GOAL_COUNT, REACH_STEPS = 60, 48  # `reach` is tested on this many goals, for this many steps each


# ---------------------------------------------------------------------------------------------
# Latent traversal: what does each latent represent? This is the standard way to inspect a β-VAE
# (Higgins et al., 2017). Here the decoder predicts the next observation, so the traversal of a
# mapped latent also shows what the model expects its action to do.


def sweep_latent(agent: Agent, sample: EvaluationSet, mu: np.ndarray, i: int, full_range: bool = False) -> np.ndarray:
    """Return nine copies of each row of `mu`, with latent `i` varied from low to high: (B, n) → (B·9, n).

    The other latents are fixed, so whatever changes in the decoded observation is what latent `i` represents.
    """
    center = mu[:, i, None]  # (B, 1)
    # A decoder is only reliable where it was trained, so cover the central 95% of its inputs for this latent.
    low, high = np.percentile(sample.decoder_input[:, i], [2.5, 97.5])
    if i < agent.num_mapped and agent.layered_decoder:
        low, high = -2, 2  # the agent sprite has the same shape at any position, so cover the prior instead
    radius = np.where(SWEEP_OFFSETS < 0, center - low, high - center).clip(min=0)  # (B, 9)
    if i < agent.num_mapped and agent.action_codec.is_continuous:
        # Shifting a mapped latent is the same as acting. The metrics use the range of one action, ±1, which the
        # environment can check. One step moves a robot very little, so the figures use the `full_range`.
        radius = np.maximum(radius if full_range else 0, agent.settings.action_scale)
    swept = np.repeat(mu[:, None], len(SWEEP_OFFSETS), axis=1)  # (B, 9, n)
    # zᵢ = μᵢ + offset·radius, and zⱼ = μⱼ for j ≠ i. The radius can differ between the two sides.
    swept[:, :, i] = center + SWEEP_OFFSETS * radius
    return swept.reshape(-1, agent.n)


def compute_latent_statistics(mu: np.ndarray, sigma: np.ndarray) -> dict[str, np.ndarray]:
    """An active latent has a high KL, a small σ and a μ that varies. After posterior collapse it has none of these."""
    # The mean KL(q(zᵢ | s) ‖ N(0, 1)) is an upper bound on the information that zᵢ carries about s, in nats.
    kl = kl_divergence(torch.tensor(mu), torch.tensor(sigma)).mean(0).numpy()
    return {"kl": kl, "sigma": sigma.mean(0), "mu_std": mu.std(0)}


def compute_sweep_std(swept_obs: np.ndarray, obs_scale: np.ndarray) -> np.ndarray:
    """Return one row of the paper's heat map (Fig. 7): each element's standard deviation along a sweep.

    It is averaged over the swept states. Dividing by `obs_scale` puts angles and velocities on one scale.
    """
    return swept_obs.reshape(-1, len(SWEEP_OFFSETS), *swept_obs.shape[1:]).std(1).mean(0) / obs_scale


@inference
def compute_policy_response(agent: Agent, swept: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return the mean action along a sweep (Fig. 2), (9, m). For a one-hot action these are probabilities."""
    # The policy reads h = [μ, σ]. Only μ is swept, so each state keeps its own σ for all nine values.
    sigmas = sigma.repeat(len(SWEEP_OFFSETS), axis=0)
    distribution = agent.get_action_distribution(agent.to_latent_tensor(swept), agent.to_latent_tensor(sigmas))
    mean_action = agent.action_codec.compute_mean_vector(distribution)
    return mean_action.reshape(len(sigma), len(SWEEP_OFFSETS), -1).mean(0).numpy()


def select_start_row(agent: Agent, sample: EvaluationSet) -> int:
    """Return the index of the state that the figures start from: a typical one that is decoded well."""
    # The candidates are the states whose μ is nearest to the mean.
    rows = np.square(sample.mu - sample.mu.mean(0)).sum(1).argsort()[: limit_row_count(agent, 32)]
    mu, obs = sample.mu[rows], flatten_state(agent, sample.data.obs[rows])
    decoded = agent.decode(mu).reshape(obs.shape)
    # Weight the error by how much the actions change each element. Whatever occludes the controlled object
    # then counts, and a distractor elsewhere in the image does not.
    directions = np.eye(agent.m)[:8]  # the first eight action entries suffice
    shifts = np.repeat(np.vstack([directions, -directions])[:, None], len(rows), axis=1)  # (directions·2, B, m)
    weight = sum(abs(agent.decode(mu, a).reshape(obs.shape) - decoded) for a in shifts) / sample.obs_scale.ravel()
    error = (weight * np.square((decoded - obs) / sample.obs_scale.ravel())).sum(1) / (weight.sum(1) + 1e-12)
    return int(rows[error.argmin()])


def evaluate_traversals(agent: Agent, sample: EvaluationSet, examples: Examples) -> dict[str, Any]:
    """Sweep every latent: from many visited states for the metrics, and from one for the figures."""
    results: dict[str, Any] = {"latents": compute_latent_statistics(sample.mu, sample.sigma), "sweep_values": {}}
    if not agent.decodes_from_latents:  # its prediction also depends on s, so decoder(z) alone would mislead
        examples |= {"traversal": {}, "start_row": 0}
        return results
    # The decoder is nonlinear, so a latent's effect depends on the state. Average it over visited states.
    rows = sample.sample_indices(limit_row_count(agent, min(256, 16_384 // agent.n), numbers=100_000))
    mu, sigma = sample.mu[rows], sample.sigma[rows]
    sweeps = (sweep_latent(agent, sample, mu, i) for i in range(agent.n))  # one at a time: each is (B·9, n)
    examples["spread"] = np.stack([compute_sweep_std(agent.decode(swept), sample.obs_scale) for swept in sweeps])
    spread = examples["spread"].reshape(agent.n, -1)  # (n, D)
    results["latents"]["spread"] = spread.mean(1)
    # The paper compares the mapped rows with the others. This ratio also grows with `action_scale`,
    # so it does not measure quality.
    results["spread_ratio"] = spread[: agent.m].mean() / max(spread[agent.m :].mean(), 1e-12)
    if not agent.preprocessor.is_image:
        # Concentration: the fraction of the unmapped rows' squared entries that lies in each row's two largest.
        # It is near 1 if each latent changes one or two elements, and near 2/D if each changes them all.
        squares = np.sort(np.square(spread[agent.num_mapped :]))
        results |= {"spread": spread, "concentration": squares[:, -2:].sum() / max(squares.sum(), 1e-12)}

    # The figures (Figs. 3 to 5) sweep one state, because an average of decoded images would be a blur.
    # `examples["policy"]` is the policy's response in that state, and `policy_response` its mean over all.
    examples["start_row"] = row = select_start_row(agent, sample)
    shown = {i: sweep_latent(agent, sample, sample.mu[[row]], i, True) for i in select_shown_latents(agent, results)}
    results["sweep_values"] = {f"mu{i + 1}": swept[:, i] for i, swept in shown.items()}
    examples["traversal"] = {i: agent.decode(swept) for i, swept in shown.items()}
    if agent.settings.has_policy:
        results["policy_response"] = {
            f"mu{i + 1}": compute_policy_response(agent, sweep_latent(agent, sample, mu, i), sigma) for i in shown
        }
        examples["policy"] = {i: compute_policy_response(agent, z, sample.sigma[[row]]) for i, z in shown.items()}
    return results


# ---------------------------------------------------------------------------------------------
# What does each action control? A sweep of mapped latent i predicts the effect of action i, and
# the environment can check that: try different actions from the same state, and subtract the outcomes.
# Everything that does not depend on the action, including the environment's noise, then cancels:
#
#     real effect of aᵢ      = (s′(s, a + δ·eᵢ) − s′(s, a − δ·eᵢ)) / 2δ
#     predicted effect of aᵢ = (ŝ′(s, a + δ·eᵢ) − ŝ′(s, a − δ·eᵢ)) / 2δ
#
# eᵢ is the i-th unit vector, and δ = 0.5. An option of a one-hot action is compared with the no-op instead.
# Each element is divided by its standard deviation, so the result does not depend on its unit.


def cosine_similarity(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row: 1 if `a` and `b` point the same way, 0 if they are orthogonal, −1 if they are opposite."""
    return (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1) + 1e-12)


def evaluate_action_effects(agent: Agent, sample: EvaluationSet, effects: ActionEffects) -> dict[str, Any]:
    """Compare each action's real effect with the predicted one, and with what its mapped latent encodes."""
    real, predicted = effects.real_elements, effects.predicted  # (m, B, D) each
    # The cosine ignores magnitude, so also regress the prediction on the real effect. The slope should be 1:
    # gain = ⟨predicted, real⟩ / ⟨real, real⟩
    gains = (predicted * real).sum((1, 2)) / np.maximum(np.square(real).sum((1, 2)), 1e-30)
    summary = effects.summarize(agent)
    summary["gain"] = [gain if effect.any() else None for gain, effect in zip(gains.tolist(), real, strict=True)]
    # A decoder can use μᵢ merely as a channel for action i, and store the controlled quantity in other latents.
    # The predictions are then accurate but the representation is entangled, which this correlation reveals.
    columns = [index or 0 for index in effects.controls]  # a no-op's placeholder is discarded below
    rows = sample.sample_indices(limit_row_count(agent, 4000))
    data = sample.data.select_rows(rows)
    states = flatten_state(agent, data.obs, data.factors)
    correlations = compute_correlation(sample.mu[rows, : agent.m], states[:, columns]).diagonal()
    pairs = zip(correlations.tolist(), effects.has_quantity(agent), strict=True)
    summary["correlation"] = [correlation if has_quantity else None for correlation, has_quantity in pairs]
    return {"action_effects": summary}


def evaluate_fidelity(agent: Agent, simulator: ReplaySimulator, effects: ActionEffects) -> dict[str, Any]:
    """Fidelity is the cosine between an action's real and predicted effect, averaged over states and actions."""
    # An action that changes nothing, such as a move into a wall, has no direction to compare.
    has_effect = effects.real_elements.any(2)  # (m, B)
    if not has_effect.any():
        return {}
    results = {"fidelity": cosine_similarity(effects.real_elements, effects.predicted)[has_effect].mean()}
    if not (agent.action_codec.is_continuous and agent.decodes_from_latents):
        return results
    # Also run each traversal in the environment: action i from −1 to 1, with the other actions at 0.
    # Snapshots are restored in constant time. Replaying a prefix is slower, so it uses fewer states.
    obs = simulator.obs[: None if simulator.uses_snapshots else 16]
    # Unlike `fidelity`, this also tests actions far from the policy's, where the decoder has seen less data.
    mu, scale = agent.encode(obs)[0], effects.scale[: effects.predicted.shape[2]]
    cosines, spreads = [], []
    for direction in np.eye(agent.m):
        actions = np.repeat(SWEEP_OFFSETS[:, None, None] * direction, len(obs), axis=1)  # (9, B, m)
        real = np.stack([simulator.step(agent.action_codec.find_nearest(a))[:, : len(scale)] for a in actions]) / scale
        predicted = (agent.decode(mu, actions[-1]) - agent.decode(mu, actions[0])).reshape(len(obs), -1) / scale
        # Compare the two ends of the sweep. The real standard deviations are the reference for the heat map.
        cosines += cosine_similarity(real[-1] - real[0], predicted)[(real[-1] != real[0]).any(1)].tolist()
        spreads.append(real.std(0).mean(0))
    if cosines:
        results["sweep_fidelity"] = np.mean(cosines)
    return results if agent.preprocessor.is_image else results | {"simulator_spread": spreads}


def evaluate_reach(agent: Agent, sample: EvaluationSet, effects: ActionEffects) -> dict[str, Any]:
    """Encode goal states, follow `agent.reach` toward each, and return the fraction at which it arrives.

    Arrival is judged on the real state. Comparing μ with the target would also pass an encoder that is wrong.
    Only what the actions control is compared, because no action can move a distractor to its value in the goal.
    The result is None if there is no environment to act in, no mapped latent, or nothing to compare.
    """
    simulator, columns = effects.simulator, effects.list_controlled_columns(agent)
    if not (agent.env and agent.num_mapped):
        return {"reach_success": None}
    if columns:
        # Goals are other episodes' initial states or, where those barely vary, states that the agent visits.
        goals = record_rollout(agent, make_exploration_policy(agent), GOAL_COUNT, 1, sample.seed + 2).data
        if (flatten_state(agent, goals.obs, goals.factors).std(0)[columns] / effects.scale[columns]).max() < 0.5:
            goals = sample.data.select_rows(sample.sample_indices(GOAL_COUNT))
        # The tolerance is about one step, since a discrete action cannot get any closer.
        goal_states = flatten_state(agent, goals.obs, goals.factors)  # (goals, D + F)
        goal_obs, has_arrived = goals.obs, effects.create_state_test(goal_states, columns)
    elif isinstance(simulator, ReplaySimulator) and effects.real.any():
        goal_obs, has_arrived = effects.create_pixel_test(GOAL_COUNT // 3)  # an image without known factors
    else:
        return {"reach_success": None}
    # At each step, `reach` inverts the action map: a = (target − μ) / action_scale, or the nearest legal action.
    target = agent.encode(goal_obs)[0][:, : agent.m]  # (goals, m)
    source = simulator.source if isinstance(simulator, ReplaySimulator) else None
    run = record_rollout(
        agent, lambda obs: agent.reach(obs, target), len(target), REACH_STEPS, sample.seed + 3, env=source
    ).data
    # Judge each environment at the end of its first episode. A goal that is met at the start is not counted.
    first_rows = REACH_STEPS * np.arange(len(target))
    last_rows = first_rows + run.done.reshape(len(target), -1).argmax(1)
    start, end = run.select_rows(first_rows), run.select_rows(last_rows)
    at_start = has_arrived(flatten_state(agent, start.obs, start.factors))
    at_end = has_arrived(flatten_state(agent, end.obs, end.factors))
    return {"reach_success": None if at_start.all() else at_end[~at_start].mean()}


# ---------------------------------------------------------------------------------------------
# Prediction error. A low error means little by itself: consecutive observations are often nearly
# equal, and some elements are unpredictable. So each error is compared with baselines, each of
# which lacks one thing that the model is supposed to have learned.


def predict_from_action(agent: Agent, reference: TransitionDataset, action: np.ndarray) -> np.ndarray:
    """The action-only baseline: average the next observations of the 16 nearest actions in `reference`.

    It can be strong, because a policy's action reveals the state in which it was chosen. A model that does
    no better may have learned nothing about what actions do.
    """
    # This is k-nearest-neighbor regression. Discrete actions repeat, so each distinct one is looked up once.
    distinct, inverse = agent.embed_action(action).unique(dim=0, return_inverse=True)
    distances = torch.cdist(distinct, agent.embed_action(reference.action))
    neighbors = distances.topk(min(16, len(reference.action)), largest=False).indices.numpy()
    outcomes = agent.preprocessor.get_newest_obs(reference.next_obs)
    return (sum(outcomes[column].astype(float) for column in neighbors.T) / neighbors.shape[1])[inverse.numpy()]


def compute_prediction_errors(
    agent: Agent, data: TransitionDataset, reference: TransitionDataset, obs_scale: np.ndarray
) -> dict[str, Any]:
    """Return the mean squared error (MSE) on s_{t+1} of the model and of three baselines."""
    target = agent.preprocessor.get_newest_obs(data.next_obs).astype(float)
    predictions = {
        "model": agent.predict(data.obs, data.action),
        "shuffled_actions": agent.predict(data.obs, np.roll(data.action, 1, axis=0)),  # does the model use a?
        "copy_state": agent.preprocessor.get_newest_obs(data.obs),  # does it predict any change?
        "state_blind": predict_from_action(agent, reference, data.action),  # does it use s?
    }
    # MSE = mean(((ŝ′ − s′) / obs_scale)²). On this scale, always predicting a vector's mean scores about 1.
    errors = {name: np.square((prediction - target) / obs_scale) for name, prediction in predictions.items()}
    results = {"": {name: error.mean() for name, error in errors.items()}}
    if agent.preprocessor.is_image:
        # Most pixels are static, which favors copying. So also score only the pixels that change.
        changed = target != predictions["copy_state"]
        results["_on_changes"] = {name: error[changed].sum() / max(changed.sum(), 1) for name, error in errors.items()}
    return results


def evaluate_predictions(agent: Agent, sample: EvaluationSet) -> dict[str, Any]:
    """Score the model on the actions that were taken, and on random ones, which reveal nothing about the state."""
    # The action-only baseline is fitted to the first half of `sample`, so everything is tested on the second.
    count, reference = limit_row_count(agent, 2000), sample.reference
    data = sample.data.select_rows(sample.sample_indices(count, half=1))
    results = {"prediction_error": compute_prediction_errors(agent, data, reference, sample.obs_scale)}
    if agent.settings.has_policy:
        # The action reaches the decoder at no cost in KL, so the decoder can learn to infer the state from the
        # policy's action without learning its effect. Such a model passes the test above and fails this one.
        data = collect_random_action_transitions(agent, sample, count)
        results["random_action_error"] = compute_prediction_errors(agent, data, reference, sample.obs_scale)
    elif agent.env:  # without a policy, the actions were random already
        results["random_action_error"] = results["prediction_error"]
    return {name + suffix: errors for name, parts in results.items() for suffix, errors in parts.items()}


def predict_open_loop(agent: Agent, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Feed each prediction back as the next input, with the real `actions` (T, B, ...). Return (T, B, ...).

    Errors compound from step to step, so this is a much harder test than one-step prediction.
    """
    predictions = []
    for action in actions:
        # ŝ_{t+1} = decoder(μ(ŝ_t) + a_map), starting from the real ŝ_0 = s_0
        predictions.append(agent.predict(obs, action))
        obs = agent.preprocessor.append_prediction(obs, predictions[-1])  # a frame stack drops its oldest frame
    return np.stack(predictions)


def evaluate_open_loop(agent: Agent, sample: EvaluationSet, examples: Examples) -> dict[str, Any]:
    """Measure how the MSE grows with the prediction horizon.

    The model is useful for as many steps as its error stays below the baselines'. Copying repeats the first
    observation, and the action-only baseline accumulates no error, because it never uses its own output.
    """
    rows = sample.sample_segments(HORIZON, limit_row_count(agent, 256, numbers=200_000))  # (T, B)
    start, actions = sample.data.obs[rows[0]], sample.data.action[rows]
    real = np.stack([agent.preprocessor.get_newest_obs(sample.data.next_obs[row]) for row in rows]).astype(float)
    predictions = {
        "model": predict_open_loop(agent, start, actions),
        "copy_state": agent.preprocessor.get_newest_obs(start),
        "state_blind": predict_from_action(agent, sample.reference, np.concatenate(actions)).reshape(real.shape),
    }
    examples["rollout"] = real[:, 0], predictions["model"][:, 0]
    errors = {name: np.square((x - real) / sample.obs_scale) for name, x in predictions.items()}
    return {"error_by_horizon": {name: error.reshape(len(rows), -1).mean(1) for name, error in errors.items()}}


# ---------------------------------------------------------------------------------------------
# Is the policy transparent? The decoder sees μ only through noise of size σ. The paper's policy reads
# μ and σ exactly, so it can depend on differences that are too small to appear in any prediction.


def make_ablated_policy(agent: Agent, sample: EvaluationSet, conditions: list[str]) -> Callable[..., np.ndarray]:
    """Return `act(obs, index)`, which applies `conditions[index[b]]` to row b, so that all run in one batch."""
    names, latent_names = np.array(conditions)[:, None], np.array([f"mu{i + 1}" for i in range(agent.n)])
    # Mean ablation replaces an input by its mean: one latent ("mu3"), every σ, or everything.
    ablate_mu = (names == latent_names) | (names == "all_frozen")  # (conditions, n)
    ablate_sigma = ablate_mu | (names == "sigma_frozen")
    # The mean is a typical input that carries no information. Zero could lie outside the training distribution.
    mean_mu, mean_sigma = sample.mu.mean(0), sample.sigma.mean(0)

    def act(obs: np.ndarray, index: np.ndarray) -> np.ndarray:
        mu, sigma = agent.encode(obs)
        # "z_for_mu" gives the policy what the decoder sees: z = μ + σ·ε
        mu = np.where((names == "z_for_mu")[index], mu + sigma * sample.rng.standard_normal(mu.shape), mu)
        mu, sigma = np.where(ablate_mu[index], mean_mu, mu), np.where(ablate_sigma[index], mean_sigma, sigma)
        action = agent.act_from(mu, sigma, sample=agent.preprocessor.stochastic_eval)
        if (is_sampled := (names[:, 0] == "sampled")[index]).any():
            action[is_sampled] = agent.act_from(mu[is_sampled], sigma[is_sampled], sample=True)
        return action

    return act


def evaluate_ablations(agent: Agent, sample: EvaluationSet, latents: list[int]) -> dict[str, Any]:
    """Ablate each input of the policy, and compare the returns of whole episodes from the same initial states.

    free           no ablation: the upper reference
    all_frozen     μ and σ fixed at their means, so the policy cannot see the state: the lower reference
    sigma_frozen   σ fixed at its mean; a loss means that the policy reads information from σ
    z_for_mu       z in place of μ; a loss means that it needs detail which the noise hides from the decoder
    muI            only latent I fixed, for each of `latents`; a loss means that it needs this latent
    """
    conditions, is_stochastic = ["free", "all_frozen"], agent.preprocessor.stochastic_eval
    # A sampled policy that reads z acts on z already and has no σ input, so there is nothing more to ablate.
    if not (is_stochastic and agent.settings.policy_reads == "z"):
        conditions += ["sigma_frozen", "z_for_mu"]
    # Some tasks need a stochastic policy, so also report the return with sampled actions.
    if not is_stochastic:
        conditions.append("sampled")
    act, episodes = make_ablated_policy(agent, sample, conditions), dict.fromkeys(conditions, np.empty(0))
    stopped_counts = np.zeros(len(conditions), int)  # episodes that were stopped before their end
    step_budget = 10_000 if agent.preprocessor.is_image else 150_000  # environment steps, over all conditions
    # Start with 10 episodes, and run more while the comparison is inconclusive and episodes are cheap.
    # An Atari game takes seconds, so it starts with 5 and stops at 10.
    for count in (5, 5) if agent.preprocessor.is_atari else (10, 40, 100, 150):
        offset = len(episodes["free"])
        returns, stopped, step_count = run_episodes(agent, act, len(conditions), sample.seed, count, offset)
        # Episode k has the same initial state under every condition, so its returns can be compared in pairs.
        # That removes the variance that is due to the initial state.
        episodes = {name: np.append(episodes[name], row) for name, row in zip(conditions, returns, strict=True)}
        stopped_counts, step_budget = stopped_counts + stopped.sum(1), step_budget - step_count
        if verdicts.is_conclusive(episodes) or (step_budget < 3 * step_count and len(episodes["free"]) >= 10):
            break
    audit: dict[str, Any] = {name: values.mean() for name, values in episodes.items()}
    audit |= {"episodes": episodes, "stopped_at_cap": dict(zip(conditions, stopped_counts, strict=True)), "frozen": {}}
    # Only differences of returns are meaningful, because adding a constant to each reward changes no policy:
    # kept_on_z = (R_z − R_ablated) / (R − R_ablated)
    # The ratio is undefined unless its denominator is significantly above 0.
    is_defined = "z_for_mu" in audit and verdicts.compare_with_ablated(episodes) > 0
    gain = audit["free"] - audit["all_frozen"]
    audit["kept_on_z"] = (audit["z_for_mu"] - audit["all_frozen"]) / gain if is_defined else None

    # Then ablate each latent alone. On images, that many episodes would take too long.
    if latents and not agent.preprocessor.is_image and not stopped_counts[0]:
        names = [f"mu{i + 1}" for i in latents]
        returns = run_episodes(agent, make_ablated_policy(agent, sample, names), len(names), sample.seed, 3)[0]
        audit["frozen"] = dict(zip(names, returns.mean(1), strict=True))
    results = {"return": audit["free"], "returns": episodes["free"], "episodes_stopped_at_cap": stopped_counts[0]}
    return results | {"action_mode": "sampled" if is_stochastic else "deterministic", "audit": audit}


# ---------------------------------------------------------------------------------------------
# Entry points


def run_experiments(agent: Agent, sample: EvaluationSet, training: TransitionDataset | None) -> Report:
    """Run every experiment that applies. `training` is the training split of an offline dataset, or None."""
    examples: Examples = {}  # the observations that the figures show
    results = {"env": agent.settings.env, "n": agent.n, "m": agent.m} | evaluate_traversals(agent, sample, examples)
    results |= evaluate_predictions(agent, sample)
    with ExitStack() as stack:
        # The simulator restores states exactly if it can. Otherwise it estimates average effects by regression.
        simulator = create_simulator(agent, sample, training, stack)
        effects = measure_action_effects(agent, sample, simulator)
        results |= evaluate_action_effects(agent, sample, effects) | evaluate_reach(agent, sample, effects)
        if isinstance(simulator, ReplaySimulator):  # fidelity needs the real effect in each single state
            results |= evaluate_fidelity(agent, simulator, effects)
    if agent.preprocessor.is_image:  # the page draws one state's real and predicted effect side by side
        examples["action_effects"] = effects.select_example(agent)
    if training:
        # A dataset can be regenerated under the same name, so record a hash of its contents too.
        results["data"] = {"name": training.name, "sha256": training.sha256, "evaluation_rows": len(sample.mu)}
    else:
        # Open-loop prediction needs consecutive steps, which a dataset need not have.
        results |= evaluate_open_loop(agent, sample, examples)
    if sample.data.factors is not None and len(sample.mu) >= 100:
        # The paper's Table 1: where the true factors are known, does each have a latent of its own?
        # DCI scores μ. Scoring z + a_map would credit the encoder with information from the action.
        results["dci"] = compute_dci(sample.mu, sample.data.factors.reshape(len(sample.mu), -1))
    if agent.settings.has_policy:
        results |= evaluate_ablations(agent, sample, list(examples["traversal"]))
    return Report(agent, sample, results, examples, predict_open_loop)


def traverse(
    agent: Agent | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    env: EnvSource | None = None,
    data: str | None = None,
    model: type[Agent] | str | None = None,
    show: bool = True,
) -> Report:
    """Evaluate an agent or a checkpoint. `report.results` has the metrics, and `out` gets the files.

    `seed` selects the episodes. `env`, `data` and `model` supply what a checkpoint cannot find by itself.
    In a notebook the figures are displayed, unless `show` is False.
    """
    checkpoint, agent = (None, agent) if isinstance(agent, Agent) else (agent, acbvae.load(agent, model))
    if agent.preprocessor.device.type != "cpu":
        agent = copy.deepcopy(agent).cpu()  # the caller's agent stays on its device
    # Metrics never use training data: a dataset has a held-out split, and an environment runs new episodes.
    training = sources.reopen_source(agent, env, data)
    held_out = sources.reopen_source(agent, env, data, held_out=True) if training else None
    # The directory is checked first, so that a failure to write cannot waste the evaluation.
    output_directory = OutputDirectory(out, "traverse", checkpoint, {"seed": seed}) if out else None
    with runtime.configure_torch(agent, seed):  # seeds torch, and restores the caller's generator afterwards
        report = run_experiments(agent, collect_evaluation_set(agent, held_out, seed), training)
    if output_directory:
        output_directory.publish(report.render_files(), report.results)
    if show:
        report.show()
    return report


def run_command(checkpoint: Path, out: Path | None = None, **flags: Any) -> None:
    """Run `traverse` for the command line, which always writes files and prints the three answers."""
    out = out or Path(f"{checkpoint.stem}_traverse")
    report = traverse(checkpoint, out, **flags)
    print(f"{report}\nWrote {len(report.figures)} figures and results.json. Open {out / 'index.html'}")


def main() -> None:
    parser = cli.create_checkpoint_parser(__doc__)
    parser.add_argument("--data", metavar="FILE.npz", help="the offline dataset, if it has moved since training")
    cli.run_script(run_command, parser)


if __name__ == "__main__":
    main()
