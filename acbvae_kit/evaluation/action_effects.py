"""The real and the predicted effect of each action entry, from pairs of actions in the same states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from acbvae import Agent
from acbvae_kit.evaluation.evaluation_set import EvaluationSet
from acbvae_kit.evaluation.simulators import TOLERANCE, ReplaySimulator, Simulator, compute_state_scale

GRID_SIZE = 8  # results.json pools an image's effects into GRID_SIZE × GRID_SIZE cells
ArrivalTest = Callable[[np.ndarray], np.ndarray]  # flattened states, one per goal → whether each is at its goal


class ActionEffects(NamedTuple):
    """Effects are per unit of action, in units of `scale`. D counts observation elements and F true factors."""

    simulator: Simulator
    scale: np.ndarray  # (D + F,)
    real: np.ndarray  # (m, B, D + F)
    predicted: np.ndarray  # (m, B, D)
    outcomes: np.ndarray  # (trials, B, D + F): the real next states that were compared
    controls: list[int | None]  # per action: the column of the factor, or else the element, that it changes most

    @property
    def real_elements(self) -> np.ndarray:
        return self.real[..., : self.predicted.shape[2]]

    def has_quantity(self, agent: Agent) -> list[bool]:
        """Return whether each action controls a scalar quantity: a factor, or an element that is not a pixel."""
        first = self.predicted.shape[2] if agent.preprocessor.is_image else 0
        return [index is not None and index >= first for index in self.controls]

    def list_controlled_columns(self, agent: Agent) -> list[int]:
        """Return every factor that an action changes, or else the elements that change most in some state."""
        factors = [j for j in range(self.predicted.shape[2], len(self.scale)) if self.real[..., j].any()]
        if factors or agent.preprocessor.is_image:
            return factors
        return np.unique(abs(self.real).argmax(2)[self.real.any(2)]).tolist()

    def summarize(self, agent: Agent) -> dict[str, Any]:
        """Return the mean effects. Magnitudes are averaged, because opposite effects in two states would cancel."""
        size, preprocessor = self.predicted.shape[2], agent.preprocessor
        tables = {"real": self.real_elements, "predicted": self.predicted}
        tables |= {"factors": self.real[..., size:]} if len(self.scale) > size else {}
        for name, effects in tables.items():
            magnitude = abs(effects).mean(1)
            tables[name] = np.where(effects.mean(1) < -0.5 * magnitude, -magnitude, magnitude)
            if preprocessor.is_image and name != "factors":
                maps = torch.tensor(reduce_channels(agent, magnitude))
                tables[name] = F.adaptive_avg_pool2d(maps, GRID_SIZE).flatten(1).numpy()
        method = "replay" if isinstance(self.simulator, ReplaySimulator) else "regression"
        return tables | {"method": method, "controls": self.controls}

    def select_example(self, agent: Agent) -> dict[str, np.ndarray]:
        """Return the effect maps of one state: that with the median error, of those where most actions do something."""
        counts = self.real_elements.any(2).sum(0)
        rows = np.flatnonzero(counts >= np.median(counts))
        row = rows[np.square(self.real_elements - self.predicted).sum((0, 2))[rows].argsort()[len(rows) // 2]]
        shape = (agent.m, *agent.preprocessor.get_newest_obs(self.simulator.obs).shape[1:])
        return {"real": self.real_elements[:, row].reshape(shape), "predicted": self.predicted[:, row].reshape(shape)}

    def create_state_test(self, goals: np.ndarray, columns: list[int]) -> ArrivalTest:
        """Arrival is being within one action's effect of the goal, but 0.15 to 0.5 of the goals' standard deviation."""
        step = np.median(abs(self.real[..., columns]).max(0), axis=0) * self.scale[columns]
        std = goals[:, columns].std(0)
        tolerance = np.where(std > 0, step.clip(0.15 * std, 0.5 * std), 0.5 * step)
        return lambda states: (abs(states - goals)[:, columns] <= tolerance).all(1)

    def create_pixel_test(self, count: int) -> tuple[np.ndarray, ArrivalTest]:
        """Return `count` goal images and their test, which uses only the pixels that the actions change there.

        Arrival is matching one of the goal's successors with under half the error of the background image.
        """
        rows = np.flatnonzero(self.real.any((0, 2)))[:count]
        mask, background = self.real[:, rows].any(0), np.median(self.simulator.state, axis=0)

        def compute_error(states: np.ndarray) -> np.ndarray:
            return (mask * np.square(self.outcomes[:, rows] - states)).sum(2)  # (trials, goals)

        limit = 0.5 * compute_error(background)
        return self.simulator.obs[rows], lambda states: (compute_error(states) < limit).any(0)


def reduce_channels(agent: Agent, images: np.ndarray) -> np.ndarray:
    """Return each pixel's largest channel: predictions, flattened or not → (B, H, W)."""
    channels, height, width = agent.preprocessor.target_shape
    if agent.preprocessor.channels_last:
        return images.reshape(-1, height, width, channels).max(3)
    return images.reshape(-1, channels, height, width).max(1)


