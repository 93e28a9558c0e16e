"""Describe each latent and each action in words. Every sentence is derived from traverse.py's measurements."""

from typing import Any, NamedTuple

import numpy as np

from acbvae_kit.evaluation.action_effects import GRID_SIZE, reduce_channels
from acbvae_kit.rendering.plots import format_decimal, format_number
from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.report import verdicts
from acbvae_kit.report.verdicts import Answer, Results

ACTIVE_KL = 0.2  # nats; a latent with less KL carries almost no information
MIN_EFFECT = 0.05  # of an element's standard deviation or of an action
MIN_PIXEL_EFFECT = 0.1  # of the pixel range
MIN_CORRELATION = 0.8  # a mapped latent encodes a quantity if their correlation is at least this in magnitude
MAX_LISTED_ACTIONS = 8  # in the opening answer


class Description(NamedTuple):
    full: str  # the text on the latent's card
    has_effect: bool = True  # False if the decoded observation barely changes along the sweep


def get_factor_name(renderer: StateRenderer, j: int) -> str:
    return renderer.factor_names[j] if renderer.factor_names else f"factor {j + 1}"


def describe_elements(renderer: StateRenderer, spread: np.ndarray) -> Description:
    """For a vector: name the two largest entries of a latent's row of the heat map."""
    if not (indices := [j for j in np.argsort(-spread, kind="stable")[:2] if spread[j] >= MIN_EFFECT]):
        return Description("Changes almost nothing in the decoded observation.", False)
    first, names = indices[0], renderer.observation_names
    text = f"Changes {names[first]} most ({spread[first]:.2f})"
    text += "".join(f", then {names[j]} ({spread[j]:.2f})" for j in indices[1:]) + "."
    if renderer.robot and renderer.has_pose and first not in renderer.robot.pose_indices:
        text += f" The drawing shows only the pose, so {names[first]} is not visible in it."
    return Description(text)


def describe_position(weights: np.ndarray) -> str:
    """Return the ninth of the image that holds the centroid of `weights`, (H, W)."""
    centroid = (np.indices(weights.shape) + 0.5).reshape(2, -1) @ weights.ravel() / weights.sum()
    y, x = (3 * centroid / weights.shape).astype(int)
    return f"{('top', '', 'bottom')[y]} {('left', '', 'right')[x]}".strip() or "center"


def describe_motion(frames: np.ndarray) -> str:
    """Return the displacement of the brightness centroid along a sweep, (9, H, W), if it is large and monotonic."""
    # Subtract the static background, and the faint blur of an uncertain decoder.
    foreground = frames - frames.min(0)
    foreground = (foreground - 0.25 * foreground.max()).clip(min=0)
    totals = foreground.sum((1, 2))
    if totals.min() <= 0.3 * totals.max():  # something fades in or out
        return ""
    centroids = np.einsum("khw,dhw->kd", foreground, np.indices(frames.shape[1:])) / totals[:, None]  # (9, 2): y, x
    net, path = centroids[-1] - centroids[0], abs(np.diff(centroids, axis=0)).sum(0)
    directions = np.where(net > 0, ["down", "right"], ["up", "left"])
    return " and ".join(f"{abs(net[k]):.0f} px {directions[k]}" for k in (1, 0) if abs(net[k]) >= max(4, 0.8 * path[k]))


def describe_pixels(renderer: StateRenderer, swept: np.ndarray, i: int) -> Description:
    """For an image: say what moves or changes along the displayed sweep of latent `i`, and where."""
    agent, pixel_range = renderer.agent, renderer.agent.preprocessor.high - renderer.agent.preprocessor.low
    changed = reduce_channels(agent, np.ptp(swept, axis=0))[0] > MIN_PIXEL_EFFECT * pixel_range
    if changed.sum() < 5:
        return Description("Changes almost nothing in this decoded image.", False)
    # In the layered decoder, a latent's index determines which layer it can change.
    layer = "the agent sprite" if i < agent.m else "the object sprite" if i < agent.m + 2 else "the background"
    extent = f"{changed.sum():,} pixels, around the {describe_position(changed)}"
    if motion := describe_motion(reduce_channels(agent, swept)):
        return Description(f"Moves {layer if agent.layered_decoder else 'a bright region'} {motion} ({extent}).")
    return Description(f"Changes {layer if agent.layered_decoder else 'the decoded image'} ({extent}).")


def describe_factor(renderer: StateRenderer, dci: Results, i: int) -> str:
    """Name the true factor for which latent `i` is most important."""
    j = int(np.argmax(dci["importance"][i]))
    # Importances sum to 1 even if the forest predicts nothing, so its error must be low as well.
    if dci["importance"][i][j] < 0.2 or dci["informativeness"][j] > 0.5:
        return "Encodes no true factor clearly."
    return f"Encodes the factor “{get_factor_name(renderer, j)}” (DCI importance {dci['importance'][i][j]:.2f})."


def describe_latent(renderer: StateRenderer, results: Results, examples: dict[str, Any], i: int) -> Description:
    if renderer.agent.preprocessor.is_image:
        text, has_effect = describe_pixels(renderer, examples["traversal"][i], i)
    else:
        text, has_effect = describe_elements(renderer, examples["spread"][i].ravel())
    if "dci" in results:
        text = f"{describe_factor(renderer, results['dci'], i)} {text}"
    return Description(text, has_effect)


