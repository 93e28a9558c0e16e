"""Offline datasets: a .npz file of transitions (s, a, s′) that replaces an environment (train.py --data)."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from acbvae_kit.data import npz
from acbvae_kit.env.calibration import MAX_SAMPLE_SIZE, calibrate_space, format_range, have_same_units
from acbvae_kit.env.space_spec import SpaceSpec, has_hidden_image, is_image
from acbvae_kit.env.validity import TransitionValidator, find_resets
from acbvae_kit.errors import UserError
from envs import Transition

HELD_OUT_FRACTION = 0.1
CHUNK_SIZE = 1000  # rows that are checked at once, to limit temporary memory
Problem = tuple[str, SpaceSpec, SpaceSpec]  # the preset family, the observation space and the action space


@dataclass
class TransitionDataset:
    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    done: np.ndarray  # the next row does not continue from this one
    factors: np.ndarray | None = None  # the ground-truth factors of obs, for evaluation only
    valid: np.ndarray = None  # type: ignore[assignment]  # as in Transition; all True by default
    episode: np.ndarray | None = None  # each row's episode number; by default derived from `done`
    name: str = ""  # the file's name
    sha256: str = ""  # of the file's transitions, whatever their compression and array names
    problem: Problem | None = None  # the result of `inspect` for the whole file

    def __post_init__(self) -> None:
        self.valid = np.ones(len(self.obs), bool) if self.valid is None else self.valid

    def select_rows(self, index: np.ndarray | slice) -> TransitionDataset:
        fields: dict[str, Any] = {k: x[index] if isinstance(x, np.ndarray) else x for k, x in vars(self).items()}
        return TransitionDataset(**fields)

    def select_valid_rows(self, mask: np.ndarray | bool = True) -> TransitionDataset:
        """Return the valid rows within `mask`, with `done` set before each gap."""
        keep = self.valid & mask
        marked = replace(self, done=self.done | ~np.append(keep[1:], False))
        return marked if keep.all() else marked.select_rows(keep)

    def split(self) -> tuple[TransitionDataset, TransitionDataset]:
        """Return the valid (training, held-out) rows. Whole episodes are held out, since their rows are correlated."""
        episode = self.done.cumsum() - self.done if self.episode is None else self.episode
        lengths, target = np.bincount(episode, self.valid), HELD_OUT_FRACTION * self.valid.sum()
        order = np.random.RandomState(0).permutation(len(lengths))  # this stream is the same in every NumPy version
        order = order[lengths[order] <= lengths.sum() / 2]
        held_out = np.isin(episode, order[lengths[order].cumsum() - lengths[order] < target])
        if (held_out & self.valid).sum() < target / 2:  # one episode holds nearly all rows, so hold out the last ones
            held_out = self.valid.cumsum() > self.valid.sum() - target
        return self.select_valid_rows(~held_out), self.select_valid_rows(held_out)

    def sample(self, steps: int, num_envs: int) -> Transition:
        """Sample `num_envs` segments of `steps` consecutive rows, laid out like a rollout with zero rewards."""
        index = torch.randint(len(self.obs), (num_envs,)).numpy() + np.arange(steps)[:, None]  # (T, N)
        rows = self.select_rows(index.ravel() % len(self.obs))
        return Transition(rows.obs, rows.action, np.zeros(index.size), rows.next_obs, rows.done, rows.done, rows.valid)

    def inspect(self) -> Problem:
        """Infer the preset family and the spaces from the valid rows."""
        if not self.problem:
            rows = self.select_valid_rows()
            space = calibrate_space(infer_box(rows.obs, rows.next_obs), rows.obs, rows.next_obs)
            self.problem = "image data" if is_image(space) else "vector data", space, infer_action_space(rows.action)
        return self.problem


def infer_box(*batches: np.ndarray) -> SpaceSpec:
    low, high = float(min(x.min() for x in batches)), float(max(x.max() for x in batches))
    low, high = (0, 255) if all(x.dtype == np.uint8 for x in batches) else (low, high)
    spec = dict(kind="Box", low=low, high=high, shape=list(batches[0].shape[1:]), dtype=str(batches[0].dtype))
    if batches[0].ndim == 3 and is_image(spec) and (span := batches[0].max(0) - batches[0].min(0).astype(float)).all():
        # In a table every element varies, and each column (or row) has a scale of its own.
        spec["is_table"] = any((x.max(0) < 10 * x.min(0)).all() and x.max() > 100 * x.min() for x in (span, span.T))
    return spec


def infer_action_space(action: np.ndarray) -> SpaceSpec:
    low, high, is_float = action.min(0), action.max(0), action.dtype.kind == "f"
    is_binary = action[0].size > 1 and ((action == 0) | (action == 1)).all()
    if is_binary and (not is_float or (action.sum(-1) == 1).all()):  # buttons or a one-hot: already the vector a
        return dict(kind="MultiBinary", n=list(action.shape[1:]), dtype="int8")
    if is_float:
        return infer_box(action) | dict(low=low.tolist(), high=high.tolist())
    kind, key = ("Discrete", "n") if action.ndim == 1 else ("MultiDiscrete", "nvec")
    sizes = high.astype(int) - low.astype(int) + 1
    return {"kind": kind, key: sizes.tolist(), "start": low.tolist(), "dtype": "int64"}


def load_dataset(path: str) -> TransitionDataset:
    """Read a file, mark its resets and outliers as invalid, and find its episodes."""
    arrays = npz.read_arrays(path)
    obs, action, next_obs = arrays["obs"], arrays["action"], arrays["next_obs"]
    chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, len(obs), CHUNK_SIZE)]
    # A gap is a row that the next one does not continue from. If most rows are gaps, the file is shuffled.
    gaps = [(next_obs[:-1][rows] != obs[1:][rows]).any(tuple(range(1, obs.ndim))) for rows in chunks]
    is_gap, end_flags = np.concatenate([*gaps, [True]]), npz.stack_end_flags(path, arrays)
    is_end, valid = end_flags.any(0), np.ones(len(obs), bool)
    is_ordered = is_gap[~is_end].sum() <= (~is_end).sum() / 2
    for flags in end_flags:  # a recorder may keep the final observation after a termination but not a truncation
        valid &= ~find_resets(obs, next_obs, np.flatnonzero(flags), is_gap if is_ordered else None)
    is_vector, is_continuous = not is_image(infer_box(obs, next_obs)), action.dtype.kind == "f"
    for first, second, may_have_outliers in ((obs, next_obs, is_vector), (action, action, is_continuous)):
        if may_have_outliers:
            stride = first.size // MAX_SAMPLE_SIZE + 1
            validator = TransitionValidator(np.concatenate([first[::stride], second[::stride]]))
            valid = np.concatenate([validator.find_valid_rows(first[x], second[x], ~valid[x]) for x in chunks])
    if valid.sum() < 2:
        raise UserError(f"{path} needs at least 2 valid transitions, one of which is held out, but has {valid.sum()}.")

    boundary = is_end if is_end.any() and not is_ordered else is_end | is_gap
    episode = np.unique(arrays.get("episode", boundary.cumsum() - boundary).ravel(), return_inverse=True)[1]
    digest = hashlib.sha256()
    for x in (obs, action, next_obs, valid, episode):
        digest.update(np.ascontiguousarray(x))
    columns = (obs, action, next_obs, is_end | is_gap, arrays.get("factors"), valid, episode)
    dataset = TransitionDataset(*columns, name=os.path.basename(path), sha256=digest.hexdigest())
    check_ranges(path, dataset)
    return dataset


def check_ranges(path: str, dataset: TransitionDataset) -> None:
    space = dataset.inspect()[1]
    if space["seen"][0] == space["seen"][1]:
        raise UserError(f"Every observation element in {path} is {space['seen'][0]:g}, so there is nothing to learn.")
    if has_hidden_image(space):
        raise UserError(
            f"The observations in {path} have shape {dataset.obs.shape[1:]}, and would be read as a vector.\n"
            "Save images as (rows, H, W, channels), spanning at most 65,536, or else flatten them to (rows, D)."
        )
    # If any row continues from another, obs and next_obs have the same units. A few rows prove nothing.
    if dataset.done.all() and dataset.valid.sum() >= 10:
        rows = dataset.select_valid_rows()
        before, after = ([float(x.min()), float(x.max())] for x in (rows.obs, rows.next_obs))
        if not have_same_units(before, after, is_image(space)):
            ranges = f"from {format_range(before)} but next_obs from {format_range(after)}"
            raise UserError(f"obs in {path} runs {ranges}. Scale them alike.")
