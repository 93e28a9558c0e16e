"""Generate the tables in docs/ from the files in results/. Each lies between two HTML comments."""

import re
from collections.abc import Iterable
from typing import Any

from acbvae_kit.presets import resolve_settings
from acbvae_kit.settings import SETTING_FIELDS, format_flag
from experiments import claims, problems
from experiments.claims import CHEETAH, COLOR, compute_error_ratio
from experiments.result_store import DIRECTORY, Metric, Summary, read_results

Columns = dict[str, tuple[Metric, str]]  # by heading: the metric and its format
ABLATIONS: dict[str, dict[str, Any]] = {
    "both": {},
    "alignment": {"sparsity": 0},
    "sparsity": {"alignment": 0},
    "neither": {"alignment": 0, "sparsity": 0},
}
BREAKOUT_VARIANTS: dict[str, dict[str, Any]] = {
    "h": {"policy_reads": "h"},
    "plain": {"agent_sprite_size": 0, "steps": 400_000},
    "paper": {"paper": True, "steps": 3_000_000},
}
RETURN: Columns = {"Return": ("return", ",.0f")}
ROBOT: Columns = RETURN | {
    "Fidelity": ("fidelity", ".2f"),
    "Concentration": ("concentration", ".2f"),
    "MSE over copying's": (compute_error_ratio("random_action_error", "copy_state"), ".2f"),
}
DCI: Columns = {"Disentanglement": ("dci.disentanglement", ".2f"), "Completeness": ("dci.completeness", ".2f")}
POINT: Columns = {"Goals reached": ("reached", ".0%"), "Disentanglement": ("dci.disentanglement", ".2f")}
FACTORS: Columns = {f"μ{i + 1}, {name}": (f"dci.correlation.{i}.{i}", ".2f") for i, name in enumerate(claims.FACTORS)}
GAME: Columns = {
    "Score": ("return", ",.0f"),
    "Score in training": ("training_return", ",.0f"),
    "Best mapped latent, px": (claims.get_mapped_shift, ".0f"),
    "Worst unmapped latent, px": (claims.get_unmapped_shift, ".0f"),
}
BREAKOUT: Columns = {
    "Paddle error after reaching, px": ("reach_error", ".1f"),
    "Reached within 4 px": ("reached", ".0%"),
    "Paddle error 10 steps ahead, px": ("paddle_after_10", ".1f"),
    "for copying": ("paddle_after_10_copying", ".1f"),
    "Ball error 5 steps ahead, px": ("ball_after_5", ".1f"),
    "for copying ": ("ball_after_5_copying", ".1f"),
}
PEERS = {"sb3": "Stable-Baselines3", "sbx": "SBX"}


def format_markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def format_results(names: dict[str, str] | Iterable[str], columns: Columns) -> str:
    """Return a row for each experiment that has results. `names` may map a label to each name."""
    labels = names if isinstance(names, dict) else {name: name for name in names}
    rows = [
        [label, str(len(read_results(name))), *(str(Summary(name, *column)) for column in columns.values())]
        for label, name in labels.items()
        if read_results(name)
    ]
    return format_markdown([["", "Seeds", *columns], *rows]) if rows else ""


