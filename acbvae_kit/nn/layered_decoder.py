"""Atari's layered decoder, which is not in the paper.

An unconstrained decoder stores a paddle's position in arbitrary latents, and uses the mapped ones
only as switches. Here each group of latents controls only its own layer:

    the m mapped latents    the position of the agent sprite
    the next two            the position of a smaller object sprite, such as a ball or a shot
    the rest                the background, and the visibility of either sprite

So the split is built in. What is learned is which object the agent controls, its appearance,
and how far each action moves it. Positions are (y, x), from −1 to 1.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acbvae_kit.nn.image_decoders import ImageDecoder
from acbvae_kit.nn.layers import create_coordinate_grid, create_linear
from acbvae_kit.nn.preprocessing import ObservationPreprocessor
from acbvae_kit.settings import Settings


class Sprite(nn.Module):
    """A learned k × k alpha mask with one intensity, which can be composited at any position."""

    def __init__(self, k: int, input_size: int) -> None:
        super().__init__()
        self.mask = nn.Parameter(-0.2 - 0.4 * create_coordinate_grid(k, k).norm(dim=1).view(k, k))  # a faint disk
        self.intensity = nn.Parameter(torch.zeros(1))
        self.visibility = create_linear(input_size, 1, gain=0.0)  # a game may remove the object from the screen

    def forward(self, logits: Tensor, position: Tensor, z: Tensor) -> Tensor:
        """Composite the sprite onto `logits`, (B, 1, H, W). Only a window of (k + 1)² pixels changes."""
        (rows, row_weights), (columns, column_weights) = map(self.compute_window, position.T, logits.shape[2:])
        # Factors such as this 10 let a parameter cross its whole range within a few hundred Adam steps.
        mask = (10 * self.mask).sigmoid() * (3 + 3 * self.visibility(z)).sigmoid()[:, None]  # (B, k, k)
        alpha = (row_weights @ mask @ column_weights.mT).flatten(1)  # 1 where the sprite is opaque
        pixels, indices = logits.flatten(1), (rows[:, :, None] * logits.shape[3] + columns[:, None]).flatten(1)
        # Blend intensities rather than logits. Otherwise a very dark background would dominate the sprite.
        blended = pixels.gather(1, indices).sigmoid().lerp(self.intensity.sigmoid(), alpha)
        return pixels.scatter(1, indices, (0.9999 * blended + 0.00005).logit()).view_as(logits)

    def compute_window(self, position: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Along one axis, return the covered pixels, (B, k + 1), and linear interpolation weights, (B, k + 1, k)."""
        k, offsets = len(self.mask), torch.arange(len(self.mask) + 1, device=position.device)
        start = (position[:, None] + 1) * size / 2 - k / 2  # fractional, so the position is differentiable
        indices = start.floor().long().clamp(0, size - k - 1) + offsets
        return indices, (1 - (indices[:, :, None] - (start + offsets[:k])[:, None]).abs()).relu()


