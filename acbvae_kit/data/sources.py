"""An agent's source, which is an environment or a dataset: inspect it, identify it and reopen it."""

import hashlib
import os
import re
from typing import Protocol

from acbvae_kit.cli import format_retry_hint
from acbvae_kit.data import dataset
from acbvae_kit.env.atari import AtariEnvGroup, get_emulator_options
from acbvae_kit.env.calibration import calibrate_space, format_range, have_same_units, sample_observations
from acbvae_kit.env.identity import hash_env
from acbvae_kit.env.registry import EnvSource, find_spec, get_env_package, get_names, make_env
from acbvae_kit.env.space_spec import SpaceSpec, get_bounds, get_layout, has_hidden_image, is_image, serialize_space
from acbvae_kit.env.wrappers import list_layers
from acbvae_kit.errors import UserError
from acbvae_kit.nn.preprocessing import ActionCodec, ObservationPreprocessor
from acbvae_kit.presets import PRESETS
from acbvae_kit.settings import Settings

FACTORY_ID = "<function>"  # the value of settings.env for a factory, which has no id
# With \ read as /: Windows's //host, //?/UNC and /??/UNC; Unix's automount directories; a URL.
NETWORK_PATH = re.compile(r"\s*/[/?]|/(net|network|afs|smb|proc)/|\w\w+://", re.IGNORECASE)


class AgentLike(Protocol):
    """The part of `acbvae.Agent` that this lower layer needs."""

    settings: Settings
    preprocessor: ObservationPreprocessor
    action_codec: ActionCodec
    env: EnvSource
    source_identity: str


def inspect_env(env: EnvSource) -> dataset.Problem:
    """Return an environment's preset family, observation space and action space."""
    if get_env_package(env) == "atari":
        game, name = AtariEnvGroup(env, range(1)), find_spec(env).kwargs["game"].title()
        frames = serialize_space(game.observation_space) | {"stacked": True}
        return name if name in PRESETS else "atari", frames, serialize_space(game.action_space)
    with make_env(env, flatten=False) as instance:
        observations, actions = serialize_space(instance.observation_space), serialize_space(instance.action_space)
    if bypassed := [type(layer).__name__ for layer in list_layers(instance) if hasattr(layer, "is_bypassed")]:
        observations["bypassed"] = bypassed
    # The class determines the family, because a user can register anything under any id.
    module, name = type(instance.unwrapped).__module__, type(instance.unwrapped).__name__.removesuffix("Env")
    if module == "dsprites_env":
        return "DSpritesColor" if "hue" in instance.unwrapped.factor_names else "DSprites", observations, actions
    if module.startswith("gymnasium.envs.mujoco") and not is_image(observations):
        return name if name in PRESETS else "mujoco", observations, actions
    return "image" if is_image(observations) else "vector", observations, actions


def calibrate_env(env: EnvSource, observations: SpaceSpec, actions: SpaceSpec) -> SpaceSpec:
    """Before a new run, reject an environment that would be misread, and measure its observations."""
    if get_env_package(env) == "atari":
        if not isinstance(skip := find_spec(env).kwargs.get("frameskip", 4), int):
            fix = "Use an id with a fixed frame skip, such as BreakoutNoFrameskip-v4 or ALE/Breakout-v5."
            raise UserError(f"{env} asks for frameskip={skip}, which the vectorized emulator does not support. {fix}")
        return observations
    if has_hidden_image(observations):
        raise UserError(
            "The observations hold an image, but would be read as a vector. An image is one bounded Box of shape "
            "(H, W), (H, W, C) or (C, H, W).\nMake it so with gymnasium.wrappers.TransformObservation "
            "(for a stack, ReshapeObservation), or ask for a vector with FlattenObservation."
        )
    if is_image(observations) and len(set(get_bounds(observations))) == 1:
        raise UserError("The observation_space allows only one constant image. Check its low and high.")
    sizes = ActionCodec(actions).m, ObservationPreprocessor(observations).size  # both reject unsupported spaces
    rows, _ = sample_observations(env)
    for kind, names, size in zip(("action", "observation"), get_names(env), sizes, strict=False):
        if names and len(names) != size:
            raise UserError(f"{kind}_names has {len(names)} names, but the {kind} has {size} elements. Fix either.")
    return calibrate_space(observations, rows)


def identify_source(source: EnvSource | dataset.TransitionDataset) -> str:
    """Return a hash that is equal for equal problems, whatever the seed, the process and the file's location."""
    if isinstance(source, dataset.TransitionDataset):
        return source.sha256
    if get_env_package(source) == "atari":
        return hashlib.sha256(repr(get_emulator_options(source)).encode()).hexdigest()
    return hash_env(source)


