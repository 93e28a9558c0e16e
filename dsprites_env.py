"""The paper's two sprite environments, rendered here so that nothing has to be downloaded.

The agent translates, rotates and scales a heart. Each environment adds one uncontrollable factor:

    DSprites-v0        a square that is resampled at every step. A good representation ignores it.
    DSpritesColor-v0   a hue that cycles by itself. A good representation keeps it in unmapped latents.

There is no reward. The environments exist because their ground-truth factors are known, so the
latents can be scored against them. The factors are returned in `info`, and the model never sees them.

They are modeled on the dSprites dataset (Matthey et al., 2017), the standard benchmark for disentanglement.
That dataset has only independent images. Here, actions link each image to the next.
"""

from typing import Any

import gymnasium as gym
import numpy as np

IMAGE_SIZE = 64  # pixels along a side
FACTOR_STEP = 1 / 8  # one action changes a factor by this fraction of its range
FACTORS = ("vertical", "horizontal", "rotation", "scale", "hue")

# Points are complex numbers x + iy, with y pointing down, so a rotation is a multiplication.
PIXEL_CENTERS = (np.arange(IMAGE_SIZE) + 0.5)[None, :] + 1j * (np.arange(IMAGE_SIZE) + 0.5)[:, None]  # (64, 64)
MAX_SPRITE_RADIUS = 14  # in pixels

# The parametric heart curve, scaled to match dSprites: 20 × 18 px, about 225 px².
_t = np.linspace(0, 2 * np.pi, 2000)
_height = 13 * np.cos(_t) - 5 * np.cos(2 * _t) - 2 * np.cos(3 * _t) - np.cos(4 * _t)
_outline = 0.63 * (16 * np.sin(_t) ** 3 - 1j * _height)
# The same outline in polar form: its radius at each integer degree from −180 to 180.
HEART_RADIUS = np.interp(np.arange(-180, 181), np.angle(_outline, deg=True), abs(_outline), period=360)


def get_local_patch(image: np.ndarray, center: complex, angle: float, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a view of the pixels around a sprite, and their coordinates in the sprite's own frame."""
    row, column, radius = int(center.imag), int(center.real), MAX_SPRITE_RADIUS
    window = np.s_[max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1]
    # The inverse of the sprite's pose:  p = (pixel − center)·e^(−i·angle) / size
    return image[window], (PIXEL_CENTERS[window] - center) * (np.exp(-1j * angle) / size)


def draw_heart(image: np.ndarray, center: complex, angle: float, scale: float, color: np.ndarray) -> None:
    pixels, points = get_local_patch(image, center, angle, scale)
    # A point is inside if it is closer to the center than the outline is in its direction.
    pixels[abs(points) < HEART_RADIUS[(np.angle(points, deg=True) + 180.5).astype(int)]] = color


def draw_square(image: np.ndarray, center: complex, angle: float, side: float) -> None:
    pixels, points = get_local_patch(image, center, angle, side)
    # In its own frame, the square is max(|x|, |y|) < ½.
    pixels[np.maximum(abs(points.real), abs(points.imag)) < 0.5] = 255


def hue_to_rgb(hue: float) -> np.ndarray:
    """Return a fully saturated color: 0 is red, 1/3 is green and 2/3 is blue."""
    distance = abs((6 * hue - np.array([0, 2, 4]) + 3) % 6 - 3)  # to each primary, in sixths of a turn
    return np.round(255 * np.clip(2 - distance, 0, 1)).astype(np.uint8)


class DSprites(gym.Env[np.ndarray, np.ndarray]):
    """An action has four components, each −1, 0 or +1: move down, move right, rotate clockwise, grow.

    Rotation spans half a turn, because an action only adds to a latent, and addition on a real
    number cannot wrap around a circle. With `full_turn=True` it wraps around 360° instead.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    action_names = ("down", "right", "rotate", "grow")

    def __init__(
        self, color: bool = False, full_turn: bool = False, render_mode: str | None = None, step: float = FACTOR_STEP
    ) -> None:
        self.factor_step = step  # the paper does not state it
        self.color, self.full_turn, self.render_mode = color, full_turn, render_mode
        self.shape = (IMAGE_SIZE, IMAGE_SIZE, 3 if color else 1)
        self.observation_space = gym.spaces.Box(0, 255, self.shape, np.uint8)
        # Components that range from −1 to 1 are ordinal, so m = 4 and a is signed rather than one-hot.
        self.action_space = gym.spaces.MultiDiscrete([3] * 4, start=[-1] * 4)
        self.factor_names = FACTORS if color else FACTORS[:4]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # Each factor is uniform in [0, 1] and independent of the others. If two were correlated, one latent
        # could predict both, and a disentanglement score could not tell that from an entangled encoder.
        self.factors = self.np_random.random(len(self.factor_names))
        return self.render_observation(), {"factors": self.factors.copy()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # Action i adds to factor i, which is exactly what the action map assumes.
        pose = self.factors[:4] + self.factor_step * np.asarray(action)
        if self.full_turn:
            pose[2] %= 1
        # At the end of its range a factor stops, so the same action then has no effect. The decoder
        # receives z + a_map regardless, and must learn that limit itself.
        self.factors[:4] = pose.clip(0, 1)
        if self.color:
            # The hue is predictable but independent of the action. It lies on a circle, which one latent cannot
            # represent continuously, so a model usually spends two or more unmapped latents on it.
            self.factors[4] = (self.factors[4] + 1 / 3) % 1
        return self.render_observation(), 0.0, False, False, {"factors": self.factors.copy()}

    def render_observation(self) -> np.ndarray:
        """The generative process, from factors to pixels. An ideal encoder is its inverse."""
        y, x, rotation, scale = self.factors[:4]
        self.image = np.zeros(self.shape, np.uint8)
        angle = (rotation - 0.5) * (2 * np.pi if self.full_turn else np.pi)  # upright at 0.5
        color = hue_to_rgb(self.factors[4]) if self.color else np.array([255])
        # The center ranges over 16 to 48 px, and the scale over 0.5 to 1. Moving the heart changes far more pixels
        # than rotating it, so a β-VAE with a limited capacity encodes position first and rotation last.
        draw_heart(self.image, complex(16 + 32 * x, 16 + 32 * y), angle, 0.5 + 0.5 * scale, color)
        if not self.color:
            # The square is independent of the previous step, so no model can predict it. It may occlude the heart.
            y, x, rotation, side = self.np_random.random(4)
            draw_square(self.image, complex(10 + 44 * x, 10 + 44 * y), rotation * np.pi / 2, 10 + 9 * side)
        return self.image.copy()

    def render(self) -> Any:
        return np.broadcast_to(self.image, (IMAGE_SIZE, IMAGE_SIZE, 3)).copy()


# Episodes are short because random actions diffuse slowly: frequent resets cover the factors' ranges sooner.
for _name, _options in {
    "DSprites-v0": {},
    "DSpritesColor-v0": {"color": True},
    "DSpritesFullTurn-v0": {"full_turn": True},
    "DSpritesColorFullTurn-v0": {"color": True, "full_turn": True},
}.items():
    gym.register(_name, "dsprites_env:DSprites", max_episode_steps=30, kwargs=_options)