def describe_policy_response(renderer: StateRenderer, results: Results, examples: dict[str, Any], i: int) -> str:
    """Describe the action that changes most along the displayed sweep, which the card's bars show."""
    if "policy" not in examples:
        return ""
    j = int(np.ptp(examples["policy"][i], axis=0).argmax())
    response, text = examples["policy"][i][:, j], "In this state, the policy barely responds."
    if np.ptp(response) >= MIN_EFFECT:
        start, end = response[sorted([response.argmin(), response.argmax()])]
        change = f"{'rises' if end > start else 'falls'} from {format_decimal(start)} to {format_decimal(end)}"
        text = f"In this state, {renderer.action_names[j]} responds most: as the latent increases, it {change}."
    if (ablated := results["audit"]["frozen"].get(f"mu{i + 1}")) is not None:
        text += f" With this latent fixed at its mean, the return is {format_number(ablated)}."
    return text


def name_controlled_quantity(renderer: StateRenderer, effects: Results, i: int) -> str | None:
    """Return the name of the factor, observation element or image region that action `i` changes most."""
    index, size = effects["controls"][i], int(np.prod(renderer.agent.preprocessor.target_shape))
    if index is None:
        return None
    if index >= size:
        return get_factor_name(renderer, index - size)
    if renderer.agent.preprocessor.is_image:
        return f"pixels at the {describe_position(np.reshape(effects['real'][i], (GRID_SIZE, -1)))}"
    return renderer.observation_names[index]


def summarize_control(results: Results, actions: list[Results]) -> str:
    """Say what the actions control, whether their mapped latents encode it, and whether `reach` works."""
    is_estimate = results["action_effects"]["method"] == "regression"
    if not (names := list(dict.fromkeys(action["controls"] for action in actions if action["controls"]))):
        return "No action has a detectable effect on the next observation."
    text = f"The actions control {', '.join(names[:MAX_LISTED_ACTIONS])}"
    text += " and more" if len(names) > MAX_LISTED_ACTIONS else ""
    text += ", as estimated by regression." if is_estimate else "."
    if not results["mapped_latents"]:
        return f"{text} This model has no mapped latents."
    if correlations := [abs(action["correlation"]) for action in actions if action["correlation"] is not None]:
        count = sum(value >= MIN_CORRELATION for value in correlations)
        text += f" {count} of {len(correlations)} mapped latents encode the quantity that their action controls."
    if (success := results["reach_success"]) is None:
        return f"{text} Reaching could not be tested."
    outcome = "works" if success >= 0.75 else "is unreliable" if success >= 0.25 else "does not work"
    return f"{text} Reaching {outcome} here."


def answer_control(renderer: StateRenderer, results: Results, actions: list[Results]) -> Answer:
    has_correlation = bool(results["mapped_latents"]) and any(x["correlation"] is not None for x in actions)
    heading = "What each action changes most"
    evidence = [(f"{heading}, and its correlation with the mapped latent" if has_correlation else heading, "")]
    for i, action in enumerate(actions[:MAX_LISTED_ACTIONS]):
        label = renderer.latent_names[i] if results["mapped_latents"] else action["action"]
        value = f"{action['correlation']:z.2f}" if action["correlation"] is not None else "n/a"
        controls = action["controls"] or "nothing"
        evidence.append((f"{label} → {controls}", value) if has_correlation else (label, controls))
    if len(actions) > MAX_LISTED_ACTIONS:
        evidence.append((f"results.json lists all {len(actions)} actions.", ""))
    if own := results.get("own_joint"):
        evidence.append(("Sweeps that move their own joint most", f"{own['decoder']} (real: {own['simulator']})"))
    if results["reach_success"] is not None:
        evidence.append(("Goal states that reaching arrives at", f"{results['reach_success']:.0%}"))
    if dci := results.get("dci"):
        evidence.append(("Disentanglement: 1 if each latent encodes one factor", f"{dci['disentanglement']:.3f}"))
        evidence.append(("Completeness: 1 if each factor needs one latent", f"{dci['completeness']:.3f}"))
    verdict = summarize_control(results, actions)
    if not renderer.agent.decodes_from_latents:
        verdict += " There are no traversals: this model's prediction cannot be decoded from z alone."
    return Answer("What does each action control?", verdict, evidence)


def create_answers(renderer: StateRenderer, results: Results) -> list[Answer]:
    """Return the report's three answers, and add the verdicts, `mapped_latents` and `own_joint` to `results`."""
    effects = results["action_effects"]
    actions = [
        {"action": name, "controls": name_controlled_quantity(renderer, effects, i), "correlation": correlation}
        for i, (name, correlation) in enumerate(zip(renderer.action_names, effects["correlation"], strict=True))
    ]
    results |= {"mapped_latents": actions[: renderer.agent.num_mapped], "verdict": verdicts.judge_predictions(results)}
    joints = renderer.robot.action_elements if renderer.robot else []  # the observation indices of each action's joint
    if "simulator_spread" in results and any(joints) and results["mapped_latents"]:
        results["own_joint"] = {
            name: sum(int(np.argmax(row)) in indices for row, indices in zip(results[key], joints, strict=False))
            for name, key in (("decoder", "spread"), ("simulator", "simulator_spread"))
        }
    if "audit" in results:
        results["audit"]["verdict"] = verdicts.judge_transparency(results)
    accuracy = verdicts.answer_accuracy(results, renderer.noise_note)
    transparency = verdicts.answer_transparency(results, renderer.reward_note)
    return [answer_control(renderer, results, actions), accuracy, transparency]
