"""Each claim of the paper, with its tests, and its verdict in the paper's set-up and at our defaults."""

from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.result_store import Metric, Result, Summary, get_value, read_results

CHEETAH, COLOR = "HalfCheetah-v4", "DSpritesColor-v0"
ROBOTS = (CHEETAH, "Hopper-v4", "Walker2d-v4", "Swimmer-v4")
GAMES = ("Breakout", "Seaquest", "SpaceInvaders")
FACTORS = ("vertical", "horizontal", "rotation", "scale")
# For each --model: its name, and the published disentanglement and completeness.
TABLE_1 = {
    "vae-same": ("VAE", "0.191", "0.217"),
    "beta-vae-same": ("β-VAE", "0.813", "0.741"),
    "concat": ("Concatenation", "", ""),
    "ac-vae": ("AC-VAE", "0.798", "0.754"),
    "ac-beta-vae": ("AC-β-VAE", "0.865", "0.766"),
}
ROTATION_READINGS: dict[str, dict[str, Any]] = {
    "wide": {"hidden": 512, "lr": 5e-4, "capacity": 50},
    "capacity50": {"capacity": 50},
    "long-step": {"env": "experiments.problems:DSpritesColorLongStep-v0"},
}
# A run below this return has not learned its task, so it tests nothing. Random actions score about 1 and −280.
LEARNED_RETURN = {"Breakout": 10, CHEETAH: 1000}


class Finding(NamedTuple):
    evidence: str
    tests: list[bool]  # empty if the claim was not tested

    @property
    def verdict(self) -> str:
        if not self.tests or "n/a" in self.evidence:
            return "not tested"
        return "reproduced" if all(self.tests) else "partly" if any(self.tests) else "not reproduced"


def compute_error_ratio(key: str, baseline: str, horizon: int = 0) -> Metric:
    """Return the metric "the model's error over a baseline's", one step ahead or at `horizon` steps."""
    suffix = f".{horizon - 1}" if horizon else ""

    def compute_ratio(result: Result) -> float | None:
        model_error, baseline_error = (get_value(result, f"{key}.{name}{suffix}") for name in ("model", baseline))
        return None if model_error is None or baseline_error is None else model_error / baseline_error

    return compute_ratio


def get_mapped_shift(result: Result) -> float:
    return max(result["moved"][: result["m"]])


def get_unmapped_shift(result: Result) -> float:
    return max(result["moved"][result["m"] :])


def summarize_disentanglement(model: str) -> Summary:
    return Summary(f"{COLOR}-paper-{model}", "dci.disentanglement")


def check_action_map(name: str) -> Finding:
    score = Summary(name, "dci.disentanglement")
    vae, beta_vae, concat = map(summarize_disentanglement, ("vae-same", "beta-vae-same", "concat"))
    if "paper" not in name:
        return Finding(
            f"disentanglement is {score}. That relies on our alignment loss, so it does not test the claim", []
        )
    evidence = f"disentanglement is {score}; the VAE has {vae}, the β-VAE {beta_vae} and concatenation {concat}"
    return Finding(evidence, [score.median > baseline.high for baseline in (vae, beta_vae, concat)])


def check_high_beta(name: str) -> Finding:
    if "paper" not in name:
        return Finding("there is no run with β = 1 to compare with", [])
    scores = [
        [Summary(run, f"dci.{key}") for run in (name, f"{COLOR}-paper-ac-vae")]
        for key in ("disentanglement", "completeness")
    ]
    evidence = "disentanglement is {} against {} at β = 1, and completeness {} against {}".format(
        *scores[0], *scores[1]
    )
    return Finding(evidence, [high_beta.median > low_beta.high for high_beta, low_beta in scores])


def check_factor(*indices: int) -> Callable[[str], Finding]:
    def check(name: str) -> Finding:
        correlations = {FACTORS[i]: Summary(name, f"dci.correlation.{i}.{i}") for i in indices}
        evidence = " and ".join(f"{value} for {factor}" for factor, value in correlations.items())
        return Finding(f"the correlation is {evidence}", [value.median > 0.9 for value in correlations.values()])

    return check


