"""Steer a trained agent through its latents, without retraining.

    python govern.py ckpt.pt --sweep

writes videos, figures and results.json to ckpt_govern/.
"""

# There are two steering modes: clamping (the paper's) and reaching (ours, with --reach). Both take
# `clamp_values`, a vector of n numbers with a value for each latent, or NaN for an unclamped latent.
# A schedule has one such row for each time step.
#
#     clamping:  s_t ──► encoder ──► μ ──► replace entries ──► policy ──► a_t
#     reaching:  s_t ──► encoder ──► μ ──► (target − μ) / action_scale ──► a_t
#
# Neither changes a weight. The decoder takes no part in choosing the action: it only predicts the state
# that the values stand for, so that we can measure whether the real agent gets there.
#
# Shapes: B observations in a batch, T time steps, n latents, m elements in an action.

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import acbvae
from acbvae import Agent
from acbvae_kit import cli, runtime
from acbvae_kit.data import sources
from acbvae_kit.data.output_directory import OutputDirectory
from acbvae_kit.errors import UserError
from acbvae_kit.evaluation.evaluation_set import collect_evaluation_set
from acbvae_kit.evaluation.rollouts import PolicyFunction, evaluate_policies, record_rollout
from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.steering import schedules, videos
from acbvae_kit.steering.goals import GOALS
from acbvae_kit.steering.search import find_schedule
from acbvae_kit.steering.videos import SteeredEpisode

SWEEP_STEPS = 40  # time steps recorded for each value of a sweep
MAX_SWEPT_LATENTS = 18  # each swept latent costs five episodes and two files
MAX_VIDEO_STEPS = 160  # videos show the start of an episode; returns are measured on whole episodes

# ---------------------------------------------------------------------------------------------
# Steering


def clamp_latents(mu: np.ndarray, clamp_values: np.ndarray) -> np.ndarray:
    """Return `mu` with entries replaced where `clamp_values` is not NaN.

    The other entries still come from the encoder at every step, so the policy keeps its feedback on them.
    """
    return np.where(np.isnan(clamp_values), mu, clamp_values)  # (B, n)


def select_steered_action(agent: Agent, reach: bool, obs: np.ndarray, clamp_values: np.ndarray) -> np.ndarray:
    """Return the steered actions for a batch of observations.

    `reach` selects the mode. `clamp_values` is (n,), or (B, n) for different values in each row.
    If every value is NaN, both modes return the unsteered agent's action.
    """
    # Atari policies are evaluated with sampled actions, because a deterministic one can loop forever.
    sample = agent.preprocessor.stochastic_eval
    if reach:
        # Reaching: treat the values as targets, and solve μ + a_map = target for the action.
        # The real state then follows the prediction, but only mapped latents have an action.
        return agent.reach(obs, clamp_values[..., : agent.m], sample)
    # Clamping: a ~ π(a | [μ̃, σ]), where μ̃ is μ with the clamped entries replaced.
    # The policy receives a false state estimate and responds to it as it was trained to. No loss ties
    # that response to the decoder's prediction: if μ̃ encodes a raised leg, the policy may lower it.
    # A clamped latent is also open loop: the policy cannot observe the effect of its response, so it persists.
    mu, sigma = agent.encode(obs)  # (B, n) each
    return agent.act_from(clamp_latents(mu, clamp_values), sigma, sample)


def make_steered_policy(agent: Agent, schedule: np.ndarray, reach: bool = False) -> PolicyFunction:
    """Return a policy that consumes one row of `schedule` per call, and is unsteered after the last row.

    `schedule` is (T, n), or (T, B, n) to give each parallel environment its own schedule.
    The policy is stateful and does not restart when an episode ends, so create a new one for each rollout.
    """
    rows, unclamped = iter(schedule), np.full(agent.n, np.nan)
    return lambda obs: select_steered_action(agent, reach, obs, next(rows, unclamped))


