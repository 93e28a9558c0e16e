"""Turn traverse.py's metrics into verdicts. The thresholds are ours, and docs/traverse.md states them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from acbvae_kit.rendering.plots import format_number

Results = dict[str, Any]
Episodes = Mapping[str, Any]  # the returns under each ablation, paired by initial state
BASELINES = {
    "copy_state": "copying the current state",
    "state_blind": "predicting from the action alone",
    "shuffled_actions": "the model with shuffled actions",
}
PREDICTORS = {"model": "the model"} | BASELINES
ABLATIONS = {
    "free": "no ablation",
    "z_for_mu": "z in place of μ",
    "sigma_frozen": "σ fixed at its mean",
    "all_frozen": "μ and σ fixed at their means",
}
HIGH_FIDELITY, LOW_FIDELITY = 0.8, 0.5
HIGH_PIXEL_FIDELITY = 0.7  # a cosine over pixels drops even if an edge is less than one pixel off
MAX_GAIN_ERROR = 1.5  # a predicted effect may be this many times too large or too small
MIN_GAIN = 0.2  # a model has missed the effects if it predicts less than this fraction of each


class Answer(NamedTuple):
    """One of the three answers that open a report."""

    question: str
    verdict: str
    evidence: list[tuple[str, str]]  # (label, value); without a value, a heading or a remark


def select_errors(results: Results) -> dict[str, float]:
    """Return the errors under random actions if there are any. For images, those on the changing pixels."""
    key = "random_action_error" if "random_action_error" in results else "prediction_error"
    return results.get(f"{key}_on_changes") or results[key]


def judge_predictions(results: Results) -> str:
    """Return whether the predictions are accurate. The verdict starts with "Yes", "In part" or "No"."""
    errors, effects = select_errors(results), results["action_effects"]
    real, predicted = np.array(effects["real"]), np.array(effects["predicted"])
    gains = [gain for gain in effects["gain"] if gain is not None]
    # Without exact replay, only the mean effects can be compared.
    mean_cosine = (real * predicted).sum() / (np.linalg.norm(real) * np.linalg.norm(predicted) + 1e-30)
    fidelity = min((results[key] for key in ("fidelity", "sweep_fidelity") if key in results), default=mean_cosine)
    has_wrong_effects = fidelity < LOW_FIDELITY or not gains or max(gains) < MIN_GAIN
    # Unpredictable elements add the same error to every method, so accurate effects need no 5% margin.
    margin = 0.95 if has_wrong_effects else 1
    labels = [label for name, label in BASELINES.items() if not errors["model"] < margin * errors[name]]
    unbeaten = ", or than ".join(labels)
    if has_wrong_effects and unbeaten:
        return f"No. The model is no more accurate than {unbeaten}."
    if has_wrong_effects:
        return "No. The predicted effects of the actions do not match the real ones."
    faults = [f"the model is no more accurate than {unbeaten}"] if unbeaten else []
    is_image = "prediction_error_on_changes" in results
    if fidelity < (HIGH_PIXEL_FIDELITY if is_image else HIGH_FIDELITY):
        faults.append("the predicted effects of the actions only roughly match the real ones")
    gain = max(gains, key=lambda x: abs(np.log(max(x, 1e-9))))
    if not (is_image or 1 / MAX_GAIN_ERROR <= gain <= MAX_GAIN_ERROR):  # on pixels, mere blur lowers the gain
        faults.append(f"one action's predicted effect is {gain:z.2f} times the real one")
    if abs(predicted[~real.any(1)]).max(initial=0) > 0.5 * abs(real).max():
        faults.append("the model predicts an effect for an action that has none")
    overall = [results[key] for key in ("prediction_error", "random_action_error") if key in results]
    if not unbeaten and (ratio := max(x["model"] / max(x["copy_state"], 1e-12) for x in overall)) > 1:
        scope = "over the whole frame" if is_image else "on the policy's own actions"
        faults.append(f"{scope} the model's error is {ratio:.1f} times that of copying")
    if faults:
        return f"In part: {'; '.join(faults)}."
    checked = "match the real ones" if "fidelity" in results else "match the estimated ones on average"
    return f"Yes. The predicted effects of the actions {checked}, and the model beats all three baselines."


def compute_significant_sign(differences: np.ndarray) -> int:
    """Return the sign of the mean of paired `differences`, or 0 if it is within 2.5 standard errors of 0."""
    mean, error = differences.mean(), differences.std(ddof=1) / np.sqrt(len(differences))
    return int(np.sign(mean)) if abs(mean) > 2.5 * error + 1e-9 else 0


def compare_with_ablated(episodes: Episodes) -> int:
    """Return 1 if the policy's inputs raise its return, −1 if they make little difference, and 0 if that is unclear."""
    gain = np.subtract(episodes["free"], episodes["all_frozen"])
    if abs(gain).max() < 1e-9:  # a sparse reward can be missed by every one of a few episodes
        return -1 if len(gain) >= 50 or np.std(episodes["free"]) > 1e-9 else 0
    # A gain matters if it exceeds a tenth of the returns' standard deviation, which no reward offset changes.
    return compute_significant_sign(gain - 0.1 * np.std(episodes["free"]))


