"""Compare training runs. Runs that differ only in their seed are averaged.

    python compare.py a.pt b.pt
    python compare.py runs/*.pt --evaluate --out table.csv

prints a table, and writes the learning curves to comparison.png or the files that --out names.
"""

# An ablation changes one setting and keeps the rest. RL results vary widely between seeds, so a
# difference counts only if it is large relative to the standard deviation over several seeds
# (Henderson et al., 2018). The unit of comparison is therefore a group of runs, never a single run:
#
#     checkpoints ──► group_runs ──► summarize_group ──► one row for each group ──► text, CSV or LaTeX
#                                          ▲
#                                    evaluate_run, with --evaluate
#
# Choose settings on some seeds and report them on others. The best of many settings is partly the
# luckiest, so its score on the seeds that selected it is biased upward.

import csv
import glob
import io
import os
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import acbvae
from acbvae_kit import cli, files
from acbvae_kit.data import checkpoints, logs, sources
from acbvae_kit.env.registry import EnvSource
from acbvae_kit.errors import UserError, translate_os_errors
from acbvae_kit.rendering.curves import plot_comparison
from traverse import traverse

MAX_CURVES = 20  # the number of distinct line styles
# Columns of the log, at the end of training. The two losses show convergence, but cannot rank models:
# each run has its own policy and so its own states, and the baselines that reconstruct s_t have an easier target.
# Reconstruction and KL also trade off against each other, so a change of β improves one at the other's cost.
METRICS = ("return", "reconstruction", "kl")
# With --evaluate: each column of the table, and its path in the results of `traverse`. These use held-out data.
EVALUATION_METRICS = {
    "eval_return": "return",  # of whole episodes; a deterministic policy has no exploration noise
    "prediction_error": "prediction_error.model",  # one-step MSE, which can be low even if the action is ignored
    "fidelity": "fidelity",  # whether the predicted effect of each action is the real one
    "disentanglement": "dci.disentanglement",  # whether each latent encodes only one true factor
    "completeness": "dci.completeness",  # whether each true factor is encoded by only one latent
    "reach_success": "reach_success",  # whether the mapped latents can steer the environment to a goal
}
Row = dict[str, Any]

# ---------------------------------------------------------------------------------------------
# Which runs are samples of the same experiment?


class RunGroup(NamedTuple):
    """Runs that differ only in their seed."""

    settings: dict[str, Any]  # all except the seed, with hashes of the environment and of the code
    paths: dict[int, Path]  # by seed
    logs: list[logs.Log]


def group_runs(paths: Iterable[Path]) -> list[RunGroup]:
    """Group checkpoints by everything that determines a run, apart from its seed.

    Runs in one group are independent samples of one experiment, so their mean estimates its expected result.
    Averaging runs that differ in anything else would report that difference as noise.
    """
    groups: list[RunGroup] = []
    for path in paths:
        saved = checkpoints.read_checkpoint(path)  # this constructs no model, so a variant's class is not needed
        if "log" not in saved:
            raise UserError(f"{path} has no training log. Omit it.")
        settings = saved["settings"].to_dict()
        seed, settings["data"] = settings.pop("seed"), Path(settings["data"]).name
        # Equal settings do not imply an equal experiment: two factories have no id, and code can be edited.
        settings |= {"source": saved.get("source_identity", "")[:8], "code": saved.get("code_identity", "")[:8]}
        # A repeated seed is not an independent sample, so it starts a group of its own.
        group = next((g for g in groups if g.settings == settings and seed not in g.paths), None)
        if not group:
            groups.append(group := RunGroup(settings, {}, []))
        group.paths[seed] = path
        group.logs.append(logs.read_log(saved))
    return groups


def list_differing_settings(groups: list[RunGroup]) -> list[str]:
    """Return the names of the settings on which the groups disagree: the independent variables.

    An ablation should have exactly one. With two, the table cannot say which of them caused a difference.
    """
    names = dict.fromkeys(name for group in groups for name in group.settings)
    differing = [name for name in names if len({group.settings.get(name) for group in groups}) > 1]
    # A hash is hard to read, so it is listed only where no name accounts for the difference.
    for hash_name, named_by in (("source", ("env", "data")), ("code", ("model",))):
        keys = {(*(group.settings[name] for name in named_by), group.settings[hash_name]) for group in groups}
        if hash_name in differing and len({key[:-1] for key in keys}) == len(keys):
            differing.remove(hash_name)
    return differing


def format_label(group: RunGroup, groups: list[RunGroup]) -> str:
    """Name a group by the settings that distinguish it, or else by its first file."""
    names = [name for name in list_differing_settings(groups) if name in group.settings]
    parts = [f"{name}={group.settings[name]}" for name in names]
    if not parts or sum(other.settings == group.settings for other in groups) > 1:
        parts.append(str(next(iter(group.paths.values())).with_suffix("")))
    return ", ".join(parts)