def predict_steered_state(agent: Agent, obs: np.ndarray, clamp_values: np.ndarray) -> np.ndarray:
    """Return the next observation that the decoder predicts when its input is set to `clamp_values`.

    This is the frame of a latent traversal by which a user chooses a value, and it is the same in both
    modes. Reaching tries to make it come true; clamping has no such guarantee.
    """
    mu, sigma = agent.encode(obs)
    # Start from the unsteered action: the policy's deterministic one, or a neutral one without a policy.
    policy_action = agent.act_from(mu, sigma) if agent.settings.has_policy else None
    action = agent.action_codec.find_nearest(np.full((len(mu), agent.m), np.nan), policy_action)
    # The decoder reads μᵢ + aᵢ. For that sum to equal the clamped value, a clamped latent's aᵢ must be 0.
    # In a baseline without the action map there is no such sum, so its action stays as it is.
    is_clamped = ~np.isnan(clamp_values[..., : agent.m]) & (agent.num_mapped > 0)
    a = np.where(is_clamped, 0, agent.action_codec.to_vector(action).numpy())  # (B, m)
    # ŝ_{t+1} = decoder(μ̃ + a_map)
    return agent.decode(clamp_latents(mu, clamp_values), a)


# ---------------------------------------------------------------------------------------------
# Measuring whether the real state follows the prediction


def record_episode(
    renderer: StateRenderer, schedule: np.ndarray, reach: bool, length: int, seed: int
) -> SteeredEpisode:
    """Record up to `length` steps of one steered episode, with the decoder's prediction for each step.

    Every prediction is one step ahead from the real observation, so prediction errors do not accumulate.
    The recording stops early if the episode ends, for example because the steered robot falls.
    """
    agent = renderer.agent
    # The same seed gives the same initial state and action noise, so episodes differ only by their schedule.
    with runtime.use_seed(seed):
        policy = make_steered_policy(agent, schedule, reach)
        recording = record_rollout(agent, policy, 1, length, seed, renderer.render_frame).get_first_episode()
    clamp_values = schedules.pad_schedule(schedule, len(recording.frames))  # (T, n)
    return SteeredEpisode(recording, predict_steered_state(agent, recording.data.obs, clamp_values))


def estimate_obs_scale(agent: Agent, seed: int) -> np.ndarray:
    """Return the standard deviation of each observation element, or 1 for images, whose pixels share a unit.

    Dividing by it makes errors comparable across elements: otherwise joint velocities would dominate angles.
    """
    if agent.preprocessor.is_image:
        return np.ones(())
    return collect_evaluation_set(agent, None, seed, brief=True).obs_scale


def compute_agreement(
    agent: Agent, schedule: np.ndarray, steered: SteeredEpisode, unsteered: SteeredEpisode, obs_scale: np.ndarray
) -> float | None:
    """Return the fraction of the error between predicted and real observations that steering removes.

    It is 1 if the real observations equal the steered predictions, 0 if they are no closer than those of
    `unsteered` (an episode from the same initial state), and negative if they are farther.
    It is None if the schedule changes no prediction. Like the coefficient of determination R², it has the
    form 1 − error / baseline error, so it has no unit and no lower bound.
    """
    length = min(len(steered.predictions), len(unsteered.predictions))
    clamp_values = schedules.pad_schedule(schedule, length)
    # Score only the steps at which a latent is clamped and both episodes have a true next observation.
    is_valid = steered.recording.data.valid[:length] & unsteered.recording.data.valid[:length]
    t = np.flatnonzero(~np.isnan(clamp_values).all(1) & is_valid)
    if len(t) == 0:
        return None
    # A raw prediction error has no natural scale, so we compare it with that of a baseline.
    # The baseline: apply the schedule to the predictions in the unsteered episode, but not to its actions.
    baseline = predict_steered_state(agent, unsteered.recording.data.obs[t], clamp_values[t])
    # wⱼ = the largest squared change that clamping makes to predicted element j, in either episode.
    # Without this weight, elements that the schedule does not affect would dominate the error.
    unclamped = predict_steered_state(agent, steered.recording.data.obs[t], np.full(agent.n, np.nan))
    changes = [np.subtract(baseline, unsteered.predictions[t], dtype=float)]
    changes.append(np.subtract(steered.predictions[t], unclamped, dtype=float))
    weight = np.square(np.concatenate(changes) / obs_scale).max(0)

    def compute_error(predictions: np.ndarray, episode: SteeredEpisode) -> float:
        # MSE_w = mean over steps and elements of wⱼ·(ŝⱼ − sⱼ)², in units of `obs_scale`
        real = agent.preprocessor.get_newest_obs(episode.recording.data.next_obs[t])
        return float((weight * np.square(np.subtract(predictions, real, dtype=float) / obs_scale)).mean())

    # agreement = 1 − MSE_w(steered) / MSE_w(baseline)
    baseline_error = compute_error(baseline, unsteered)
    return 1 - compute_error(steered.predictions[t], steered) / baseline_error if baseline_error else None


