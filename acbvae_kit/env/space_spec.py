"""Gymnasium spaces as plain data that fits in a checkpoint, so that a trained agent needs no environment."""

from typing import Any

import numpy as np

from acbvae_kit.errors import UserError

SpaceSpec = dict[str, Any]
MAX_STATE_SIZE = 256 * 256 * 3  # elements in one observation


def serialize_space(space: Any) -> SpaceSpec:
    from gymnasium import spaces  # imported here, so that loading an agent does not load Gymnasium

    dtype = str(space.dtype)
    match space:
        case spaces.Box():
            if space.low.size > MAX_STATE_SIZE:
                raise UserError(f"A Box of shape {space.shape} is past the limit of {MAX_STATE_SIZE:,} numbers.")
            low, high = (b.flat[0].item() if (b == b.flat[0]).all() else b.tolist() for b in (space.low, space.high))
            spec = dict(kind="Box", low=low, high=high, shape=list(space.shape), dtype=dtype)
            # The bounds of an image differ at most between channels. The key records the decision, so that
            # a checkpoint without it keeps the interpretation that it was trained with.
            corner = np.s_[:1, :1] if len(space.shape) == 3 and space.shape[2] < space.shape[0] else np.s_[..., :1, :1]
            is_table = is_image(spec) and any((bound != bound[corner]).any() for bound in (space.low, space.high))
            return spec | ({"is_table": True} if is_table else {})
        case spaces.Discrete():
            return dict(kind="Discrete", n=int(space.n), start=int(space.start), dtype=dtype)
        case spaces.MultiDiscrete():
            return dict(kind="MultiDiscrete", nvec=space.nvec.tolist(), start=space.start.tolist(), dtype=dtype)
        case spaces.MultiBinary():
            return dict(kind="MultiBinary", n=np.array(space.n).tolist(), dtype=dtype)
        case spaces.Tuple():
            return dict(kind="Tuple", spaces=[serialize_space(part) for part in space])
        case spaces.Dict():
            return dict(kind="Dict", spaces=[[key, serialize_space(part)] for key, part in space.items()])
    raise UserError(f"{type(space).__name__} spaces are not supported. Wrap the environment so that it uses a Box.")


def deserialize_space(spec: SpaceSpec) -> Any:
    from gymnasium import spaces

    dtype = spec.get("dtype", "int64")
    match spec["kind"]:
        case "Box":
            return spaces.Box(*(np.full(spec["shape"], spec[bound], dtype) for bound in ("low", "high")), dtype=dtype)
        case "Discrete":
            return spaces.Discrete(spec["n"], start=spec["start"], dtype=dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(spec["nvec"], start=spec["start"], dtype=dtype)
        case "MultiBinary":
            return spaces.MultiBinary(spec["n"])
        case "Tuple":
            return spaces.Tuple(map(deserialize_space, spec["spaces"]))
    return spaces.Dict([(key, deserialize_space(part)) for key, part in spec["spaces"]])


def get_bounds(spec: SpaceSpec) -> list[float]:
    return [float(np.min(spec["low"])), float(np.max(spec["high"]))]


def list_parts(spec: SpaceSpec) -> list[Any]:
    """Return the (key, spec) pairs of a Dict or a Tuple, in flattening order. Other spaces have none."""
    return spec["spaces"] if spec["kind"] == "Dict" else list(enumerate(spec.get("spaces", [])))


def get_layout(spec: SpaceSpec) -> list[Any]:
    """Return everything that determines which element of a flattened observation means what."""
    own = [spec.get(key) for key in ("kind", "shape", "n", "nvec", "start")]
    return own + [(key, get_layout(part)) for key, part in list_parts(spec)]


def is_image(spec: SpaceSpec) -> bool:
    """Return whether `spec` is a bounded Box of shape (H, W), (H, W, C) or (C, H, W), with H, W ≥ 16."""
    shape = spec["shape"] if spec["kind"] == "Box" and not spec.get("is_table") else []
    if len(shape) not in (2, 3) or min(shape[-2], max(shape[0], shape[-1])) < 16:
        return False
    return get_bounds(spec)[1] - get_bounds(spec)[0] <= 2**16


def has_hidden_image(spec: SpaceSpec) -> bool:
    """Return whether an image would be read as a vector: inside a Dict or Tuple, in a stack, or without bounds."""
    shape = [] if is_image(spec) or spec.get("is_table") else spec.get("shape", [])
    in_parts = any(is_image(part) or has_hidden_image(part) for _, part in list_parts(spec))
    return in_parts or (len(shape) > 2 and sorted(shape)[-2] >= 16)
