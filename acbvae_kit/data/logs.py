"""The training log: named columns, with one row for each training iteration."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from acbvae_kit.errors import UserError

Log = dict[str, np.ndarray]
# The first columns. Then come kl1, kl2, ..., return_estimate, and the other loss terms.
FIRST_COLUMNS = ("step", "seconds", "return", "reconstruction", "kl")


def check_loss_terms(terms: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the result of a subclass's `compute_extra_losses`, if each term can be a column."""
    for name, term in terms.items():
        is_reserved = name in FIRST_COLUMNS or re.fullmatch(r"kl\d+|return_estimate|policy|critic", name)
        if is_reserved or not name.isidentifier() or not isinstance(term, Tensor) or term.ndim:
            raise UserError(f"The extra loss {name!r} must be a scalar tensor, named by an unused identifier.")
    return terms


def read_log(saved: dict[str, Any]) -> Log:
    """Return a checkpoint's log, which is empty if it has none."""
    return dict(zip(saved["log_columns"], saved["log"].numpy().T, strict=True)) if "log" in saved else {}


def format_csv(log: Log) -> str:
    """Return the log as CSV. A value that is missing, such as the return before any episode ends, is left empty."""
    row_format = "%d" + ",%.6g" * (len(log) - 1)
    rows = [(row_format % values).replace("nan", "") for values in zip(*log.values(), strict=True)]
    return "\n".join([",".join(log), *rows, ""])


def compute_mean_and_std(logs: Sequence[Log]) -> tuple[Log, Log]:
    """Aggregate over seeds, on the rows and columns that all logs have. One log has a standard deviation of NaN."""
    row_count = min(len(log["step"]) for log in logs)
    names = [name for name in logs[0] if all(name in log for log in logs)]
    stacked = {name: np.stack([log[name][:row_count] for log in logs]) for name in names}
    std = {name: x.std(0, ddof=1) if len(logs) > 1 else np.nan * x[0] for name, x in stacked.items()}
    return {name: x.mean(0) for name, x in stacked.items()}, std