def find_noop(outcomes: np.ndarray, state: np.ndarray) -> int | None:
    """Return which option of a one-hot action does nothing, given the outcome of each, (options, B, D + F).

    It keeps the affected elements as they were or, where they drift, gives the median outcome.
    """
    is_affected = np.ptp(outcomes, axis=0) > TOLERANCE
    for baseline in (state, np.median(outcomes, axis=0)):
        distances = np.sqrt((is_affected * np.square(outcomes - baseline)).sum((1, 2)))
        if distances.min() <= 0.2 * np.median(distances[distances.argsort()[1:]] if len(distances) > 1 else 0):
            return int(distances.argmin())
    return None


def measure_action_effects(agent: Agent, sample: EvaluationSet, simulator: Simulator) -> ActionEffects:
    """Change one part of the action at a time, in the simulator and in the model."""
    codec, scale = agent.action_codec, compute_state_scale(sample, simulator)
    a, size = codec.to_vector(simulator.action).numpy(), int(np.prod(agent.preprocessor.target_shape))
    flat_action, trials = simulator.action.reshape(len(a), -1), []
    effects: list[np.ndarray] = []  # one per entry of a: (B, D + D + F), the predicted effect and then the real one
    for part in range(flat_action.shape[1]):
        is_one_hot = not (codec.is_continuous or codec.is_ordinal[part])
        if is_one_hot:  # try every option
            actions = np.repeat(flat_action[None], codec.sizes[part], axis=0)
            actions[:, :, part] = codec.start[part] + np.arange(codec.sizes[part])[:, None]
            actions = actions.reshape(-1, *simulator.action.shape)
        else:  # try aᵢ ± 0.5, clipped to the bounds; an integer needs a larger step to survive rounding
            integer_step = 2 if codec.is_continuous else 1
            shift = np.eye(agent.m)[len(effects)] * (0.5 if codec.dtype.kind == "f" else integer_step)
            actions = np.stack([codec.find_nearest(a + shift), codec.find_nearest(a - shift)])
        real = np.stack([simulator.step(action) for action in actions])
        predicted = np.stack([agent.predict(simulator.obs, action).reshape(len(a), -1) for action in actions])
        trials.append(real)
        both = np.concatenate([predicted / scale[:size], real / scale], axis=2)
        if is_one_hot:  # relative to the no-op, or to the median outcome if there is none
            noop = 0 if agent.preprocessor.is_atari else find_noop(real / scale, simulator.state / scale)
            effects += list(both - (np.median(both, axis=0) if noop is None else both[noop]))
        else:
            distance = (codec.to_vector(actions[0]) - codec.to_vector(actions[1])).numpy()[:, [len(effects)]]
            effects.append((both[0] - both[1]) / np.maximum(distance, 1e-6))
    predicted, real = np.split(np.array(effects), [size], axis=2)
    # Discard rounding errors and, in an estimate for one-hot options, the sampling error between two no-ops.
    is_exact = isinstance(simulator, ReplaySimulator) or codec.is_continuous
    real *= abs(real) > (TOLERANCE if is_exact else 0.05 * abs(real).mean(1).max(0) + TOLERANCE)
    controls = [
        int(size + row[size:].argmax() if row[size:].any() else row.argmax()) if row.any() else None
        for row in abs(real).mean(1)
    ]
    return ActionEffects(simulator, scale, real, predicted, np.concatenate(trials), controls)