def compare_partial_ablations(episodes: Episodes) -> dict[str, int]:
    """Return 1 for an ablation that keeps over 3/4 of the gain in return, −1 for less, and 0 if that is unclear."""
    threshold = 0.75 * np.array(episodes["free"]) + 0.25 * np.array(episodes["all_frozen"])
    names = [name for name in ("z_for_mu", "sigma_frozen") if name in episodes]
    return {name: compute_significant_sign(episodes[name] - threshold) for name in names}


def is_conclusive(episodes: Episodes) -> bool:
    """Return whether the policy clearly gains nothing, clearly fails one ablation, or clearly passes all."""
    gain, signs = compare_with_ablated(episodes), compare_partial_ablations(episodes).values()
    return gain < 0 or (gain > 0 and (-1 in signs or 0 not in signs))


def judge_transparency(results: Results) -> str:
    """Return whether the policy depends only on what the decoder shows."""
    audit, spread = results["audit"], results["latents"].get("spread", [])
    episodes, kept = audit["episodes"], compare_partial_ablations(audit["episodes"])
    if compare_with_ablated(episodes) < 0:
        return "No verdict. The policy does about as well with its inputs ablated, so there is nothing to explain."
    if not is_conclusive(episodes):
        return f"Inconclusive. {len(episodes['free'])} episodes are too few to tell the ablations apart."
    # Single latents are ablated for fewer episodes, so they must lose more: half of the gain.
    threshold = (audit["free"] + audit["all_frozen"]) / 2
    needed = [int(name[2:]) for name, value in audit["frozen"].items() if value < threshold]
    ignored = ", ".join(f"μ{number}" for number in needed if spread[number - 1] < 0.1 * max(spread))
    inputs = [f"{ignored}, which the decoder nearly ignores"] if ignored else []
    inputs += ["σ, which no prediction shows"] if kept.get("sigma_frozen", 0) < 0 else []
    inputs += ["detail in μ that the noise hides from the decoder"] if kept.get("z_for_mu", 0) < 0 else []
    if inputs:
        return f"Not transparent. The policy needs {', and '.join(inputs)}."
    if not len(spread) or results["verdict"].startswith("No"):
        return "Not transparent. The policy uses the latents, but the decoder does not show what they represent."
    if not kept:
        return "Transparent by design, not by measurement. This policy reads only the z that the decoder sees."
    return "Transparent. The policy keeps most of its return when it reads the z that the decoder sees."


def answer_accuracy(results: Results, remark: str) -> Answer:
    labels = {"fidelity": "near the agent's own actions", "sweep_fidelity": "over the whole action range"}
    evidence = [(label, f"{results[key]:z.2f}") for key, label in labels.items() if key in results]
    if evidence:
        evidence.insert(0, ("Fidelity: cosine between an action's predicted and real effect (1 is perfect)", ""))
    target = "the pixels that change" if "prediction_error_on_changes" in results else "the next state"
    rows = "under random actions" if "random_action_error" in results else "on held-out rows"
    evidence += [(f"MSE of {target}, {rows} (lower is better)", "")]
    errors = select_errors(results)
    evidence += [(label, format_number(errors[name])) for name, label in PREDICTORS.items()]
    return Answer("Are the predictions accurate?", results["verdict"], evidence + ([(remark, "")] if remark else []))


def list_ablation_returns(audit: Results) -> dict[str, float]:
    """Return the mean return of each ablation by its label, and with sampled actions if that differs much."""
    returns = {label: audit[name] for name, label in ABLATIONS.items() if name in audit}
    difference = np.subtract(audit["episodes"].get("sampled", audit["episodes"]["free"]), audit["episodes"]["free"])
    gain = audit["free"] - audit["all_frozen"]
    if compute_significant_sign(difference) and abs(difference.mean()) > 0.25 * abs(gain):
        returns["no ablation, sampled actions"] = audit["sampled"]
    return returns


def answer_transparency(results: Results, remark: str) -> Answer:
    question, remarks = "Is the policy transparent?", [(remark, "")] if remark else []
    if not (audit := results.get("audit")):
        return Answer(question, "There is no policy to judge: this model was trained without one.", remarks)
    count, mode = len(results["returns"]), results["action_mode"]
    evidence = [(f"Mean return of {count} episodes with {mode} actions (higher is better)", "")]
    evidence += [(label, format_number(value)) for label, value in list_ablation_returns(audit).items()]
    if stopped_count := results["episodes_stopped_at_cap"]:
        evidence += [(f"{stopped_count} did not end, and were stopped at the cap on episode or stall length.", "")]
    return Answer(question, audit["verdict"], evidence + remarks)


def format_answers(answers: list[Answer]) -> list[str]:
    """Return the answers as lines for a terminal, with our symbols spelled in ASCII."""
    lines = []
    for question, verdict, evidence in answers:
        lines += [f"{question} {verdict}", *(f"    {label}: {x}" if x else f"  {label}" for label, x in evidence)]
    return [line.translate(str.maketrans({"μ": "mu", "σ": "sigma", "−": "-", "×": "x", "→": "->"})) for line in lines]
