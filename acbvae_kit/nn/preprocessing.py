"""Conversion between an environment's observations and actions and the model's tensors."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acbvae_kit.env.space_spec import MAX_STATE_SIZE, SpaceSpec, deserialize_space, is_image
from acbvae_kit.errors import UserError

MAX_ACTION_SIZE = 512  # m
INPUT_CLIP = 10  # standard deviations


class RunningMeanStd(nn.Module):
    """The mean and variance of all samples so far. They are buffers, so they are saved with the weights."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, x: Tensor) -> None:
        if not len(x):
            return
        self.count += len(x)
        weight, mean = len(x) / self.count, x.mean(0)
        delta = mean - self.mean
        # Pooled variance = the weighted mean of the two variances + the variance of the two means.
        self.variance = self.variance.lerp((x - mean).square_().mean(0), weight) + weight * (1 - weight) * delta**2
        self.mean = self.mean + weight * delta

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()


class ObservationPreprocessor(nn.Module):
    """Observations ⇄ the states s that the networks read and predict.

    A vector becomes (B, D), standardized. An image becomes (B, C, H, W), in [0, 1]. Where the declared
    space is not enough for that, calibration adds the keys `origin` and `unit`, or `pixels`, to the spec.
    """

    low: float  # the value of a black pixel
    high: float  # the value of a white pixel

    def __init__(self, space: SpaceSpec) -> None:
        super().__init__()
        self.space, self.is_image = space, is_image(space)
        self.is_atari: bool = space.get("stacked", False)
        self.is_frame_stack = self.is_atari  # the input is four frames, and the target is the next frame
        self.stochastic_eval = self.is_atari  # a deterministic Atari policy can loop forever, so evaluation samples
        if space["kind"] == "Box":
            self.obs_shape = tuple(space["shape"])
        else:
            from gymnasium.spaces import flatdim  # loading an agent for a Box needs no Gymnasium

            self.obs_shape = (flatdim(deserialize_space(space)),)
        self.size = math.prod(self.obs_shape)
        if self.size > MAX_STATE_SIZE:
            raise UserError(f"A flattened observation is past the limit of {MAX_STATE_SIZE:,} numbers.")
        self.shape: tuple[int, ...] = (self.size,)
        if "origin" in space:
            self.origin, self.unit = (np.reshape(space[key], self.obs_shape) for key in ("origin", "unit"))
        if self.is_image:
            self.low, self.high = space.get("pixels") or (float(np.min(space["low"])), float(np.max(space["high"])))
            self.channels_last = len(self.obs_shape) == 3 and self.obs_shape[2] < self.obs_shape[0]
            self.shape = tuple(self.forward(torch.zeros(1, *self.obs_shape)).shape[1:])
        self.target_shape = (1, *self.shape[1:]) if self.is_frame_stack else self.shape
        self.moments = RunningMeanStd(self.shape)

    @property
    def device(self) -> torch.device:
        return self.moments.mean.device

    def get_mean(self) -> Tensor:
        return self.moments.mean

    def preprocess(self, obs: Any) -> Tensor:
        """Convert a batch of observations, as the environment returns them, to s."""
        return self.forward(self.to_tensor(obs))

    def to_tensor(self, obs: Any) -> Tensor:
        """Convert a batch of observations to uint8 or float32, which every device supports, without scaling."""
        if self.space["kind"] != "Box" and not (isinstance(obs, np.ndarray) and obs.shape[1:] == self.obs_shape):
            from gymnasium.spaces import flatten
            from gymnasium.vector.utils import batch_space, iterate

            space = deserialize_space(self.space)
            obs = np.array([flatten(space, row) for row in iterate(batch_space(space), obs)])
        obs = np.asarray(obs)
        if obs.shape[1:] != self.obs_shape:
            raise UserError(f"Expected a batch of shape (B, *{self.obs_shape}), got {obs.shape}; try obs[None].")
        if "origin" in self.space:
            obs = (obs - self.origin) / self.unit  # in float64, before float32 rounds away the significant digits
        obs = obs.astype(np.uint8 if obs.dtype == np.uint8 else np.float32, order="C", copy=not obs.flags.writeable)
        return torch.from_numpy(obs).to(self.device)

    def forward(self, obs: Tensor, clip: bool = True) -> Tensor:
        """Scale the result of `to_tensor`. Clipping bounds a network's input, but would falsify a target."""
        if not self.is_image:
            s = (obs.reshape(len(obs), *self.shape).float() - self.moments.mean) / self.moments.std
            return s.clamp_(-INPUT_CLIP, INPUT_CLIP) if clip else s
        if not self.channels_last:  # convolutions are fastest on that layout, and `stack` is the fastest transpose
            obs = torch.stack(obs.reshape(len(obs), -1, *obs.shape[-2:]).unbind(1), dim=3)  # (B, H, W, C)
        s = obs.permute(0, 3, 1, 2).to(torch.float32, copy=True)
        s = (s.sub_(self.low) if self.low else s).div_(self.high - self.low)
        return s.clamp_(0, 1) if "pixels" in self.space else s

    def update_statistics(self, obs: Tensor) -> None:
        """Add a rollout to the running statistics. For images, about 60 of its frames are enough."""
        if "pixels" in self.space:  # this range is only the one observed so far, so it can widen
            low, high = min(self.low, obs.min().item()), max(self.high, obs.max().item())
            self.moments.mean.mul_((self.high - self.low) / (high - low)).add_((self.low - low) / (high - low))
            self.low, self.high, self.space = low, high, self.space | {"pixels": [low, high]}
        self.moments.update(self(obs[:: len(obs) // 61 + 1]) if self.is_image else obs.reshape(-1, self.size).float())

    def get_newest_frame[Array: (Tensor, np.ndarray)](self, s: Array) -> Array:
        """Return the part of a state that the decoder predicts: all of it, or the last frame of a stack."""
        return s[..., -1:, :, :] if self.is_frame_stack else s

    def get_newest_obs(self, obs: np.ndarray) -> np.ndarray:
        """Return that part of a batch of observations, in the layout of `Agent.predict`."""
        return obs[:, -1] if self.is_frame_stack else obs

    def append_prediction(self, obs: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        """Return the observation that follows `obs` if `prediction` is correct."""
        return np.concatenate([obs[:, 1:], prediction[:, None]], axis=1) if self.is_frame_stack else prediction

    def to_env(self, output: Tensor) -> np.ndarray:
        """Convert the decoder's output to observations, in the environment's units and layout."""
        if self.is_image:
            pixels = output.sigmoid()
            obs = self.low + (self.high - self.low) * (pixels.permute(0, 2, 3, 1) if self.channels_last else pixels)
        else:
            obs = self.moments.mean + self.moments.std * output
        array = obs.reshape(len(obs), *self.obs_shape[1 if self.is_frame_stack else 0 :]).cpu().numpy()
        return self.origin + self.unit * array if "origin" in self.space else array


class ActionCodec:
    """The policy's raw actions → legal actions → the vector a ∈ ℝᵐ that the action map adds to z.

    space           raw action                    a
    Box             m real numbers                the action, with its bounds scaled to ±1
    Discrete        one index                     one-hot
    MultiBinary     an index for each component   the bits
    MultiDiscrete   an index for each component   one-hot for each component; but one that ranges
                                                  from −k to k is ordinal, and gets one signed entry
    """

    dtype: np.dtype[Any]

    def __init__(self, space: SpaceSpec) -> None:
        self.space, kind = space, space["kind"]
        self.is_continuous = kind == "Box"
        self.dtype = np.dtype(space.get("dtype", "int8" if kind == "MultiBinary" else "int64"))
        if self.is_continuous:
            self.shape = tuple(space["shape"])
            self.low, self.high = (np.full(self.shape, space[bound], float).ravel() for bound in ("low", "high"))
            is_bounded = (self.low > -1e30) & (self.high < 1e30)
            # If a bound is missing, ±1 maps to 1 on either side of the legal value nearest to 0.
            origin = np.clip(0, self.low, self.high)
            low, high = np.where(is_bounded, self.low, origin - 1), np.where(is_bounded, self.high, origin + 1)
            self.center, self.radius = (low + high) / 2, np.maximum((high - low) / 2, 1e-12)
            self.m = self.component_count = self.output_size = len(self.low)
        elif kind in ("Discrete", "MultiDiscrete", "MultiBinary"):
            sizes = np.full(space["n"], 2) if kind == "MultiBinary" else np.array(space.get("nvec", space.get("n")))
            self.shape, self.sizes = sizes.shape, sizes.ravel()
            self.start = np.full(sizes.shape, space.get("start", 0)).ravel()
            self.is_ordinal = ((kind == "MultiDiscrete") & (self.sizes == 1 - 2 * self.start)) | (kind == "MultiBinary")
            self.widths = np.where(self.is_ordinal, 1, self.sizes)  # the entries of a that each component occupies
            self.m, self.component_count = int(self.widths.sum()), len(self.sizes)
            self.output_size = self.component_count * int(self.sizes.max())
        else:
            raise UserError(f"{kind} actions are not supported. Use Box, Discrete, MultiDiscrete or MultiBinary.")
        # An indicator is an entry of a that is 0 or 1, so it cannot lower its own latent.
        self.has_indicators = not self.is_continuous and not (self.is_ordinal & (self.start < 0)).all()
        if self.m > MAX_ACTION_SIZE:
            raise UserError(f"The action has {self.m:,} entries, past the limit of {MAX_ACTION_SIZE}.")

    def reshape_logits(self, logits: Tensor) -> Tensor:
        """Return the policy's output as (B, components, options), with the padding options masked out."""
        logits = logits.view(len(logits), self.component_count, -1)
        is_padding = np.arange(logits.shape[2]) >= self.sizes[:, None]
        return logits + logits.new_tensor(-1e9 * is_padding) if is_padding.any() else logits

    def to_env(self, raw_action: Tensor) -> np.ndarray:
        action = raw_action.cpu().numpy()[:, : self.component_count]  # a policy on z appends its ε
        if self.is_continuous:
            action = np.minimum(np.maximum(self.center + self.radius * action, self.low), self.high)
            action = action if self.dtype.kind == "f" else action.round()
        else:
            action = self.start + action
        return action.astype(self.dtype).reshape(len(action), *self.shape)

    def sample_uniform(self, count: int) -> np.ndarray:
        """Return `count` legal actions, uniformly at random."""
        if self.is_continuous:
            return self.to_env(2 * torch.rand(count, self.m) - 1)
        return self.to_env((torch.rand(count, len(self.sizes), dtype=torch.float64) * torch.tensor(self.sizes)).long())

    def to_vector(self, action: np.ndarray) -> Tensor:
        """Return a, (B, m), for a batch of legal actions."""
        if np.ndim(action) == 0 or np.size(action) != len(action) * math.prod(self.shape):
            raise UserError(f"Expected a batch of actions of shape {self.shape}, got {np.shape(action)}.")
        action = np.reshape(action, (len(action), -1))
        if self.is_continuous:
            return torch.tensor((action - self.center) / self.radius, dtype=torch.float32)
        if not ((action >= self.start) & (action < self.start + self.sizes)).all():
            raise UserError(f"An action lies outside the agent's space, {self.space}.")
        indices = torch.from_numpy((action - self.start).astype(int))
        return self.average_options(F.one_hot(indices, int(self.sizes.max())).float())

    def find_nearest(self, a: np.ndarray, default_action: Any = None, effects: np.ndarray | None = None) -> np.ndarray:
        """Return the legal actions whose vectors are nearest to a, (B, m). NaN selects `default_action`, or 0.

        With `effects`, (m, m), setting entry i counts as the vector effects[i] instead of the unit vector.
        """
        if effects is not None and self.has_indicators:
            # These scores make the rule below minimize ‖a − effects[i]‖ over the entries of a that are not NaN.
            overlap = ~np.isnan(a) @ np.square(effects).T  # (B, m)
            a = np.where(np.isnan(a) & (overlap < 0.01), np.nan, np.nan_to_num(a) @ effects.T + (1 - overlap) / 2)
        default = np.zeros_like(a) if default_action is None else self.to_vector(default_action).numpy()
        filled = np.where(np.isnan(a), default, a)
        if self.is_continuous:
            return self.to_env(torch.from_numpy(filled))
        # Setting entry i of a one-hot reduces the squared distance by aᵢ² − (aᵢ − 1)². The default breaks ties.
        gain, indices = np.where(np.isnan(a), 0, 2 * filled - 1) + 1e-6 * default, []
        offsets = self.widths.cumsum() - self.widths
        for offset, is_ordinal, start, size in zip(offsets, self.is_ordinal, self.start, self.sizes, strict=True):
            rounded = (filled[:, offset].round() - start).clip(0, size - 1)
            indices.append(rounded if is_ordinal else gain[:, offset : offset + size].argmax(1))
        return self.to_env(torch.from_numpy(np.stack(indices, axis=1)))

    def compute_mean_vector(self, distribution: Any) -> Tensor:
        """Return the expected a under a policy's distribution; for a Gaussian, its clipped mean."""
        if self.is_continuous:
            return self.to_vector(self.to_env(distribution.mode))
        return self.average_options(distribution.probs)

    def average_options(self, probabilities: Tensor) -> Tensor:
        """Return the expected a, given each option's probability: (B, components, options) → (B, m)."""
        components = zip(probabilities.unbind(1), self.is_ordinal, self.start, self.sizes, strict=True)
        entries = [
            p[:, :size] @ torch.arange(start, start + size).float()[:, None] if is_ordinal else p[:, :size]
            for p, is_ordinal, start, size in components
        ]
        return torch.cat(entries, dim=1)