def describe_problem(agent: AgentLike) -> str:
    """Return one line that says how the observations and actions were interpreted."""
    preprocessor, space, codec = agent.preprocessor, agent.preprocessor.space, agent.action_codec
    if preprocessor.is_image:
        states = f"images of shape {preprocessor.obs_shape}, from {format_range([preprocessor.low, preprocessor.high])}"
    else:
        states = f"vectors of shape {preprocessor.obs_shape}"
        states += "" if space["kind"] == "Box" else f" (a flattened {space['kind']})"
        states += f", seen from {format_range(space['seen'])}" if "seen" in space else ""
    if preprocessor.is_atari:
        options = get_emulator_options(agent.env)
        states += f", {options['frameskip']} frames a step, sticky actions {options['repeat_action_probability']:g}"
    if "bypassed" in space:
        states += f", raw: acbvae normalizes by itself and bypasses {', '.join(space['bypassed'])}"
    actions = codec.space["kind"]
    if codec.is_continuous:
        actions = f"continuous, from {format_range(get_bounds(codec.space))}"
    return f"States: {states}. Actions: {actions}. m = {codec.m} of n = {agent.settings.latents} latents."


def reopen_source(
    agent: AgentLike, env: EnvSource | None = None, data: str | None = None, held_out: bool = False
) -> dataset.TransitionDataset | None:
    """Set `agent.env`, or return the dataset's training rows (its evaluation rows if `held_out`).

    `env` and `data` are the user's arguments, if any. They take precedence over the checkpoint's settings.
    """
    settings, env = agent.settings, env or agent.env
    if env and env != settings.env and not (settings.env and (callable(env) or settings.env == FACTORY_ID)):
        raise UserError(f"This checkpoint was trained on {settings.env or 'a dataset'!r}, not {env}. Check --env.")
    if settings.data:
        return reopen_dataset(agent, data, held_out)
    if data:
        raise UserError("This checkpoint was trained in an environment. Leave out --data.")
    if settings.env == FACTORY_ID and not env:
        raise UserError("This checkpoint's environment came from a function. Give it as env=, or an id with --env.")
    if ":" in settings.env and not env:  # importing a module runs its code, which only the user may request
        fix = format_retry_hint("env", settings.env if settings.env.isprintable() else ascii(settings.env))
        raise UserError(f"This checkpoint's environment is in a Python module. If you trust that module, {fix}")
    _, observations, actions = inspect_env(env or settings.env)
    same_actions = all(actions.get(key) == value for key, value in agent.action_codec.space.items() if key != "dtype")
    if get_layout(observations) != get_layout(agent.preprocessor.space) or not same_actions:
        raise UserError(f"The spaces of {settings.env} no longer match this checkpoint's. Restore them, or retrain.")
    if "NormalizeObservation" in observations.get("bypassed", ()) and not agent.source_identity:
        raise UserError("This checkpoint was trained with NormalizeObservation, whose statistics it lacks. Retrain it.")
    agent.env = env or settings.env
    return None


def reopen_dataset(agent: AgentLike, user_path: str | None, held_out: bool) -> dataset.TransitionDataset:
    path, trained = user_path or agent.settings.data, agent.preprocessor.space
    # A path from a checkpoint is untrusted: merely looking it up must not contact another computer.
    if not user_path and any(NETWORK_PATH.match(x.replace("\\", "/")) for x in (path, os.path.abspath(path))):
        raise UserError("This checkpoint's dataset is on a network share. Give its location with --data.")
    rows = dataset.load_dataset(path)
    if agent.source_identity not in ("", rows.sha256) and not user_path:
        raise UserError(f"{path} has changed since this checkpoint was trained on it. To use it anyway, give --data.")
    _, observations, actions = rows.inspect()
    if observations["shape"] != trained["shape"]:
        raise UserError(f"The spaces of {path} no longer match this checkpoint's.")
    # A checkpoint without "seen" has only bounds, which for uint8 are always 0 and 255.
    observed = observations["seen"] if "seen" in trained or trained["dtype"] != "uint8" else get_bounds(observations)
    ranges = {"observations": (observed, trained.get("seen") or get_bounds(trained))}
    if actions["kind"] == agent.action_codec.space["kind"] == "Box":
        ranges["actions"] = get_bounds(actions), get_bounds(agent.action_codec.space)
    for kind, (new, old) in ranges.items():
        if not have_same_units(new, old, agent.preprocessor.is_image and kind == "observations"):
            found = f"from {format_range(new)}, but training's from {format_range(old)}"
            raise UserError(f"The {kind} in {path} run {found}. Scale them.")
    if held_out and user_path and rows.sha256 != agent.source_identity:
        return rows.select_valid_rows()  # the agent was trained on none of this file
    return rows.split()[1 if held_out else 0]
