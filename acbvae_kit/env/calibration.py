"""Measure observations before training. A space gives only their bounds, and scaling needs their real range."""

import numpy as np

from acbvae_kit.env.registry import EnvSource, get_env_package, is_stock_env, make_env
from acbvae_kit.env.space_spec import SpaceSpec, get_bounds, is_image, serialize_space
from acbvae_kit.env.validation import check_api_version
from acbvae_kit.env.validity import TransitionValidator
from acbvae_kit.env.wrappers import call_with_rng
from acbvae_kit.errors import UserError

STEP_COUNT, EPISODE_LENGTH = 200, 50  # of the random rollout
MAX_SAMPLE_SIZE = 5_000_000  # statistics use at most this many numbers
DIVERGENCE_MESSAGE = "The MuJoCo simulation diverged and reset itself. Lower its timestep or its actuator gears."


def sample_observations(env: EnvSource) -> tuple[np.ndarray, TransitionValidator]:
    """Return the valid observations of a short random rollout, and a validator that is fitted to them."""
    observations, done = [], True
    with make_env(env) as instance:
        call_with_rng(np.random.MT19937(0), check_api_version, instance)
        space = instance.observation_space
        for t in range(min(STEP_COUNT, MAX_SAMPLE_SIZE // space.low.size)):
            if done or t % EPISODE_LENGTH == 0:
                observations.append(np.array(instance.reset(seed=t)[0]))
                instance.action_space.seed(t)
            obs, _, terminated, truncated, _ = instance.step(instance.action_space.sample())
            observations.append(np.array(obs))
            done = terminated or truncated
    rows = np.array([x.reshape(space.shape) for x in observations if np.isfinite(x).all()])  # VecEnv reports NaNs
    if not len(rows):
        raise UserError("The environment gave a NaN or infinite observation. Check its step() and reset().")
    sample = None if is_image(serialize_space(space)) else rows
    validator = TransitionValidator(sample, (space.high.astype(float) - space.low).ravel(), DIVERGENCE_MESSAGE)
    rows = rows if sample is None else rows[~validator.find_outliers(rows).any(1)]
    # Casting to the declared dtype must not round away an element's variation, as float32 does near 1e9.
    std, cast_error = rows.std(0, dtype=float), abs(rows.astype(space.dtype).astype(float) - rows).max(0)
    if ((std >= min(std.max(), 1e-4)) & (cast_error > 0.1 * std) & (rows != rows[0]).any(0)).any():
        raise UserError(
            f"The environment returns {rows.dtype} observations whose changes are lost in the {space.dtype} "
            f"that it declares. Declare its Box with dtype=np.{rows.dtype}."
        )
    return rows, validator


def create_validator(env: EnvSource) -> TransitionValidator:
    """Stock environments have no outliers, and Atari's corrupted final frames are routine."""
    if get_env_package(env) == "atari":
        return TransitionValidator(None)
    return TransitionValidator(None, 0, DIVERGENCE_MESSAGE) if is_stock_env(env) else sample_observations(env)[1]


def calibrate_space(space: SpaceSpec, *batches: np.ndarray) -> SpaceSpec:
    """Add the observed range ("seen") to `space`, and a rescaling if its declared bounds or float32 would not do."""
    low, high = float(min(x.min() for x in batches)), float(max(x.max() for x in batches))
    space = space | {"seen": [low, high]}
    if not is_image(space):
        return space | compute_rescaling(batches[0])
    # A mask of 0s and 1s in a uint8 space would be almost black, so it is scaled by the observed range.
    declared_low, declared_high = get_bounds(space)
    if low == high:  # only blank frames so far
        low, high = declared_low, max(high, declared_low + (declared_high - declared_low) / 255)
    return space | ({"pixels": [low, high]} if high - low < (declared_high - declared_low) / 4 else {})


def compute_rescaling(obs: np.ndarray) -> SpaceSpec:
    """Return an origin and a unit per element, if the offset or the scale of any is too extreme for float32."""
    x = obs[:: obs.size // MAX_SAMPLE_SIZE + 1].astype(float).reshape(-1, obs[0].size)
    origin, std = x[0], (x - x[0]).std(0)
    default_std = min(std.max(), 1) or 1
    # An element that is constant up to rounding error may vary later, so it takes the others' scale.
    rounding_error = 1e-13 * default_std + 4 * np.finfo(np.result_type(obs, np.float32)).eps * abs(origin)
    std = np.where(std > rounding_error, std, default_std)
    extreme = (abs(origin) > 1e4 * std) | (std < 1e-4) | (std > 1e6)
    rescaling = {"origin": np.where(extreme, origin, 0).tolist(), "unit": np.where(extreme, std, 1).tolist()}
    return rescaling if extreme.any() else {}


def have_same_units(first: list[float], second: list[float], is_pixel_range: bool) -> bool:
    """Return whether two ranges overlap enough. The extremes of a vector vary more than those of an image."""
    (low, inner_low), (inner_high, high) = sorted([first[0], second[0]]), sorted([first[1], second[1]])
    return inner_high - inner_low >= (0.6 if is_pixel_range else 0.15) * (high - low)


def format_range(bounds: list[float]) -> str:
    """Format a range with enough digits to distinguish its ends."""
    digits = next((k for k in range(3, 17) if len({f"{x:.{k - 1}g}" for x in bounds}) > 1), 6)
    return "{:.{k}g} to {:.{k}g}".format(*bounds, k=digits + 2 * (max(map(abs, bounds)) >= 1000))
