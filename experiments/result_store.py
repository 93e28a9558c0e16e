"""The committed measurements: results/NAME.json, with one line for each seed, and their medians and ranges."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from compare import get_metric

DIRECTORY = Path(__file__).resolve().parent
Result = dict[str, Any]
Metric = str | Callable[[Result], float | None]  # a path for `compare.get_metric`, or a function of a result


def read_results(name: str) -> dict[str, Result]:
    path = DIRECTORY / "results" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store_result(run: str, result: Result) -> None:
    """Store the result of the run NAME/SEED, rounded to five significant digits."""
    name, seed = run.rsplit("/", 1)
    text = json.dumps(result, default=lambda value: value.tolist())
    results = read_results(name) | {seed: json.loads(text, parse_float=lambda x: float(f"{float(x):.5g}"))}
    lines = [f'"{key}": {json.dumps(value)}' for key, value in sorted(results.items())]
    (DIRECTORY / "results" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def get_value(result: Any, metric: Metric) -> float | None:
    return metric(result) if callable(metric) else get_metric(result, metric)


class Summary:
    """One metric over the seeds of an experiment. Without any value, its statistics are NaN."""

    def __init__(self, name: str, metric: Metric, style: str = ".2f") -> None:
        values = (get_value(result, metric) for result in read_results(name).values())
        self.values, self.style = [value for value in values if value is not None], style
        self.low, self.median, self.high = (float(f(self.values or [np.nan])) for f in (np.min, np.median, np.max))

    def __str__(self) -> str:
        value_range = f" ({self.low:z{self.style}} to {self.high:z{self.style}})" * (len(self.values) > 1)
        return f"{self.median:z{self.style}}{value_range}".replace("inf", "never") if self.values else "n/a"