class LayeredDecoder(nn.Module):
    """(B, n) → one logit for each pixel, (B, 1, H, W)."""

    background_gain: Tensor

    def __init__(self, n: int, m: int, preprocessor: ObservationPreprocessor, settings: Settings) -> None:
        super().__init__()
        self.m, background_size = m, n - m - 2
        self.background = ImageDecoder(background_size, preprocessor, settings)
        self.locator = AgentLocator(m, *preprocessor.shape[1:])
        self.agent_sprite = Sprite(settings.agent_sprite_size, background_size)
        self.object_sprite = Sprite(6, background_size)
        self.raw_displacements = nn.Parameter(0.15 * torch.randn(m, 2))
        self.center, self.bounds = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.tensor([[-0.9] * 2, [0.9] * 2]))
        # The background starts without its latents. If it learned the paddle first, the agent sprite never would.
        self.register_buffer("background_gain", torch.zeros(()))

    @property
    def displacements(self) -> Tensor:
        """How far one unit of each mapped latent moves the agent sprite: (m, 2)."""
        # One entry of a one-hot is always 1, so a displacement common to all actions is indistinguishable
        # from an offset in μ. After centering, an action without effect has a latent without effect.
        return self.raw_displacements - self.raw_displacements.mean(0)

    def compute_positions(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions of the agent sprite and the object sprite, each (B, 2)."""
        unbounded, (low, high) = 5 * self.center + z[:, : self.m] @ self.displacements, self.bounds
        # A smooth clip, so that the bounds receive gradients too.
        agent_position = low + F.softplus(unbounded - low, beta=30) - F.softplus(unbounded - high, beta=30)
        return agent_position, z[:, self.m : self.m + 2] / 2

    def forward(self, z: Tensor) -> Tensor:
        (agent_position, object_position), background_z = self.compute_positions(z), z[:, self.m + 2 :]
        logits = self.agent_sprite(self.background(self.background_gain * background_z), agent_position, background_z)
        return self.object_sprite(logits, object_position, background_z)

    def project_latents(self, mu: Tensor) -> Tensor:
        """Read the encoder's first two outputs as a position, and return the minimum-norm mapped μ for it.

        The sprite then stays in place while `displacements` is learned, so only the actions train those.
        """
        # Ridge regression for μ·D = position. The ridge is for a paddle, which no action moves vertically.
        d = self.displacements
        mapped = mu[:, :2] @ torch.linalg.solve(d.T @ d + 0.002 * torch.eye(2, device=mu.device), d.T)
        return torch.cat([mapped, mu[:, self.m :]], dim=1)

    def find_nearest(self, a: np.ndarray, default_action: np.ndarray | None) -> np.ndarray:
        """Return the action whose displacement is closest to that of `a`, so LEFT can lower RIGHT's latent."""
        displacements = self.displacements.detach().cpu().numpy()
        distance = np.linalg.norm(np.nan_to_num(a)[:, None] @ displacements - displacements, axis=2)  # (B, m)
        if default_action is not None:  # the policy breaks near-ties, such as NOOP against FIRE
            margin = np.where(np.isnan(a).all(1), np.inf, 0.15 * abs(displacements).max())
            distance[np.arange(len(a)), default_action] -= margin
        return distance.argmin(1)

    def compute_guidance_loss(self, z: Tensor, change: Tensor, action: Tensor, warmup_weight: float) -> Tensor:
        """Attract each sprite to its object. Without overlap, the reconstruction gives its position no gradient.

        `change` is s_{t+1} − s_t, and `warmup_weight` falls from 1 to 0 early in training.
        """
        agent_position, object_position = self.compute_positions(z)
        self.background_gain = z.new_tensor(1 - warmup_weight)
        # The object sprite follows pixels that brighten away from the agent sprite.
        rows, *pixel_indices = (change[:, 0] > 0.05).nonzero(as_tuple=True)
        pixel_positions = 2 * torch.stack(pixel_indices, 1) / z.new_tensor(change.shape[2:]) - 1
        is_distant = ((pixel_positions - agent_position[rows]).abs().amax(1) > 0.25).float()
        weights = is_distant / z.new_zeros(len(z)).index_add(0, rows, is_distant)[rows].clamp(min=1)
        # The logarithm makes it select one object instead of the centroid of several.
        distances = (5 * (pixel_positions - object_position[rows]).abs().sum(1)).log1p()
        loss = 40 * (weights * distances).sum() / len(z) + self.compute_regularization(z, agent_position)
        if warmup_weight:  # both sprites must stay visible until they have found their objects
            sprites = (self.agent_sprite, self.object_sprite)
            hiding = sum(sprite.visibility(z[:, self.m + 2 :]).square().mean() for sprite in sprites)
            loss = loss + 100 * warmup_weight * (self.locator(change, action, agent_position) + hiding)
        return loss

    def compute_regularization(self, z: Tensor, position: Tensor) -> Tensor:
        """Small penalties on what the frames leave undetermined. Each ambiguity would show in a traversal."""
        offset = z[:, : self.m] @ self.displacements
        return (
            0.3 * self.displacements.norm(dim=0).sum()  # no displacement along an axis that the sprite never uses
            + 10 * offset.mean(0).square().sum()  # μ = 0 at the mean position
            + 10 * (5 * self.center + offset - position).square().sum(1).mean()  # no μ far beyond the bounds
            + 0.3 * self.agent_sprite.visibility.weight.abs().sum()  # visible unless the frames require otherwise
            + 0.1 * sum(self.agent_sprite.mask.diff(dim=axis).square().sum() for axis in (0, 1))  # a smooth mask
        )

    def compute_distance(self, mu: Tensor, target_mu: Tensor) -> Tensor:
        """Return the mean L1 distance between two batches of latents, mostly that of the sprites' positions."""
        positions, target_positions = (torch.cat(self.compute_positions(x), dim=1) for x in (mu, target_mu))
        background_error = (mu - target_mu.detach())[:, self.m + 2 :]
        return ((positions - target_positions.detach()).abs().sum(1) + 0.02 * background_error.abs().sum(1)).mean()


class AgentLocator(nn.Module):
    """An inverse-dynamics classifier, in which each changed 4 × 4 cell contributes to the logits of the action.

    While the policy is mostly random, only the object that the agent controls predicts the action.
    """

    positions: Tensor

    def __init__(self, m: int, height: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(  # without biases, an unchanged cell contributes 0
            nn.Conv2d(1, 16, 8, stride=4, padding=2, bias=False), nn.ReLU(),
            nn.Conv2d(16, 16, 1, bias=False), nn.ReLU(),
        )  # fmt: skip
        cell_centers = create_coordinate_grid(height // 4, width // 4) * (1 - 4 / height)
        self.register_buffer("positions", cell_centers, persistent=False)
        self.classifier, self.cell_gates = nn.Linear(16, m, bias=False), nn.Parameter(torch.zeros(len(cell_centers)))

    def forward(self, change: Tensor, action: Tensor, position: Tensor) -> Tensor:
        """Return the classification loss, plus the distance from `position` to the cells that support `action`."""
        cells = self.layers(8 * change).flatten(2) * (10 * self.cell_gates).sigmoid()  # (B, 16, cells)
        with torch.no_grad():
            class_weights = self.classifier.weight - self.classifier.weight.mean(0)
            support = (class_weights[action, None] @ cells)[:, 0].relu().square()  # (B, cells)
        distance = (position[:, None] - self.positions).abs().sum(2)  # (B, cells)
        return F.cross_entropy(self.classifier(cells.sum(2)), action) + (support * distance).sum() / (support.sum() + 1)
