"""Decide which transitions are valid, for environments and datasets alike."""

import warnings

import numpy as np

from acbvae_kit.errors import UserError

OUTLIER_RATIO = 100  # an outlier is this many times farther from the median than any value accepted so far
RARE_VALUE_LIMIT = 1e6  # a sparse element (a flag, a contact force) may jump this far; narrower bounds are trusted
RATE_STEP = 0.02  # of the exponential moving average of the invalid fraction, which spans about 50 calls


class TransitionValidator:
    """A transition is valid unless its source reports it as corrupted, or either observation is an outlier.

    Outliers are judged against `sample`, (rows, elements), and not at all if it is None. `declared_range`
    is the width of each element's bounds. A `corruption_message` is shown if corrupted rows occur.
    """

    def __init__(
        self, sample: np.ndarray | None, declared_range: np.ndarray | float = 0, corruption_message: str = ""
    ) -> None:
        self.corruption_message, self.invalid_rate, self.has_sample = corruption_message, 0.0, sample is not None
        self.reported_causes: set[str] = set()
        if sample is not None:
            sample = sample.reshape(len(sample), -1).astype(float)
            self.median = np.median(sample, axis=0)
            self.radius = np.quantile(abs(sample - self.median), 0.9, axis=0, method="lower")
            scale = self.radius.max()  # an almost constant element is judged on the others' scale
            floor = np.where(self.radius > 0, OUTLIER_RATIO * min(scale, 1), RARE_VALUE_LIMIT * max(scale, 1))
            self.min_limit = np.maximum(floor, np.where(declared_range <= RARE_VALUE_LIMIT, declared_range, 0))
            self.find_outliers(sample)

    def find_outliers(self, obs: np.ndarray) -> np.ndarray:
        """Return a (rows, elements) mask, and widen `radius` to the accepted values so that it follows drift."""
        deviation = abs(obs.reshape(len(obs), -1) - self.median)
        outliers = deviation > np.maximum(OUTLIER_RATIO * self.radius, self.min_limit)
        self.radius = np.maximum(self.radius, deviation.max(0, where=~outliers, initial=0))
        return outliers

    def find_valid_rows(self, obs: np.ndarray, next_obs: np.ndarray, corrupted: np.ndarray) -> np.ndarray:
        valid = ~corrupted
        self.invalid_rate *= 1 - RATE_STEP
        if self.corruption_message and corrupted.any():
            self.report_rows("corruption", self.corruption_message, corrupted)
        for batch in (obs, next_obs) if self.has_sample else ():
            if (outliers := self.find_outliers(batch)).any():
                row, element = np.argwhere(outliers)[0]
                message = (
                    f"Element {element} (counting from 0) has the outlier value {batch[row].flat[element]:g}, where "
                    f"{self.median[element]:.3g} ± {self.radius[element]:.3g} is typical. Clip or rescale it."
                )
                self.report_rows("outlier", message, outliers.any(1) & valid)
                valid &= ~outliers.any(1)
        return valid

    def report_rows(self, cause: str, message: str, invalid: np.ndarray) -> None:
        self.invalid_rate += RATE_STEP * invalid.mean()
        if self.invalid_rate > 0.5:
            raise UserError(f"Most transitions are invalid. {message}")
        if cause not in self.reported_causes:
            self.reported_causes.add(cause)
            warnings.warn(f"{message} Such transitions are dropped.", stacklevel=1)


def find_resets(obs: np.ndarray, next_obs: np.ndarray, ends: np.ndarray, is_gap: np.ndarray | None) -> np.ndarray:
    """Return a mask of a dataset's rows that record a reset. No row continues from a true final observation.

    `ends` indexes the episodes' last rows. `is_gap` is next_obs[i] ≠ obs[i + 1], or None if the rows are unordered.
    """
    if is_gap is None:
        row_by_hash = {hash(x.tobytes()): row for row, x in enumerate(obs)}
        successors = np.array([row_by_hash.get(hash(x.tobytes()), -1) for x in next_obs[ends].astype(obs.dtype)])
    else:
        successors = np.where(is_gap[ends], -1, ends + 1)
    resets, successors = ends[successors >= 0], successors[successors >= 0]
    if 2 * len(resets) >= len(ends) > 0:  # the recorder reset automatically, so also where the recording stops
        # Gymnasium's default mode (NEXT_STEP) keeps the final observation and records the reset in the row after.
        jump, next_jump = (abs(next_obs[x[:100]].astype(float) - obs[x[:100]]).mean() for x in (resets, successors))
        resets = successors if next_jump > 2 * jump else ends
    return np.isin(np.arange(len(obs)), resets)