def check_rotation(name: str) -> Finding:
    """The paper leaves settings open, so the claim fails only if it fails under every reading."""
    finding = check_factor(2)(name)
    if "paper" not in name or all(finding.tests):
        return finding
    readings = [Summary(f"{COLOR}-paper-{suffix}", "dci.correlation.2.2") for suffix in ROTATION_READINGS]
    evidence = f"{finding.evidence}; other readings of the paper give {', '.join(map(str, readings))}"
    return Finding(evidence, [any(reading.median > 0.9 for reading in readings)])


def check_paddle(name: str) -> Finding:
    mapped, unmapped = Summary(name, get_mapped_shift, ".0f"), Summary(name, get_unmapped_shift, ".0f")
    evidence = f"the best mapped latent moves the decoded paddle {mapped} px, and the worst unmapped one {unmapped} px"
    return Finding(evidence, [mapped.low >= max(20, 2 * unmapped.high)])


def check_spread(name: str) -> Finding:
    ratio, control = (Summary(run, "prior_spread_ratio", ".1f") for run in (name, f"{name}-alpha0"))
    fidelity = Summary(name, "fidelity")
    evidence = f"the ratio is {ratio}, against {control} at α = 0, and the fidelity is {fidelity}"
    is_larger = ratio.median > max(1, control.high)
    return Finding(evidence, [is_larger, is_larger and fidelity.median >= 0.8])


def check_return(name: str) -> Finding:
    score, control = (Summary(run, "return", ",.0f") for run in (name, f"{name}-alpha0"))
    return Finding(f"the return is {score}, against {control} at α = 0", [score.median >= 0.95 * control.median])


def check_steering(name: str) -> Finding:
    fraction, control = (Summary(run, "steering", ".0%") for run in (name, f"{name}-alpha0"))
    return Finding(
        f"it is {fraction}, against {control} at α = 0", [fraction.median > 0.5, fraction.low > control.high]
    )


def check_clamping(name: str) -> Finding:
    clamping, reaching = (Summary(name, f"one_step.{mode}") for mode in ("clamping", "reaching"))
    return Finding(f"the cosine is {clamping}; with our `--reach` it is {reaching}", [clamping.median > 0.5])


def check_open_loop(name: str) -> Finding:
    ratios = [
        [Summary(name, compute_error_ratio("error_by_horizon", baseline, steps)) for steps in (1, 5, 15)]
        for baseline in ("copy_state", "state_blind")
    ]
    copying, action_only = ("{:.2f}, {:.2f} and {:.2f}".format(*(x.median for x in row)) for row in ratios)
    evidence = f"the MSE is {copying} times that of copying, and {action_only} times that of the action-only baseline"
    return Finding(
        evidence.replace("nan", "n/a"), [max(a.median, b.median) < 0.5 for a, b in zip(*ratios, strict=True)]
    )


def check_movements(name: str) -> Finding:
    joints, control_joints = (Summary(run, "sweep.joints", ".1f") for run in (name, f"{name}-alpha0"))
    cosine, control_cosine = (Summary(run, "sweep.similarity") for run in (name, f"{name}-alpha0"))
    evidence = (
        f"a sweep moves {joints} joints, with a cosine of {cosine}; at α = 0, {control_joints} and {control_cosine}"
    )
    return Finding(evidence, [joints.median > control_joints.high, cosine.median < control_cosine.low])


def check_backflip(name: str) -> Finding:
    search = name.replace(CHEETAH, "backflip")
    landings, unmapped, control = (Summary(search + x, "successes", ".0f") for x in ("", "-unmapped", "-alpha0"))
    evidence = f"{landings} of 50 starts land, against {unmapped} through six unmapped latents and {control} at α = 0"
    return Finding(evidence, [landings.median > 25, landings.median >= max(unmapped.median, control.median) + 5])


def check_transparency(name: str) -> Finding:
    kept = Summary(name, "audit.kept_on_z", ".0%")
    return Finding(f"the policy keeps {kept}", [kept.median >= 0.75])


