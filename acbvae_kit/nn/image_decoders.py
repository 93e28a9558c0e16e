"""Decoders from latents, (B, n), to one logit for each pixel, (B, C, H, W)."""

import math

import torch
from torch import Tensor, nn

from acbvae_kit.nn.layers import RELU_GAIN, create_coordinate_grid, create_mlp
from acbvae_kit.nn.preprocessing import ObservationPreprocessor
from acbvae_kit.settings import Settings


class SpatialBroadcastDecoder(nn.Module):
    """One small MLP that predicts every 4 × 4 patch of the image, from z and the patch's coordinates.

    Translating an object is then as simple as adding to a coordinate. The first layer is
    sinusoidal, which lets the network represent sharp edges.
    """

    positions: Tensor

    def __init__(self, n: int, shape: tuple[int, ...], units: int) -> None:
        super().__init__()
        self.shape, self.grid_shape = shape, (math.ceil(shape[1] / 4), math.ceil(shape[2] / 4))
        self.register_buffer("positions", create_coordinate_grid(*self.grid_shape), persistent=False)
        self.phase, self.frequency = nn.Linear(n, units), nn.Linear(2, units)
        self.layers = create_mlp(units, units, units, units, activation="silu", gain=RELU_GAIN)
        self.layers.append(nn.Linear(units, 4 * 4 * shape[0]))

    def forward(self, z: Tensor) -> Tensor:
        (colors, height, width), (rows, columns) = self.shape, self.grid_shape
        # The factors 3 and 8 make the initial wavelengths short enough to outline a small object.
        sinusoids = torch.sin(self.phase(3 * z)[:, None] + self.frequency(8 * self.positions))  # (B, patches, units)
        patches = self.layers(sinusoids).view(-1, rows, columns, 4, 4 * colors)
        image = patches.transpose(2, 3).reshape(-1, 4 * rows, 4 * columns, colors)
        return image[:, :height, :width].permute(0, 3, 1, 2)


class LowRankDecoder(nn.Module):
    """An image as a sum of `rank` outer products, which is much cheaper than a spatial broadcast.

    One outer product can represent a rectangle, or a grid of rectangles, and Atari frames consist of those.
    """

    def __init__(self, n: int, shape: tuple[int, ...], hidden: int, rank: int) -> None:
        super().__init__()
        self.shape, self.rank = shape, rank
        self.layers = create_mlp(n, hidden, hidden)
        self.columns = nn.Linear(hidden, shape[0] * shape[1] * rank)
        self.rows = nn.Linear(hidden, shape[0] * rank * shape[2])

    def forward(self, z: Tensor) -> Tensor:
        (colors, height, width), x = self.shape, self.layers(z)
        # image[y, x] = Σₖ columnₖ[y]·rowₖ[x]
        return self.columns(x).view(-1, colors, height, self.rank) @ self.rows(x).view(-1, colors, self.rank, width)


class ImageDecoder(nn.Module):
    """The decoder that the settings select, as a residual on the mean image."""

    def __init__(self, n: int, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.get_mean_image = preprocessor.get_mean
        self.shape, hidden = preprocessor.target_shape, settings.hidden
        if settings.decoder_rank:
            self.layers = nn.Sequential(LowRankDecoder(n, self.shape, hidden, settings.decoder_rank))
        elif settings.channels:
            units = settings.decoder_hidden or settings.channels * 3 // 2
            self.layers = nn.Sequential(SpatialBroadcastDecoder(n, self.shape, units))
        else:
            self.layers = create_mlp(n, hidden, hidden)
            self.layers.extend([nn.Linear(hidden, math.prod(self.shape)), nn.Unflatten(1, self.shape)])

    def forward(self, z: Tensor) -> Tensor:
        return self.layers(z) + torch.logit(self.get_mean_image()[-self.shape[0] :], eps=1e-3)
