"""Feature extractors for image encoders, each (B, C, H, W) → (B, hidden), and the critic's head on top of them."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acbvae_kit.nn.layers import RELU_GAIN, create_coordinate_grid, create_linear, create_mlp, initialize_convolutions
from acbvae_kit.nn.preprocessing import ObservationPreprocessor
from acbvae_kit.settings import Settings


class AttentionPool(nn.Module):
    """Spatial-softmax pooling: each head selects a position, and outputs the features there and the coordinates.

    An object then has the same features wherever it is, so its appearance is learned once rather
    than at every position. (B, C, h, w) → (B, heads·(C + 2)).
    """

    positions: Tensor

    def __init__(self, channels: int, height: int, width: int, heads: int, gain: float = RELU_GAIN) -> None:
        super().__init__()
        self.score = create_linear(channels, heads, gain)
        self.register_buffer("positions", 2 * create_coordinate_grid(height, width), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        cells = x.flatten(2).mT  # (B, h·w, C)
        attention = self.score(cells).softmax(1).mT  # (B, heads, h·w)
        return torch.cat([attention @ cells, attention @ self.positions], dim=2).flatten(1)


class Glimpse(nn.Module):
    """Features of a 20 × 20 crop at the position of each attention head: → (B, heads·64).

    The crop is centered on the object, so an MLP can estimate its rotation and scale.
    """

    grid: Tensor

    def __init__(self, width: float, cell_count: int) -> None:
        super().__init__()
        self.register_buffer("grid", width * create_coordinate_grid(20, 20).flip(1), persistent=False)
        # AttentionPool has ±2 at the centers of the outer cells, and grid_sample has ±1 at the image's edges.
        self.position_scale = (1 - 1 / cell_count) / 2
        self.layers = create_mlp(400, 128, 64, activation="silu", gain=RELU_GAIN)

    def forward(self, s: Tensor, positions: Tensor) -> Tensor:
        points = self.position_scale * positions.flip(2)[:, :, None] + self.grid  # (B, heads, 400, 2), as (x, y)
        silhouette = s.contiguous().amax(1, keepdim=True)  # shape does not depend on color
        return self.layers(F.grid_sample(silhouette, points, align_corners=False)[:, 0]).flatten(1)


class ImageFeatures(nn.Module):
    """A convolutional network or, with channels=0, an MLP as in the paper's sprite experiment."""

    def __init__(self, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.get_mean_image = preprocessor.get_mean
        channels, hidden, self.heads = settings.channels, settings.hidden, settings.attention
        colors, height, width = preprocessor.shape
        self.glimpse = Glimpse(settings.glimpse, width // 8) if settings.glimpse and channels and self.heads else None
        if channels == 0:
            self.layers = nn.Sequential(nn.Flatten(), *create_mlp(colors * height * width, hidden, hidden))
            return
        map_shape = (2 * channels, height // 8, width // 8)
        pooled_size = self.heads * (2 * channels + 2 + (64 if self.glimpse else 0))
        self.layers = nn.Sequential(
            nn.Conv2d(colors, channels, 8, stride=4, padding=2), nn.SiLU(),  # 1/4 of the resolution
            nn.Conv2d(channels, 32, 4, stride=2, padding=1), nn.SiLU(),      # 1/8
            nn.Conv2d(32, 2 * channels, 3, padding=1), nn.SiLU(),
            AttentionPool(*map_shape, self.heads) if self.heads else nn.Flatten(),
            create_linear(pooled_size or math.prod(map_shape), hidden, RELU_GAIN), nn.SiLU(),
        )  # fmt: skip
        initialize_convolutions(self)

    def forward(self, s: Tensor) -> Tensor:
        x = s - self.get_mean_image()  # a static background becomes 0, which leaves what moves
        if self.glimpse is None:
            return self.layers(x)
        pooled = self.layers[:-2](x)  # for each head, its features and then its position
        positions = pooled.view(len(s), self.heads, -1)[:, :, -2:]
        return self.layers[-2:](torch.cat([pooled, self.glimpse(s, positions)], dim=1))


class FrameStackFeatures(nn.Module):
    """Features of Atari's four stacked frames, (B, 4, 84, 84).

    A ball is 2 pixels out of 7,056. So the first layer reads the three amplified differences between
    frames, and the newest frame. Attention then locates moving objects, and a dense layer encodes the rest.
    """

    frame_mixing: Tensor

    def __init__(self, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.get_mean_image = preprocessor.get_mean
        gain, channels, heads = settings.frame_diff_gain, settings.channels, settings.attention
        mixing = [[-gain, gain, 0, 0], [0, -gain, gain, 0], [0, 0, -gain, gain], [0, 0, 0, 2.0]]
        self.register_buffer("frame_mixing", torch.tensor(mixing), persistent=False)
        self.conv1, self.conv2 = nn.Conv2d(4, channels, 4, stride=4), nn.Conv2d(channels, 32, 4, stride=2)
        initialize_convolutions(self)
        self.attention, self.dense = AttentionPool(32, 9, 9, heads, gain=4.0), create_linear(9 * 9 * 32, 64)
        self.output = create_mlp(heads * 34 + 64, settings.hidden, layer_norm=True, gain=RELU_GAIN)

    def forward(self, s: Tensor) -> Tensor:
        # x = conv1(frame_mixing·(s − mean image)). Convolution is linear, so it is cheaper to mix its
        # weights instead of the pixels, and to subtract the mean image's response afterwards.
        weight = torch.einsum("oiyx,if->ofyx", self.conv1.weight, self.frame_mixing)
        background = torch.conv2d(-self.get_mean_image()[None], weight, stride=4)
        x = torch.conv2d(s, weight, self.conv1.bias, stride=4)  # (B, channels, 21, 21)
        x = x.add_(background.contiguous(memory_format=torch.channels_last)).relu_()
        x = self.conv2(x).relu_()  # (B, 32, 9, 9)
        dense = 0.5 * self.dense(x.permute(0, 2, 3, 1).flatten(1)).relu()  # halved, so that attention dominates
        return self.output(torch.cat([self.attention(x), dense], dim=1))


def create_image_features(preprocessor: ObservationPreprocessor, settings: Settings) -> nn.Module:
    uses_differences = settings.frame_diff_gain and settings.channels and settings.attention
    extractor = FrameStackFeatures if preprocessor.is_frame_stack and uses_differences else ImageFeatures
    return extractor(preprocessor, settings)


class SharedFeatureHead(nn.Sequential):
    """A linear layer on the output of `trunk`, a part of the encoder. It reuses the encoder's pass on the same s."""

    def __init__(self, trunk: nn.Module, state_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.run_trunk = trunk.__call__  # not the module, whose weights would then be registered twice
        trunk.register_forward_hook(self.cache_features)
        with torch.no_grad():
            trunk.eval()(torch.zeros(1, *state_shape))
        self.append(create_linear(self.cache[1].shape[1], 1))
        trunk.train()

    def cache_features(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor | tuple[Tensor, ...]) -> None:
        self.cache: tuple[Any, Any] = inputs[0], output if isinstance(output, Tensor) else torch.cat(output, dim=1)

    def forward(self, s: Tensor) -> Tensor:
        if self.cache[0] is not s:
            self.run_trunk(s)
        features, self.cache = self.cache[1], (None, None)
        return super().forward(features)

    def train(self, mode: bool = True) -> Self:
        self.cache = (None, None)  # a cached autograd graph would make the agent impossible to copy
        return super().train(mode)
