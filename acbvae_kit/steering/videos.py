"""The videos, figures and printed summary of govern.py. Each compares predicted observations with real ones."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acbvae_kit.evaluation.rollouts import Recording
from acbvae_kit.rendering import images, plots
from acbvae_kit.rendering.state_renderer import StateRenderer

TORSO_TEMPLATE = "  During the schedule: speed {speed:.2f} m/s, height {height:.2f} m, pitch {pitch:.2f} rad"
Frames = list[np.ndarray]  # the RGB images of a video


class SteeredEpisode(NamedTuple):
    recording: Recording  # the start of one episode
    predictions: np.ndarray  # row t is the observation predicted, before step t, for after it


def summarize_episode(renderer: StateRenderer, episode: SteeredEpisode, step_count: int) -> dict[str, Any]:
    """Return the mean action, the total reward and a robot's mean torso motion over the first `step_count` steps."""
    recording, robot = episode.recording, renderer.robot
    torso = robot.measure_torso(*np.split(recording.physics[:step_count], [robot.model.nq], axis=1)) if robot else {}
    actions = renderer.agent.action_codec.to_vector(recording.data.action).numpy()
    return {"mean_action": actions.mean(0), "reward": recording.reward.sum(), **torso}


def pad_video(video: Frames, length: int) -> Frames:
    """Extend the video of an episode that ended early to `length` frames, with its last frame faded."""
    return video + [video[-1] // 3 + 170] * (length - len(video))


def render_real(renderer: StateRenderer, episode: SteeredEpisode, length: int) -> Frames:
    """Render real observations in the style of predicted ones, for which env.render() is not available."""
    obs, frames = episode.recording.data.obs, episode.recording.frames
    return pad_video([*map(renderer.render_state, obs)] if renderer.env_can_render else frames, length)


def render_predicted(renderer: StateRenderer, episode: SteeredEpisode, length: int) -> Frames:
    """Real frame t shows the state before step t, so predicted frame t shows the prediction of step t − 1."""
    return pad_video([*map(renderer.render_state, [episode.predictions[0], *episode.predictions[:-1]])], length)


def render_sweep(renderer: StateRenderer, i: int, values: np.ndarray, episodes: list[SteeredEpisode]) -> dict:
    """Return the figure and the video for latent `i`, with one episode for each of `values`."""
    length, titles = max(len(episode.predictions) for episode in episodes), [f"μ{i + 1} = {x:g}" for x in values]
    predicted = [render_predicted(renderer, episode, length) for episode in episodes]
    real = [render_real(renderer, episode, length) for episode in episodes]
    rows = [video for pair in zip(predicted, real, strict=True) for video in pair]
    row_names = [f"{title}: {kind}" for title in titles for kind in ("predicted", "real")]
    captions = [[f"{kind}, {title}" for title in titles] for kind in ("predicted", "real")]
    return {
        f"sweep_mu{i + 1}.png": plots.plot_video_frames(rows, row_names, f"Steering {renderer.latent_names[i]}", 8),
        f"sweep_mu{i + 1}.gif": images.create_video_grid([predicted, real], captions, renderer.fps).encode(),
    }


def plot_sweep_actions(renderer: StateRenderer, results: dict[str, Any]) -> bytes:
    charts = {renderer.latent_names[i]: np.array(sweep["mean_action"]) for i, sweep in enumerate(results.values())}
    labels = ("value of μ", "mean torque" if renderer.robot else "mean action")
    return plots.plot_lines(results["mu1"]["values"], charts, renderer.action_names, labels, renderer.agent.num_mapped)


def render_comparison(renderer: StateRenderer, unsteered: SteeredEpisode, steered: SteeredEpisode, steps: int) -> dict:
    """Return the videos and figures for a schedule that lasts for `steps` steps."""
    agent, episodes = renderer.agent, {"unsteered": unsteered, "steered": steered}
    length = max(len(unsteered.predictions), len(steered.predictions))
    frames = [pad_video(episode.recording.frames, length) for episode in episodes.values()]
    baseline, real = (render_real(renderer, episode, length) for episode in episodes.values())
    predicted = render_predicted(renderer, steered, length)
    rows = {"unsteered": baseline, "steered: predicted": predicted, "steered: real": real}
    actions = {name: np.full((length, agent.m), np.nan) for name in episodes}
    for name, episode in episodes.items():
        actions[name][: len(episode.predictions)] = agent.action_codec.to_vector(episode.recording.data.action).numpy()
    shown = steps + 10 if agent.settings.has_policy else 12  # without a policy, the state rests once it has arrived
    return {
        "governed.gif": images.create_video_grid([frames[1:]], [[""]], renderer.fps).encode(),
        "promise.gif": images.create_video_grid([[predicted, real]], [["predicted", "real"]], renderer.fps).encode(),
        "compare.gif": images.create_video_grid([frames], [[*episodes]], renderer.fps).encode(),
        "compare.png": plots.plot_video_frames([video[:shown] for video in rows.values()], [*rows], "", 12),
        "actions.png": plots.plot_lines(np.arange(length), actions, renderer.action_names, ("step", "action")),
    }


def format_summary(renderer: StateRenderer, results: dict[str, Any], directory: Path) -> str:
    legend = "1: the real observations match the steered predictions; 0: no closer than without steering"
    footer = f"Wrote videos, figures and results.json to {directory}. Start with"
    if "sweep" in results:
        lines = [f"Agreement at each value ({legend}):"]
        for name, sweep in zip(renderer.latent_names, results["sweep"].values(), strict=False):
            pairs = zip(sweep["values"], sweep["agreement"], strict=True)
            lines.append(f"  {name}: " + ", ".join(f"{x:.2f} at {value:g}" for value, x in pairs if x is not None))
        return "\n".join([*lines, f"{footer} sweep_mu1.gif"])
    lines = []
    for name, metrics in (("unsteered", results["free"]), ("steered", results["governed"])):
        if renderer.agent.settings.has_policy:
            lines.append(f"Return, {name}: {metrics['return']:,.1f}, the mean of {len(metrics['returns'])} episodes.")
        if capped_count := metrics["episodes_stopped_at_cap"]:
            lines.append(f"  {capped_count} {name} episodes did not end, and were stopped early.")
        if "speed" in metrics:
            lines.append(TORSO_TEMPLATE.format(**metrics))
    if (agreement := results["governed"]["agreement"]) is not None:
        lines.append(f"Agreement {agreement:.2f} ({legend}).")
    return "\n".join([*lines, f"{footer} promise.gif"])
