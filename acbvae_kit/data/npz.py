"""Read the arrays of an offline dataset from a .npz file."""

import os
import zipfile

import numpy as np

from acbvae_kit.errors import UserError

ARRAY_NAMES = {  # ours, then the spellings of D4RL, Minari, RLDS and Stable-Baselines3; a plural "s" is optional
    "obs": ("obs", "observation", "state"),
    "action": ("action", "act"),
    "next_obs": ("next_obs", "next_observation", "next_state"),
    "factors": ("factor",),
    "terminated": ("terminal", "terminated", "termination", "is_terminal"),
    "truncated": ("timeout", "time_out", "truncated", "truncation"),
    "done": ("done", "is_last", "episode_end"),
    "start": ("episode_start", "is_first"),
    "episode": ("episode_id", "episode_index", "episode"),
}
MAX_BYTES = 8e9  # the arrays are held in memory


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """Return the recognized arrays under the keys of ARRAY_NAMES, with one row per transition."""
    if not os.path.isfile(path):
        raise UserError(f"There is no file {path!r}. Give the dataset's location with --data.")
    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as file:
            size, names = sum(entry.file_size for entry in archive.infolist()), {x.lower(): x for x in file}
            found = {key: [x + s for x in ARRAY_NAMES[key] for s in ("", "s") if x + s in names] for key in ARRAY_NAMES}
            matches = {key: names[spellings[0]] for key, spellings in found.items() if spellings}  # key → its name
            arrays = {key: np.asarray(file[name]) for key, name in matches.items() if size <= MAX_BYTES}
    except MemoryError as error:
        raise UserError(f"There is not enough free memory to load {path}. Use fewer transitions.") from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a corrupt file can raise anything
        if "allow_pickle" in str(error):
            fix = "Join episodes with numpy.concatenate, and save plain arrays of numbers."
            raise UserError(f"{path} holds an object array, which could run code when loaded. {fix}") from error
        raise UserError(f"{path} is not a .npz file, or it is damaged. Write it with numpy.savez.") from error
    if size > MAX_BYTES:
        raise UserError(f"{path} unpacks to {size / 1e9:.1f} GB, past the limit of {MAX_BYTES / 1e9:.0f} GB.")
    if not {"obs", "action", "next_obs"} <= set(arrays):
        raise UserError(f"{path} needs the arrays obs, action and next_obs, but has: {', '.join(names) or 'none'}.")
    for key, name in matches.items():
        arrays[key] = check_array(path, name, arrays[key], len(np.atleast_1d(arrays["obs"])))
    if arrays["obs"].shape != arrays["next_obs"].shape:
        raise UserError(f"obs in {path} has shape {arrays['obs'].shape} but next_obs has {arrays['next_obs'].shape}.")
    return flatten_episodes(path, arrays)


def check_array(path: str, name: str, x: np.ndarray, row_count: int) -> np.ndarray:
    """Return `x` in a dtype that torch accepts."""
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise UserError(f"{name} in {path} must be an array of numbers with a row for each transition.")
    if len(x) != row_count:
        raise UserError(f"{path} has {row_count} rows of obs but {len(x)} of {name}. They must match.")
    if not np.isfinite([x.min(), x.max()]).all():
        raise UserError(f"{name} in {path} has a NaN or infinity in row {np.argwhere(~np.isfinite(x))[0, 0]}.")
    return x.view(np.uint8) if x.dtype == bool else x.astype(x.dtype.newbyteorder("="), copy=False)


def flatten_episodes(path: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Concatenate episodes if the arrays are (episodes, steps, ...), which the shape of `action` reveals."""
    obs, action = arrays["obs"].shape, arrays["action"].shape  # both are shapes
    if len(action) > 2 and obs[:2] == action[:2]:
        if keys := [key for key, x in arrays.items() if x.shape[:2] != obs[:2]]:
            raise UserError(f"{keys[0]} in {path} must begin with the shape {obs[:2]} of its episodes and steps.")
        episode = {"episode": np.arange(obs[0]).repeat(obs[1])} if obs[1] > 1 else {}
        return episode | {key: x.reshape(-1, *x.shape[2:]) for key, x in arrays.items()}
    if len(obs) > 2 and len(action) > 1 and action[1] > 1:
        has_equal_steps = obs[1] == action[1] and not (obs[1] <= 4 and len(obs) == 4)  # up to 4 may be channels
        if has_equal_steps or (abs(obs[1] - action[1]) == 1 and obs[1] > 4):
            raise UserError(
                f"obs in {path} has shape {obs} and action {action}, so a row could be an episode or a transition.\n"
                "For episodes, save action as (episodes, steps, m); for transitions, as (rows, 1, m)."
            )
    return arrays


def stack_end_flags(path: str, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return (arrays, rows): for each array that marks episodes, a mask of their last rows."""
    flags, row_count = [], len(arrays["obs"])
    for key in sorted(arrays.keys() - {"obs", "action", "next_obs", "factors"}):
        if len(x := arrays[key].ravel()) != row_count:
            raise UserError(f"{key} in {path} must have one value per transition, but has shape {arrays[key].shape}.")
        if key != "episode":
            flags.append(np.roll(x != 0, -1 if key == "start" else 0))
        elif (is_last := x != np.roll(x, -1)).sum() <= len(np.unique(x)):  # each episode's rows are contiguous
            flags.append(is_last)
    return np.array(flags, bool).reshape(-1, row_count)