# ---------------------------------------------------------------------------------------------
# Measuring


def get_metric(results: Any, path: str) -> Any:
    """Return the value at a dotted path such as "dci.correlation.0.0", or None if that metric does not apply."""
    for key in path.split("."):
        results = results[int(key)] if isinstance(results, list) else (results or {}).get(key)
    return results


def evaluate_run(path: Path, envs: Sequence[EnvSource], models: Sequence[type[acbvae.Agent] | str]) -> Row:
    """Evaluate one checkpoint on new episodes, as traverse.py does. A metric that does not apply is NaN.

    A checkpoint never triggers an import, so the user lists the environments and classes that the runs need.
    """
    saved = checkpoints.read_checkpoint(path)
    env_id, class_name = saved["settings"].env, saved["settings"].model.rpartition(":")[2]
    model = next((m for m in models if acbvae.get_model_name(m).rpartition(":")[2] == class_name), None)
    env = env_id if env_id in envs else None
    if env_id == sources.FACTORY_ID:  # it has no id, so find it by its hash
        env = next((e for e in envs if saved.get("source_identity") in (None, sources.identify_source(e))), None)
    # Every run is evaluated with the same seed, and so from the same initial states. These common
    # random numbers remove the initial states' share of the variance in a difference between two runs.
    results = traverse(path, env=env, model=model, show=False).results
    metrics = {name: get_metric(results, metric_path) for name, metric_path in EVALUATION_METRICS.items()}
    return {name: np.nan if value is None else value for name, value in metrics.items()}


def summarize_group(group: RunGroup, groups: list[RunGroup], evaluations: list[Row]) -> Row:
    """Return one row of the table: the group's settings, and each metric's mean and standard deviation."""
    # Seeds may have stopped at different steps, so the log is read at the last step that all have reached.
    # Taking each run's best step instead would select its noise, and favor the least stable setting.
    mean, std = logs.compute_mean_and_std(group.logs)
    row: Row = {"label": format_label(group, groups), "runs": [str(path) for path in group.paths.values()]}
    row |= {name: group.settings.get(name) for name in list_differing_settings(groups)}
    row |= {"seeds": len(group.paths), "step": int(mean["step"][-1])}
    for name in METRICS:
        row |= {name: float(mean[name][-1]), f"{name}_std": float(std[name][-1])}
    for name in EVALUATION_METRICS if evaluations else ():
        values = np.array([evaluation[name] for evaluation in evaluations], float)
        # The sample standard deviation, √(Σ(x − mean)² / (k − 1)), is undefined for k = 1 seed.
        # It says how much one more run would vary. The mean's own uncertainty is the standard error, std / √k,
        # and with k = 3 a 95% confidence interval extends 4.3 standard errors, or 2.5 std, to either side.
        row |= {name: float(values.mean()), f"{name}_std": float(values.std(ddof=1)) if len(values) > 1 else np.nan}
    return row


# ---------------------------------------------------------------------------------------------
# The table, as text, LaTeX and CSV


def format_mean_std(mean: float, std: float) -> str:
    """Return "mean ± std" with about three digits. One seed has no std, and a missing metric is "-"."""
    parts = [f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in (mean, std) if not np.isnan(x)]
    return " ± ".join(parts) or "-"


def list_cells(rows: list[Row]) -> list[list[str]]:
    """Return the header and the cells, without the metrics that apply to no run."""
    names = [name for name in (*METRICS, *EVALUATION_METRICS) if any(np.isfinite(r.get(name, np.nan)) for r in rows)]
    lines = [["settings", "seeds", "step", *names]]
    for row in rows:
        metrics = [format_mean_std(row[name], row[f"{name}_std"]) for name in names]
        lines.append([row["label"], str(row["seeds"]), f"{row['step']:,}", *metrics])
    return lines


def format_table(rows: list[Row]) -> str:
    """Return the table as aligned text, with notes on how to read it."""
    cells = list_cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    lines.append("`return` is that of the latest training episodes, with exploration noise.")
    if any(row["seeds"] > 1 for row in rows):
        lines.append("Mean ± standard deviation over seeds, at the last step that all of a row's runs have reached.")
    return "\n".join(lines)