# ---------------------------------------------------------------------------------------------
# The experiments. Each returns its entries of results.json, and its videos and figures by file name.

ExperimentOutput = tuple[dict[str, Any], dict[str, bytes]]


def sweep_latents(renderer: StateRenderer, reach: bool, seed: int) -> ExperimentOutput:
    """Reproduce the paper's Fig. 8: set each mapped latent to five values in turn, and record the behavior.

    The other mapped latents are set to 0, the prior's mean, so that only the swept one differs between
    episodes. The unmapped latents stay unclamped. Unlike a traversal, which only decodes, a sweep runs
    the environment, and therefore shows what the agent really does.
    """
    agent, results = renderer.agent, {}
    figures: dict[str, bytes] = {}
    obs_scale, values = estimate_obs_scale(agent, seed), np.linspace(-1, 1, 5) * schedules.get_value_limit(reach)
    # An empty schedule clamps nothing. This episode is the baseline of every agreement score.
    unsteered = record_episode(renderer, np.empty((0, agent.n)), reach, SWEEP_STEPS, seed)
    for i in range(min(agent.m, MAX_SWEPT_LATENTS)):
        sweep = np.full((len(values), SWEEP_STEPS, agent.n), np.nan)  # one constant schedule for each value
        sweep[:, :, : agent.m] = 0
        sweep[:, :, i] = values[:, None]
        episodes = [record_episode(renderer, schedule, reach, SWEEP_STEPS, seed) for schedule in sweep]
        rows = [
            {"agreement": compute_agreement(agent, schedule, episode, unsteered, obs_scale)}
            | videos.summarize_episode(renderer, episode, SWEEP_STEPS)
            for schedule, episode in zip(sweep, episodes, strict=True)
        ]
        # Transpose the rows, so that each metric is a list with one entry per value.
        results[f"mu{i + 1}"] = {"values": values} | {key: [row[key] for row in rows] for key in rows[0]}
        figures |= videos.render_sweep(renderer, i, values, episodes)
    return {"sweep": results}, figures | {"sweep_actions.png": videos.plot_sweep_actions(renderer, results)}


def evaluate_schedule(renderer: StateRenderer, schedule: np.ndarray, reach: bool, seed: int) -> ExperimentOutput:
    """Compare the agent under `schedule` with the unsteered agent, from the same initial states.

    In results.json, the key "governed" is the steered agent and "free" is the unsteered one.
    """
    agent, cases = renderer.agent, {"free": schedule[:0], "governed": schedule}
    # Record one episode of each, and continue past the schedule's end to show how the agent recovers.
    length = min(len(schedule) + 40, MAX_VIDEO_STEPS)
    episodes = {name: record_episode(renderer, rows, reach, length, seed) for name, rows in cases.items()}
    unsteered, steered = episodes.values()
    results = {name: videos.summarize_episode(renderer, episode, len(schedule)) for name, episode in episodes.items()}
    obs_scale = estimate_obs_scale(agent, seed)
    results["governed"]["agreement"] = compute_agreement(agent, schedule, steered, unsteered, obs_scale)
    # One episode's return is noisy, so the return is a mean over several whole episodes. Both agents start
    # from the same states, which removes that source of variance from their difference. An Atari game
    # costs seconds of emulation, so Atari gets fewer episodes.
    policies = {name: make_steered_policy(agent, rows, reach) for name, rows in cases.items()}
    returns, capped = evaluate_policies(agent, policies, seed, 5 if agent.preprocessor.is_atari else 10)
    for name, metrics in results.items():
        metrics |= {"return": returns[name].mean(), "returns": returns[name], "episodes_stopped_at_cap": capped[name]}
    return results, videos.render_comparison(renderer, unsteered, steered, len(schedule))