SPRITE_RUNS, ATARI_RUNS = (f"{COLOR}-paper-ac-beta-vae", COLOR), ("Breakout-paper", "Breakout")
ROBOT_RUNS = (f"{CHEETAH}-paper", CHEETAH)
OPEN_LOOP_TEST = (
    "The model is fed its own predictions for 1, 5 and 15 steps, and must have half the MSE of both baselines."
)
# fmt: off
# For each claim: its check, the runs in the paper's set-up and at our defaults, and the test in words.
CLAIMS: dict[str, tuple[Callable[[str], Finding], tuple[str, str], str]] = {
    "Table 1: the action map disentangles": (check_action_map, SPRITE_RUNS,
        "The AC-β-VAE's median must exceed every seed of each baseline."),
    "Table 1: a high β beats β = 1": (check_high_beta, SPRITE_RUNS,
        "Its median must exceed every seed of the AC-VAE, in both scores."),
    "Fig. 3: μ₁ and μ₂ encode position": (check_factor(0, 1), SPRITE_RUNS,
        "A latent's correlation with the factor that its action changes must exceed 0.9."),
    "Fig. 3: μ₃ encodes rotation": (check_rotation, SPRITE_RUNS, ""),
    "Fig. 3: μ₄ encodes scale": (check_factor(3), SPRITE_RUNS, ""),
    "Figs. 4 and 5: only mapped latents move the paddle": (check_paddle, ATARI_RUNS,
        "A mapped latent must move it 20 px, and twice as far as any unmapped one. "
        "Our layered decoder has this built in."),
    "Fig. 7: mapped latents move the state most": (check_spread, ROBOT_RUNS,
        "With every latent swept over [−2, 2], the state's standard deviation for mapped over unmapped latents must "
        "exceed 1 and every seed of the control. A decoder that ignores the state passes that, "
        "so the fidelity must also be 0.8."),
    "The β-VAE does not lower the return": (check_return, ROBOT_RUNS,
        "The median return must be at least 95% of the control's."),
    "Fig. 2: μᵢ steers action i": (check_steering, ROBOT_RUNS,
        "Action i's fraction of the policy's response to μᵢ must exceed 50%, and every seed of the control. "
        "Chance is 17%."),
    "Clamping μᵢ does what the traversal shows": (check_clamping, ROBOT_RUNS,
        "μᵢ is clamped for one step, and the cosine between the predicted and the real effect must exceed 0.5."),
    "Sequences can be re-simulated: sprites": (check_open_loop, SPRITE_RUNS, OPEN_LOOP_TEST),
    "Sequences can be re-simulated: HalfCheetah": (check_open_loop, ROBOT_RUNS, ""),
    "Sequences can be re-simulated: Breakout": (check_open_loop, ATARI_RUNS, ""),
    "Fig. 8: each mapped μ is its own multi-joint movement": (check_movements, ROBOT_RUNS,
        "Any hidden unit moves several joints. So a sweep must move more joints, by a quarter of their torque range, "
        "than in every seed of the control, and two latents' effects must have a lower cosine."),
    "Fig. 9: a back-flip through μ alone": (check_backflip, ROBOT_RUNS,
        "A schedule for the six mapped latents is searched for, and must land on most of 50 new starts, "
        "and on 5 more than each control. "
        "A landing keeps the torso and head 1 cm above the ground, and ends within 0.6 rad of a full turn. "
        "The paper uses two latents."),
    "The policy acts on what the decoder sees": (check_transparency, ROBOT_RUNS,
        "Given z in place of μ, the policy must keep 75% of its gain over the fully ablated agent. "
        "Any encoder with a tiny σ passes, and a low β gives one."),
}
# fmt: on


def evaluate_claim(check: Callable[[str], Finding], name: str) -> Finding:
    finding, score = check(name), Summary(name, "return", ",.0f")
    if "n/a" in finding.evidence and not read_results(name):
        return Finding("this has not been run", [])
    if score.median < LEARNED_RETURN.get(name.removesuffix("-paper"), float("-inf")):
        steps = Summary(name, "steps", ",.0f")
        return Finding(f"the agent has not learned the task: its return is {score} after {steps} steps", [])
    return finding


def list_verdicts() -> list[list[str]]:
    rows = [
        [claim, *(evaluate_claim(check, name).verdict for name in runs)] for claim, (check, runs, _) in CLAIMS.items()
    ]
    return [["Claim", "In the paper's set-up", "At our defaults"], *rows]


def format_evidence() -> str:
    paragraphs = []
    for claim, (check, runs, test) in CLAIMS.items():
        paper, ours = (evaluate_claim(check, name).evidence for name in runs)
        paragraphs.append(
            f"**{claim}.** {test or 'The test is the same.'} With `--paper`, {paper}. At our defaults, {ours}."
        )
    return "\n\n".join(paragraphs)