def format_variants(prefix: str, variants: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Label each variant by its flags."""
    flags = {suffix: " ".join(f"{format_flag(k)} {v}" for k, v in x.items()) for suffix, x in variants.items()}
    return {f"`{text.replace(' True', '')}`": f"{prefix}-{suffix}" for suffix, text in flags.items()}


def format_speed() -> str:
    rows = [["Work", "Library", "Seconds", "Relative to acbvae", "Steps run", "Final return"]]
    workloads = [(f"{env}, 1M steps", env, "seconds_for_a_million") for env in (*claims.ROBOTS[:3], "Breakout")]
    for work, env, key in [*workloads, (f"{CHEETAH}, to a return of 6,000", CHEETAH, "seconds_to_6000")]:
        for library, label in ({"acbvae": "**acbvae**"} | PEERS).items():
            name, ours = f"speed/{env}-{library}", Summary(f"speed/{env}-acbvae", key)
            if (seconds := Summary(name, key, ",.0f")).values:
                ratio = f"{seconds.median / ours.median:.2f}".replace("inf", "").replace("nan", "")
                steps, score = Summary(name, "steps").median, str(Summary(name, "return", ",.0f"))
                rows.append([work * (library == "acbvae"), label, str(seconds), ratio, f"{steps:,.0f}", score])
    return format_markdown(rows)


def format_timings(name: str, heading: list[str]) -> str:
    timings = read_results(f"speed/{name}").get("0", {})
    return format_markdown([heading, *([f"`{label}`", f"{time:.3g}"] for label, time in timings.items())])


def format_settings() -> str:
    families = {"Vectors": "vector", "Images": "image", "MuJoCo": "mujoco", "Atari": "atari"}
    presets = [resolve_settings(family, {"env": "any"}) for family in families.values()]
    rows = [["Flag", "Meaning", "Values", "Applies to", *families]]
    for name, spec in SETTING_FIELDS.items():
        limits = "" if isinstance(spec.default, str) else "{:g} to {:g}".format(*spec.metadata["range"])
        values, meaning = ", ".join(spec.metadata.get("choices", ())) or limits, spec.metadata["help"]
        defaults = ["" if name in ("env", "data") else str(getattr(preset, name)) for preset in presets]
        scope = spec.metadata.get("scope", "all")
        rows.append([f"`{format_flag(name)}`", re.sub(r"[|*]", r"\\\g<0>", meaning), values, scope, *defaults])
    return format_markdown(rows)


def generate_tables() -> dict[str, str]:
    table_1 = {
        label + f" (published: {d}, {c})" * bool(d): f"{COLOR}-paper-{model}"
        for model, (label, d, c) in claims.TABLE_1.items()
    }
    gains = {"linear, action 1": ("linear", 0, 0, 0.1), "linear, action 2": ("linear", 1, 1, 0.1)}
    gains |= {"Pendulum-v1, torque": ("pendulum", 0, 2, 0.15)}
    gain_rows = [
        [label, str(true), str(Summary(name, f"gains.{i}.{j}", ".3f"))] for label, (name, i, j, true) in gains.items()
    ]
    games = {game: game for game in claims.GAMES} | format_variants("Breakout", BREAKOUT_VARIANTS)
    return {
        "settings": format_settings(),
        "verdicts": format_markdown(claims.list_verdicts()),
        "evidence": claims.format_evidence(),
        "points": format_results(
            [*problems.TUNING_PROBLEMS, *problems.HELD_OUT_PROBLEMS], POINT | {"Fidelity": ("fidelity", ".2f")}
        ),
        "gains": format_markdown([["Dataset", "True gain", "Learned gain"], *gain_rows]),
        "ablations": format_results({suffix: f"Point-{suffix}" for suffix in ABLATIONS}, POINT),
        "robot_ablations": format_results({"both": CHEETAH, "neither": f"{CHEETAH}-neither"}, ROBOT),
        "mujoco": format_results(claims.ROBOTS, ROBOT | {"Kept on z": ("audit.kept_on_z", ".0%")}),
        "classic": format_results(("CartPole-v1", "Pendulum-v1"), RETURN),
        "sprites": format_results((COLOR, "DSprites-v0"), DCI | FACTORS | {"Goals reached": ("reached", ".0%")}),
        "table1": format_results(table_1, DCI | FACTORS),
        "rotation": format_results(format_variants(f"{COLOR}-paper", claims.ROTATION_READINGS), DCI | FACTORS),
        "atari": format_results(games, GAME),
        "breakout": format_results(["Breakout"], BREAKOUT),
        "speed": format_speed(),
        "commands": format_timings("commands", ["Command", "Seconds"]),
        "calls": format_timings("calls", ["Call", "Milliseconds"]),
    }


def update_docs() -> None:
    tables, marker = generate_tables(), re.compile(r"(?<=<!-- table: )(\S+) -->.*?(?=<!-- end -->)", re.DOTALL)
    for page in (DIRECTORY.parent / "docs").glob("*.md"):
        old = page.read_text(encoding="utf-8")
        new = marker.sub(lambda match: f"{match[1]} -->\n{tables[match[1]]}\n", old)
        if new != old:
            page.write_text(new, encoding="utf-8")
            print(f"Regenerated the tables in {page}")