# ---------------------------------------------------------------------------------------------
# The command


def run_command(checkpoint: Path, seed: int = 0, reach: bool = False, out: Path | None = None, **flags: Any) -> None:
    """Load `checkpoint`, run one experiment, and write its results to the directory `out`.

    `flags` holds only the options that the user typed, and exactly one of them selects the experiment:
    sweep, set, schedule, search or live. `seed` determines the initial states and all sampling.
    """
    if {"using", "rounds"} & set(flags) and "search" not in flags:
        raise UserError("--using and --rounds are options of --search. Add --search GOAL, or remove them.")
    if flags.get("rounds") == 0:
        raise UserError("--rounds must be at least 1.")
    agent = acbvae.load(checkpoint, flags.pop("model", None))
    if agent.settings.data:
        raise UserError(f"{checkpoint} was trained on an offline dataset, so it has no environment to steer in.")
    # A checkpoint stores only the environment's id. Recreate it, and check that it still matches the agent.
    sources.reopen_source(agent, flags.pop("env", None))

    # Clamping acts through the policy, so a model without a policy always reaches.
    schedule, reach = None, reach or not agent.settings.has_policy
    if "set" in flags:
        # --set is a constant schedule that lasts for the whole episode.
        schedule = schedules.parse_assignments(flags["set"], agent.n)
    elif "schedule" in flags:
        # The same numbers mean different things in the two modes, so a file can record its own.
        schedule, reach = schedules.load_schedule(flags["schedule"], agent, reach)
    # Reaching needs an action for every target, so it applies only to mapped latents.
    schedules.check_steerable(agent, reach, schedule)

    # The renderer draws real and predicted observations in the same style, so that they can be compared.
    renderer = StateRenderer(agent)
    with runtime.configure_torch(agent, seed):
        if "live" in flags:
            # Imported here because only the window needs pyplot and a display.
            from acbvae_kit.steering.live import show_window

            act, predict = partial(select_steered_action, agent, reach), partial(predict_steered_state, agent)
            return show_window(renderer, act, predict, reach, seed)
        # Check the output directory first, so that a failure to write cannot waste a long search.
        inputs = flags | {"reach": reach, "seed": seed}
        directory = OutputDirectory(out or f"{checkpoint.stem}_govern", "govern", checkpoint, inputs)
        search_results: dict[str, Any] = {}
        if "search" in flags:
            # The schedule of the paper's Fig. 9 was found by hand. We use the cross-entropy method,
            # which needs no gradient of the environment: it samples schedules, and refits to the best ones.
            make_policy = partial(make_steered_policy, agent, reach=reach)
            schedule, search_results = find_schedule(agent, make_policy, directory, seed, reach, flags)
        # Every option except --sweep has now produced a schedule.
        if schedule is None:
            results, figures = sweep_latents(renderer, reach, seed)
        else:
            results, figures = evaluate_schedule(renderer, schedule, reach, seed)
    directory.publish(figures, search_results | results)
    print(videos.format_summary(renderer, results, directory.path))


def main() -> None:
    """Parse the command line. Each option becomes a keyword argument of `run_command`."""
    parser = cli.create_checkpoint_parser(__doc__)
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--sweep", action="store_true", help="set each mapped latent to five values in turn")
    group.add_argument("--set", nargs="+", action="extend", metavar="muI=X", help="constant values: mu1=3 mu2=-5")
    group.add_argument("--schedule", type=Path, metavar="FILE.json", help="run a schedule file")
    group.add_argument("--search", choices=list(GOALS), help="find and save a schedule for a goal")
    group.add_argument("--live", action="store_true", help="open a window with a slider for each latent")
    parser.add_argument("--reach", action="store_true", help="treat the values as targets instead of clamping them")
    parser.add_argument("--using", nargs="+", metavar="muI", help="latents for --search; default: the mapped ones")
    parser.add_argument("--rounds", type=cli.parse_count, metavar="N", help="number of iterations of --search")
    cli.run_script(run_command, parser)


if __name__ == "__main__":
    main()
