"""From the arguments of `train` to an agent and its dataset, for a new run or a resumed one."""

import contextlib
import inspect
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import acbvae
from acbvae import Agent
from acbvae_kit import files, presets, runtime
from acbvae_kit.data import checkpoints, sources
from acbvae_kit.data.dataset import TransitionDataset, load_dataset
from acbvae_kit.env.registry import EnvSource
from acbvae_kit.errors import UserError
from acbvae_kit.settings import FIXED_BETA, SETTING_FIELDS, format_flag
from envs import VecEnv, concatenate_transitions

Setup = tuple[Agent, TransitionDataset | None, dict[str, Any]]  # the last is the checkpoint's contents


def normalize_flags(env: EnvSource, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords as plain values: a checkpoint cannot hold NumPy scalars, and 1e6 is a float."""
    if not (isinstance(env, str) or callable(env)):
        raise UserError("env must be an id, or a function that makes the environment: lambda: gym.make(...).")
    flags = {name: value.item() if isinstance(value, np.generic) else value for name, value in keywords.items()}
    for name in flags.keys() & SETTING_FIELDS.keys():
        if type(SETTING_FIELDS[name].default) is int and isinstance(flags[name], float) and flags[name].is_integer():
            flags[name] = int(flags[name])
    if flags.get("data"):
        flags["data"] = str(Path(flags["data"]).resolve())
    return flags | ({"env": sources.FACTORY_ID if callable(env) else env} if env else {})


def check_flags_apply(agent: Agent, flags: dict[str, Any]) -> None:
    """Reject a setting that would be ignored. Turning one off with 0 is always allowed."""
    settings, is_image = agent.settings, agent.preprocessor.is_image
    in_scope = {
        "vectors": not is_image,
        "images": is_image,
        "convolutions": is_image and settings.channels,
        "attention": is_image and settings.channels and settings.attention and not settings.frame_diff_gain,
        "Atari": agent.preprocessor.is_atari,
        "the layered decoder": agent.layered_decoder,
        "policies": settings.has_policy,
        "continuous policies": settings.has_policy and agent.action_codec.is_continuous,
        "PPO": settings.algo == "ppo",
    }
    for name, spec in SETTING_FIELDS.items():
        if flags.get(name) and (scope := spec.metadata.get("scope")) and not in_scope[scope]:
            raise UserError(f"{format_flag(name)} applies only to {scope}, so it has no effect on this run. Omit it.")


def identify_code(model_class: type[Agent]) -> str:
    """Hash the source of the model and of training, without comments, so that compare.py can tell edits apart."""
    root = Path(acbvae.__file__).parent
    paths = [root / "acbvae.py", root / "train.py", Path(__file__).with_name("auxiliary_losses.py")]
    texts = [path.read_text("utf-8") for path in [*paths, *sorted(root.glob("acbvae_kit/nn/*.py"))]]
    for base in model_class.__mro__[: model_class.__mro__.index(Agent)]:
        # A script or notebook also contains the call to `train`, with its seed, so only the methods count there.
        parts = vars(base).values() if base.__module__ == "__main__" else [sys.modules[base.__module__]]
        for part in parts:
            with contextlib.suppress(OSError, TypeError):  # not every attribute has source code
                texts.append(inspect.getsource(part))
    return files.compute_sha256(re.sub(r"(^|\s)#.*|\s", "", "\n".join(texts)).encode())


def derive_action_scale(agent: Agent, dataset: TransitionDataset | None, scale_beta: bool) -> None:
    """Lower action_scale to twice an action's effect on the standardized state, so that μ stays near the prior."""
    with runtime.use_seed(0):  # every seed of an experiment must get the same settings
        if dataset:
            sample = dataset.sample(64, 16)
        else:
            with VecEnv(agent.env, 16, [0, 5], cores=1) as envs:
                sample = concatenate_transitions([envs.step(agent.action_codec.sample_uniform(16)) for _ in range(64)])
    a, s, next_s = agent.action_codec.to_vector(sample.action).numpy(), sample.obs, sample.next_obs
    a, s, next_s = (x.reshape(len(x), -1)[sample.valid].astype(float) for x in (a, s, next_s))
    # Least squares: (s′ − s) / std ≈ a·effects + s·dynamics + constant
    std = np.where(np.ptp(s, axis=0) > 0, s.std(0), np.inf)
    inputs = np.hstack([a, s / std])
    effects = np.linalg.lstsq(inputs - inputs.mean(0), (next_s - s) / std, rcond=1e-5)[0][: agent.m]  # (m, D)
    settings = agent.settings
    ratio = np.clip(2 * np.sqrt(np.square(effects).sum(1).mean()) / settings.action_scale, 0.05, 1)
    settings.action_scale = float(f"{settings.action_scale * ratio:.2g}")
    if scale_beta:  # σ is proportional to √β, so this preserves the action's signal-to-noise ratio
        settings.beta = float(f"{settings.beta * ratio**2:.2g}")


def create_new_agent(
    env: EnvSource, model: type[Agent] | str | None = None, paper: bool = False, **keywords: Any
) -> Setup:
    flags = normalize_flags(env, keywords) | ({"model": acbvae.get_model_name(model)} if model else {})
    if not (env or flags.get("data")):
        raise UserError("Give --env ID (try --env HalfCheetah-v4) or --data FILE.npz.")
    dataset = load_dataset(flags["data"]) if flags.get("data") else None
    family, obs_spec, action_spec = dataset.inspect() if dataset else sources.inspect_env(env)
    settings = presets.resolve_settings(family, flags, paper)
    model_class = acbvae.get_model_class(model or settings.model)
    obs_spec = obs_spec if dataset else sources.calibrate_env(env, obs_spec, action_spec)
    # With more threads, the last digits of the initial weights would depend on the number of cores.
    with runtime.use_seed(settings.seed), runtime.use_threads(1):
        agent = acbvae.create_agent(model_class, settings, obs_spec, action_spec)
    check_flags_apply(agent, flags)
    agent.env, agent.source_identity = env, sources.identify_source(dataset or env)
    dataset = dataset and dataset.split()[0]
    if paper:
        print(presets.describe_paper_settings(family, flags, agent.settings))
    elif not (agent.preprocessor.is_image or "action_scale" in flags):
        derive_action_scale(agent, dataset, scale_beta="beta" not in flags and settings.model not in FIXED_BETA)
    return agent, dataset, {}


def resume_agent(
    path: Path, env: EnvSource, model: type[Agent] | str | None = None, paper: bool = False, **keywords: Any
) -> Setup:
    flags, agent, saved = normalize_flags(env, keywords), acbvae.load(path, model), checkpoints.read_checkpoint(path)
    changed = [name for name, value in flags.items() if value != agent.settings.to_dict().get(name)] + ["paper"] * paper
    for name in sorted(set(changed) - {"steps", "env", "data"}):
        raise UserError(f"--resume keeps the settings in {path}. Omit {format_flag(name)}.")
    dataset = sources.reopen_source(agent, env, flags.get("data"))
    previous_identity, agent.source_identity = agent.source_identity, sources.identify_source(dataset or agent.env)
    if previous_identity not in ("", agent.source_identity):
        print(f"Warning: The environment or dataset has changed since {path} was saved. Training uses the new one.")
    if "log" in saved and flags.get("steps", np.inf) <= saved["log"][-1, 0] - agent.settings.batch_size:
        raise UserError(f"{path} has already had {saved['log'][-1, 0]:,.0f} steps. --steps is the total to reach.")
    agent.settings = replace(agent.settings, **{name: flags[name] for name in changed})
    return agent, dataset, saved