def format_latex(rows: list[Row]) -> str:
    """Return a tabular environment, which needs no package. File names and settings are escaped."""
    escapes = {character: "\\" + character for character in "&%$#_{}"} | {c: f"${c}$" for c in "<>|"}
    escapes |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    cells, table = list_cells(rows), str.maketrans(escapes | {"[": "{[}", "*": "{*}"})
    header, *body = (" & ".join(cell.translate(table) for cell in line) + r" \\" for line in cells)
    begin = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def format_csv(rows: list[Row]) -> str:
    """Return one column for each mean and each standard deviation. A missing value is left empty."""

    def format_cell(value: Any) -> Any:
        value = " ".join(value) if isinstance(value, list) else value
        # A spreadsheet would evaluate text that starts with one of these characters as a formula.
        if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
            return "'" + value
        return "" if isinstance(value, float) and np.isnan(value) else value

    csv.writer(text := io.StringIO()).writerows([rows[0], *(map(format_cell, row.values()) for row in rows)])
    return text.getvalue()


# ---------------------------------------------------------------------------------------------
# Output files. One is replaced only if compare.py wrote it and nobody has edited it since.


def get_hash_path(path: Path) -> Path:
    """A PNG holds its own signature. For the other formats, a hidden file beside the output holds its hash."""
    return path.with_name(f".{path.name}.sha256")


def check_output(path: Path, group_count: int) -> None:
    """Raise UserError if `path` has an unknown format, or holds a file that must not be replaced."""
    if path.suffix not in (".png", ".pdf", ".csv", ".tex"):
        raise UserError(f"--out must end in .png or .pdf for the curves, or .csv or .tex for the table, not {path}.")
    if path.suffix in (".png", ".pdf") and group_count > MAX_CURVES:
        raise UserError(f"One figure can show {MAX_CURVES} groups of runs, not {group_count}. Use --out table.csv.")
    content = files.read_if_exists(path)
    has_our_hash = files.read_if_exists(get_hash_path(path)) == files.compute_sha256(content).encode()
    if os.path.lexists(path) and not (has_our_hash or files.is_signed_png(content, "compare")):
        raise UserError(f"{path} was not written by compare.py, or has been edited since. Choose another --out.")
    with translate_os_errors(f"create the directory {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_output(path: Path, groups: list[RunGroup], rows: list[Row]) -> None:
    """Write the table or the learning curves, as the suffix of `path` selects.

    The table shows only the end of training. The curves also show sample efficiency, and whether a
    ranking is stable: if two curves are still rising, a longer run may reverse it.
    """
    if path.suffix in (".csv", ".tex"):
        content = (format_csv if path.suffix == ".csv" else format_latex)(rows).encode()
    else:
        curves = {row["label"]: logs.compute_mean_and_std(g.logs) for row, g in zip(rows, groups, strict=True)}
        content = plot_comparison(curves, path.suffix[1:])
    if path.suffix == ".png":
        return files.write_atomically(path, files.sign_png(content, "compare"))
    files.write_atomically(path, content)
    files.write_atomically(get_hash_path(path), files.compute_sha256(content))


# ---------------------------------------------------------------------------------------------
# Entry points


def as_list(value: Any) -> list[Any]:
    """Accept one value, several, or None."""
    return (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )


def compare(
    paths: Iterable[str | PathLike[str]], evaluate: bool = False, out: Any = None, env: Any = None, model: Any = None
) -> list[Row]:
    """Return the table's rows, as one dictionary for each group of runs. Files are written only with `out`.

    `evaluate` adds the metrics of traverse.py. `out`, `env` and `model` each take one value or a list.
    """
    groups, output_paths = group_runs(map(Path, as_list(paths))), [Path(path) for path in as_list(out)]
    if not groups:
        raise UserError("There are no checkpoints to compare.")
    for path in output_paths:  # before the evaluation, which can take minutes
        check_output(path, len(groups))
    rows = []
    for group in groups:
        evaluations = [evaluate_run(path, as_list(env), as_list(model)) for path in group.paths.values() if evaluate]
        rows.append(summarize_group(group, groups, evaluations))
    for path in output_paths:
        write_output(path, groups, rows)
    return rows


def run_command(patterns: list[str], out: Sequence[str] = ("comparison.png",), **flags: Any) -> None:
    # Windows's shells pass runs/*.pt on unexpanded.
    paths = [path for x in patterns for path in ([x] if os.path.exists(x) else sorted(glob.glob(x)) or [x])]
    print(f"{format_table(compare(paths, out=out, **flags))}\nWrote {', '.join(out)}")


def main() -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("patterns", nargs="+", metavar="CKPT", help="files written by train.py")
    parser.add_argument("--evaluate", action="store_true", help="add return, prediction error, fidelity, DCI and reach")
    parser.add_argument("--out", action="append", metavar="FILE", help=".png, .pdf, .csv or .tex; may be repeated")
    parser.add_argument("--env", action="append", metavar="module:ID", help="allow the import of your environment")
    parser.add_argument("--model", action="append", metavar="module:Class", help="the same for your subclass of Agent")
    cli.run_script(run_command, parser)


if __name__ == "__main__":
    main()
