"""The window of `govern.py --live`: the agent in real time, its predicted observation, and a slider for each μ."""

import math
import time
from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.widgets import Button, CheckButtons, Slider

from acbvae_kit.errors import UserError
from acbvae_kit.rendering.plots import MAPPED_COLOR, UNMAPPED_COLOR
from acbvae_kit.rendering.state_renderer import StateRenderer
from acbvae_kit.steering.schedules import get_value_limit
from envs import VecEnv

MAX_SLIDERS = 36
Steering = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (obs, clamp_values) → actions or predictions


class LiveWindow:
    def __init__(self, renderer: StateRenderer, envs: VecEnv, act: Steering, predict: Steering, reach: bool) -> None:
        self.renderer, self.envs, self.act, self.predict = renderer, envs, act, predict
        self.figure = figure = plt.figure(figsize=(10, 6))
        figure.text(0.43, 0.96, "Drag a slider to set a latent; clear its box to release it. Red is the encoder's μ.")
        if reach:
            figure.text(0.43, 0.93, "Only orange latents have an action. The others change only the prediction.")
        self.images = []
        for bottom, title in ((0.52, "real"), (0.04, "predicted from the slider values")):
            axes = figure.add_axes((0.02, bottom, 0.38, 0.41), title=title, xticks=[], yticks=[])
            self.images.append(axes.imshow(renderer.render_frame(envs), animated=True))
        self.add_sliders(renderer.latent_names[:MAX_SLIDERS], get_value_limit(reach))
        self.reset_button = Button(figure.add_axes((0.55, 0.015, 0.33, 0.05)), "Release all", useblit=False)
        self.reset_button.on_clicked(self.reset_sliders)
        self.next_step_time = time.monotonic()
        self.step_env()  # the first redraw needs a prediction, even if no step is due by then

    def add_sliders(self, names: list[str], limit: float) -> None:
        self.sliders: list[Slider] = []
        self.markers, height, xlim = [], 0.82 / max(len(names), 8), (-limit, limit)
        for i, name in enumerate(names):
            axes = self.figure.add_axes((0.55, 0.9 - (i + 0.8) * height, 0.33, 0.6 * height))
            color = MAPPED_COLOR if i < self.renderer.agent.num_mapped else UNMAPPED_COLOR
            self.sliders.append(Slider(axes, name, *xlim, valinit=0, valfmt="%.1f", color=color, initcolor="none"))
            self.sliders[-1].on_changed(partial(self.activate_latent, i))
            # The marker has its own axes, so that blitting it does not redraw the slider.
            marker_axes = self.figure.add_axes((0.55, 0.9 - (i + 0.98) * height, 0.33, 0.18 * height), xlim=xlim)
            marker_axes.set_axis_off()
            self.markers += marker_axes.plot([0], [0], "r^", markersize=4, animated=True)
        area, size = (0.94, 0.9 - (len(names) + 0.5) * height, 0.05, (len(names) + 1) * height), {"sizes": [120]}
        axes = self.figure.add_axes(area, frameon=False)
        self.checkboxes = CheckButtons(axes, [""] * len(names), useblit=False, frame_props=size, check_props=size)

    def activate_latent(self, index: int, _value: float) -> None:
        self.checkboxes.set_active(index, True)

    def reset_sliders(self, _event: object = None) -> None:
        self.checkboxes.drawon = False  # otherwise each checkbox redraws the whole window
        for i, slider in enumerate(self.sliders):
            slider.reset()
            self.checkboxes.set_active(i, False)
        self.checkboxes.drawon = True
        self.figure.canvas.draw_idle()

    def step_env(self) -> None:
        self.obs, self.clamp_values = self.envs.obs, np.full(self.renderer.agent.n, np.nan)
        for i in np.flatnonzero(self.checkboxes.get_status()):
            self.clamp_values[i] = self.sliders[i].val
        self.envs.step(self.act(self.obs, self.clamp_values))

    def update_frame(self, _frame: object) -> list[Artist]:
        """Take the environment steps that are due in real time, and return the artists to redraw."""
        now = time.monotonic()
        self.next_step_time = max(self.next_step_time, now - 0.25)  # after a stall, catch up by at most 0.25 s
        for _ in range(math.ceil((now - self.next_step_time) * self.renderer.fps)):
            self.next_step_time += 1 / self.renderer.fps
            self.step_env()
        for marker, value in zip(self.markers, self.renderer.agent.encode(self.envs.obs)[0][0], strict=False):
            marker.set_xdata([value])
        self.images[0].set_data(self.renderer.render_frame(self.envs))
        self.images[1].set_data(self.renderer.render_state(self.predict(self.obs, self.clamp_values)[0]))
        return [*self.images, *self.markers]


def show_window(renderer: StateRenderer, act: Steering, predict: Steering, reach: bool, seed: int) -> None:
    with VecEnv(renderer.agent.env, 1, [seed, 1]) as envs:
        window = LiveWindow(renderer, envs, act, predict, reach)
        if window.figure.canvas.required_interactive_framework is None:
            raise UserError("--live needs a display, and a Python with Tk or Qt. Without them, use --set or --sweep.")
        # An animation runs only while a reference to it exists.
        _animation = FuncAnimation(window.figure, window.update_frame, interval=20, blit=True, cache_frame_data=False)
        plt.show()
