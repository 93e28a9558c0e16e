"""Schedules: (T, n) arrays with a value for each time step and latent, or NaN where the latent is unclamped.

A file holds {"mode": ..., "agent": ..., "entries": [...]}, or only the list of entries. See docs/steering.md.
"""

import json
import os
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from acbvae import Agent
from acbvae_kit.errors import UserError, translate_os_errors
from acbvae_kit.files import compute_sha256
from envs import MAX_EPISODE_STEPS

MAX_VALUE, MAX_FILE_BYTES = 1000, 10_000_000
MODES = ("clamp", "reach")  # indexed by the flag `reach`


def get_value_limit(reach: bool) -> float:
    """Return the largest |value| to try. The paper clamps up to 5; a target must stay within the prior's range."""
    return 2.0 if reach else 5.0


def pad_schedule(schedule: np.ndarray, length: int) -> np.ndarray:
    """Truncate `schedule` to `length` rows, or extend it with unclamped rows."""
    return np.vstack([schedule[:length], np.full((length, schedule.shape[1]), np.nan)])[:length]


def hash_agent(agent: Agent) -> str:
    """Hash the parameter values. Their names and order are ignored, since checkpoint migrations change those."""
    digests = sorted(compute_sha256(x.detach().cpu().numpy().astype("<f4").tobytes()) for x in agent.parameters())
    return compute_sha256("".join(digests).encode())[:16]


def check_steerable(agent: Agent, reach: bool, schedule: np.ndarray | None = None) -> None:
    """Raise UserError if `agent` does not support the steering mode, or the latents that `schedule` sets."""
    if not agent.decodes_from_latents:
        raise UserError("Steering decodes edited latents, but this model cannot be decoded from z alone.")
    if reach and not agent.num_mapped:
        fix = "Remove --reach." if agent.settings.has_policy else "It has no policy for clamping either."
        raise UserError(f"Reaching needs mapped latents, and the model {agent.settings.model!a} has none. {fix}")
    if reach and schedule is not None and (unmapped := ~np.isnan(schedule[:, agent.m :]).all(0)).any():
        raise UserError(f"No action moves mu{agent.m + unmapped.argmax() + 1}. To reach, use mu1 to mu{agent.m}.")


def parse_row(pairs: list[tuple[str, Any]], n: int, location: str) -> np.ndarray:
    """Convert [("mu1", 3.0), ...] to one row of a schedule. `location` prefixes the error messages."""
    row = np.full(n, np.nan)
    for name, value in pairs:
        if not re.fullmatch("mu[1-9][0-9]{0,5}", name) or int(name[2:]) > n:
            raise UserError(f"{location}: there is no latent {name!r}. This agent has mu1 to mu{n}.")
        if type(value) not in (int, float) or not abs(value) <= MAX_VALUE:
            raise UserError(f"{location}: {name} must be a number from -{MAX_VALUE} to {MAX_VALUE}, not {value!r}.")
        if not np.isnan(row[int(name[2:]) - 1]):
            raise UserError(f"{location}: {name} is given twice. Keep one.")
        row[int(name[2:]) - 1] = value
    return row


def parse_assignments(assignments: list[str], n: int) -> np.ndarray:
    """Convert ["mu1=3", "mu2=-5"] to a constant schedule that lasts for a whole episode."""
    try:
        pairs = [(name, float(value)) for name, value in (text.split("=") for text in assignments)]
    except ValueError:
        raise UserError(f"--set takes pairs such as mu1=3 mu2=-5, not {' '.join(assignments)!r}.") from None
    return np.broadcast_to(parse_row(pairs, n, "--set"), (MAX_EPISODE_STEPS, n))


def parse_entries(entries: Any, n: int, path: Path) -> np.ndarray:
    """Convert a file's entries, each a tuple of (key, value) pairs, to a schedule."""
    if not isinstance(entries, list) or not entries:
        raise UserError(f'{path} must hold a list of entries, such as [{{"steps": 2, "mu1": 3}}].')
    rows: list[np.ndarray] = []
    for number, entry in enumerate(entries, start=1):
        location = f"{path}, entry {number}"
        steps = [value for name, value in entry if name == "steps"] if isinstance(entry, tuple) else []
        if len(steps) != 1:
            raise UserError(f'{location}: needs "steps" exactly once, as in {{"steps": 2, "mu1": 3}}.')
        if type(steps[0]) not in (int, float) or not steps[0] >= 1 or steps[0] % 1 != 0:
            raise UserError(f'{location}: "steps" must be a positive integer, not {steps[0]!r}.')
        if len(rows) + steps[0] > MAX_EPISODE_STEPS:
            raise UserError(f"{location}: the schedule exceeds the limit of {MAX_EPISODE_STEPS:,} steps.")
        rows += [parse_row([pair for pair in entry if pair[0] != "steps"], n, location)] * int(steps[0])
    return np.array(rows)


def load_schedule(path: Path, agent: Agent, reach: bool = False) -> tuple[np.ndarray, bool]:
    """Return a file's schedule, and whether to run it by reaching. `reach` is the mode of a plain list."""
    if not os.path.isfile(path) or path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} must be a schedule file of at most {MAX_FILE_BYTES // 10**6} MB. Check --schedule.")
    with translate_os_errors(f"read {path}"):
        content = path.read_bytes()
    try:
        document = json.loads(content, object_pairs_hook=tuple)  # pairs preserve duplicate keys
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    pairs = document if isinstance(document, tuple) else [("mode", MODES[reach]), ("entries", document)]
    fields, digest = dict(pairs), hash_agent(agent)
    if len(fields) < len(pairs) or fields.keys() - {"mode", "agent", "entries"}:
        raise UserError(f'{path} may have the keys "mode", "agent" and "entries", once each, but has {[*fields]}.')
    if (mode := fields.get("mode")) not in MODES:
        raise UserError(f'{path}: "mode" must be "clamp" or "reach", not {mode!r}.')
    if fields.get("agent", digest) != digest:
        raise UserError(f'{path} was made for another agent. To run it anyway, set its "agent" to "{digest}".')
    if mode == "clamp" and reach:
        fix = "Remove --reach." if agent.settings.has_policy else "This model has no policy, so it can only reach."
        raise UserError(f'{path} has the mode "clamp", so its values are not targets. {fix}')
    return parse_entries(fields.get("entries"), agent.n, path), mode == "reach"


def format_schedule(schedule: np.ndarray, agent: Agent, reach: bool) -> str:
    """Serialize `schedule`, with one entry for each run of equal rows."""
    rows = ({f"mu{i + 1}": x for i, x in enumerate(row) if not np.isnan(x)} for row in schedule.tolist())
    entries = ",\n ".join(json.dumps({"steps": len(list(run)), **row}) for row, run in groupby(rows))
    return f'{{"mode": "{MODES[reach]}", "agent": "{hash_agent(agent)}", "entries": [\n {entries}\n]}}\n'
