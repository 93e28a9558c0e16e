"""Names for an agent's actions, observation elements and latents, and an RGB image for each state."""

import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

import envs
from acbvae import Agent
from acbvae_kit.env.registry import get_names, make_env
from acbvae_kit.rendering.mujoco_renderer import MujocoRenderer
from acbvae_kit.rendering.plots import render_bars

REWARD_NOTE = "The sprite environments give no reward, so there is no return to measure."
NOISE_NOTE = "The square moves at random. No model can predict it: a good decoder omits it, and it adds to every error."
HUE_NOTE = "The hue advances by a third of the color wheel at each step, so a correct prediction has a different color."


def mark_changes(frame: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Color what an RGB `frame` has gained over `reference` yellow, and what it has lost blue."""
    marked = 0.7 * frame
    for sign, color in ((-1, [40, 130, 255]), (1, [255, 220, 0])):
        change = (sign * (frame[..., 0].astype(int) - reference[..., 0]) - 12).clip(0, 48).astype(np.uint8)
        # Thicken each mark by a pixel, because a paddle is only two pixels high.
        alpha = np.array(Image.fromarray(change).filter(ImageFilter.MaxFilter(3)))[..., None] / 48
        marked = (1 - alpha) * marked + alpha * color
    return marked.round().astype(np.uint8)


def uses_mujoco(env: Any) -> bool:
    """Return whether `env` is or holds a MuJoCo environment, whose render() can abort a process without OpenGL."""
    parts = [env, *(getattr(x, "unwrapped", x) for x in vars(env).values())]
    return any(hasattr(x, "mujoco_renderer") or type(x).__module__.startswith(("mujoco", "dm_control")) for x in parts)


def select_names(prefix: str, count: int, *candidates: list[str]) -> list[str]:
    """Return the first list of `count` distinct names, or else neutral ones such as a1, a2."""
    neutral = [f"{prefix}{i + 1}" for i in range(count)]
    return next(names for names in (*candidates, neutral) if len(names) == len(set(names)) == count)


class StateRenderer:
    """Labels and draws the real and decoded states of one agent."""

    def __init__(self, agent: Agent) -> None:
        self.agent, preprocessor = agent, agent.preprocessor
        self.robot: MujocoRenderer | None = None
        self.fps, self.env_can_render, self.render_error = 10.0, False, ""
        self.reward_note, self.noise_note, self.dynamics_note = "", "", ""  # what a reader must know about the sprites
        self.factor_names: list[str] = []
        actions, observations = [], []  # candidate lists of names, in order of preference
        if agent.env:
            with make_env(agent.env) as env:
                inner, names = env.unwrapped, get_names(env)
                actions, observations, self.factor_names = [names.actions], [names.observations], names.factors
                self.fps = 15.0 if preprocessor.is_atari else env.metadata.get("render_fps") or self.fps
                if hasattr(inner, "mujoco_renderer"):
                    self.robot = MujocoRenderer(env)
                    actions.append(self.robot.action_names)
                    observations.append(self.robot.observation_names)
                elif hasattr(inner, "get_action_meanings"):
                    actions.append(inner.get_action_meanings())
                has_rgb_mode = "rgb_array" in env.metadata.get("render_modes", [])
                self.env_can_render = has_rgb_mode and not (uses_mujoco(inner) or preprocessor.is_image)
                if type(inner).__module__ == "dsprites_env":
                    self.reward_note = REWARD_NOTE
                    self.noise_note, self.dynamics_note = ("", HUE_NOTE) if inner.color else (NOISE_NOTE, "")
        self.has_pose = bool(self.robot and self.robot.has_pose and not preprocessor.is_image)
        self.action_names = select_names("a", agent.m, *actions)
        self.observation_names = select_names("s", preprocessor.shape[0], *observations)
        suffixes = [f" ({name})" for name in self.action_names[: agent.num_mapped]] + [""] * agent.n
        self.latent_names = [f"μ{i + 1}{suffixes[i]}" for i in range(agent.n)]

    def render_state(self, state: np.ndarray) -> np.ndarray:
        """Render a real or decoded state as an image, a pose, or a bar for each standardized element."""
        preprocessor = self.agent.preprocessor
        if preprocessor.is_image:
            gain = 1.5 if preprocessor.is_atari else 1  # Atari sprites are dim in grayscale
            image = (state.astype(float) - preprocessor.low) * (gain * 255 / (preprocessor.high - preprocessor.low))
            image = image if preprocessor.channels_last else np.moveaxis(image.reshape(-1, *image.shape[-2:]), 0, -1)
            rgb = image if image.shape[2] == 3 else image.mean(2, keepdims=True).repeat(3, 2)
            return rgb.clip(0, 255).round().astype(np.uint8)
        if self.robot and self.has_pose:
            return self.robot.render_pose(self.robot.get_qpos(state))
        values = preprocessor.preprocess(state[None])[0, :16].cpu().numpy()
        return render_bars(self.observation_names[:16], values, (-3, 3), size=16)

    def render_sweep(self, states: np.ndarray) -> list[np.ndarray]:
        """Render the decoded states of one sweep so that what changes along it stands out."""
        if self.agent.preprocessor.is_image:
            return [self.render_state(state) for state in states]
        if self.robot and self.has_pose:
            return self.robot.render_sweep(states)
        # Show the change from the middle state, for the six elements that change most.
        changes = self.agent.preprocessor.preprocess(states).cpu().numpy()
        changes -= changes[len(states) // 2].copy()
        sizes = abs(changes).max(0)
        shown = sorted(np.argsort(-sizes, kind="stable")[:6])
        names, limit = [self.observation_names[j] for j in shown], max(sizes.max(), 0.1)
        return [render_bars(names, x[shown], (-limit, limit), [shown.index(sizes.argmax())]) for x in changes]

    def render_frame(self, vec_env: envs.VecEnv) -> np.ndarray:
        """Render the first parallel environment. One that cannot render itself is shown as its state."""
        if isinstance(vec_env.group, envs.SyncEnvGroup):
            env: Any = vec_env.group.envs[0].unwrapped
            if self.robot:
                return self.robot.render_pose(env.data.qpos)
            if self.env_can_render:
                env.render_mode = "rgb_array"
                try:
                    with warnings.catch_warnings(action="ignore"):
                        frame = np.array(env.render(), np.uint8)
                    stride = frame.shape[1] // 320 + 1
                    return frame[::stride, ::stride, :3]
                except Exception as error:  # usually pygame is missing, and the message says how to install it
                    self.env_can_render, self.render_error = False, f"The environment's render() failed: {error}"
        return self.render_state(self.agent.preprocessor.get_newest_obs(vec_env.obs)[0])
