"""Learning curves, of one run or of several groups of runs."""

import textwrap
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from acbvae_kit.data.logs import Log, compute_mean_and_std
from acbvae_kit.rendering.plots import LINE_STYLES, MAPPED_COLOR, STYLE, UNMAPPED_COLOR, create_subplots


def plot_band(axes: Any, mean: Log, std: Log, name: str, **style: Any) -> None:
    """Plot one column of a log, with a band of ± one standard deviation over seeds."""
    axes.plot(mean["step"], mean[name], linewidth=1.2, **style)
    low, high = mean[name] - std[name], mean[name] + std[name]
    axes.fill_between(mean["step"], low, high, color=style["color"], alpha=0.2, linewidth=0)


def plot_returns(axes: Any, mean: Log, std: Log, **style: Any) -> None:
    """Plot the return. Where the log has an estimate, that is a dotted line, and each new measurement is a marker."""
    returns, has_estimate = mean["return"], np.isfinite(mean.get("return_estimate", np.nan * mean["return"]))
    if np.isfinite(returns).any() and not np.isfinite(returns[has_estimate]).any():
        has_estimate[:] = False  # the first episodes ended early, so those estimates assumed too long an episode
    plot_band(axes, mean | {"return": np.where(has_estimate, np.nan, returns)}, std, "return", **style)
    if has_estimate.any():
        plot_band(axes, mean, std, "return_estimate", color=style["color"], linestyle=":")
        is_new = has_estimate & (np.diff(returns, prepend=np.nan) != 0)
        axes.plot(mean["step"][is_new], returns[is_new], "o", markersize=3.5, color=style["color"])
        handles = [Line2D([], [], color="k", marker="o", markersize=3.5), Line2D([], [], color="k", linestyle=":")]
        axes.legend(handles, ["finished episodes", "estimate from recent rewards"], frameon=False, fontsize=8)
    axes.set_title("Training return")


@matplotlib.rc_context(STYLE)
def plot_training_curves(log: Log, num_mapped: int, has_policy: bool) -> bytes:
    figure, axes = create_subplots(1, 2 + has_policy, 8 + 4 * has_policy, 3.6)
    if has_policy:
        plot_returns(axes[0], *compute_mean_and_std([log]), color="black")
    axes[-2].plot(log["step"], log["reconstruction"], color="black")
    axes[-2].set_title("Reconstruction loss")
    kl = np.array([column for name, column in log.items() if name[:2] == "kl" and name[2:].isdecimal()])
    for i, nats in enumerate(kl):
        label = {num_mapped: "unmapped", 0: "mapped" if num_mapped else "unmapped"}.get(i)
        axes[-1].plot(log["step"], nats, color=MAPPED_COLOR if i < num_mapped else UNMAPPED_COLOR, lw=1, label=label)
        would_overlap = (abs(kl[:, -1] - nats[-1]) < 0.025 * np.ptp(kl)).sum() > 1
        if nats[-1] > 0.1 * kl[:, -1].max() and not would_overlap:
            axes[-1].annotate(f" μ{i + 1}", (log["step"][-1], nats[-1]), va="center", fontsize=8)
    axes[-1].set_title("KL of each latent (nats)")
    axes[-1].legend(frameon=False)
    return encode_curves(figure, "png")


@matplotlib.rc_context(STYLE)
def plot_comparison(groups: Mapping[str, tuple[Log, Log]], file_format: str) -> bytes:
    """Plot each group's mean and standard deviation. The return is omitted if no run has rewards."""
    has_rewards = any(
        np.nan_to_num(m.get(k, 0)).any() for m, _ in groups.values() for k in ("return", "return_estimate")
    )
    labels = [textwrap.fill(label, 36, max_lines=4) for label in groups]
    height = max(3.6, 0.21 * sum(label.count("\n") + 1.3 for label in labels) + 0.5)  # enough for the legend
    figure, axes = create_subplots(1, 2 + has_rewards, 9.4 + 3.6 * has_rewards, height, sharex=True)
    for (mean, std), color, linestyle in zip(groups.values(), *LINE_STYLES.values(), strict=False):
        if has_rewards:
            plot_returns(axes[0], mean, std, color=color, linestyle=linestyle)
        plot_band(axes[-2], mean, std, "reconstruction", color=color, linestyle=linestyle)
        plot_band(axes[-1], mean, std, "kl", color=color, linestyle=linestyle)
    axes[-2].set_title("Reconstruction loss")
    axes[-1].set_title("KL, summed over latents (nats)")
    title = "bands: ± 1 standard deviation" * any(np.isfinite(std["step"]).any() for _, std in groups.values())
    figure.legend(axes[-1].lines, labels, loc="outside right center", frameon=False, title=title, title_fontsize=8)
    return encode_curves(figure, file_format)


def encode_curves(figure: Figure, file_format: str) -> bytes:
    for axes in figure.axes:
        axes.set_xlabel("environment steps")
        axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k")
    figure.savefig(file := BytesIO(), format=file_format, dpi=100)
    return file.getvalue()
