"""Atari games in ale-py's vectorized emulator."""

from typing import Any

import numpy as np

from acbvae_kit.env.registry import EnvSource, find_spec
from acbvae_kit.errors import UserError

DEFAULTS = dict(game="", repeat_action_probability=0.25, full_action_space=False, max_num_frames_per_episode=108_000)
# The vectorized emulator lacks these options, and is equivalent only to these values of them.
FIXED_OPTIONS: dict[str, Any] = dict(obs_type=("rgb", "grayscale"), difficulty=(0,), continuous=(0,), sound_obs=(0,))
IGNORED_OPTIONS = ("render_mode", "continuous_action_threshold", "frameskip")


def get_emulator_options(env: EnvSource) -> dict[str, Any]:
    """Translate an id's AtariEnv keywords to those of AtariVectorEnv."""
    from ale_py.roms import get_all_rom_ids

    spec = find_spec(env)
    given = {name: value for name, value in spec.kwargs.items() if value is not None and name not in IGNORED_OPTIONS}
    unsupported = [f"{k}={v!r}" for k, v in given.items() if k not in DEFAULTS and v not in FIXED_OPTIONS.get(k, ())]
    unsupported += [wrapper.name for wrapper in spec.additional_wrappers]
    if unsupported:
        fix = "Omit it, or pass a factory from Python: train(lambda: gym.make(...))."
        raise UserError(f"{spec.id} asks for {unsupported[0]}, which the vectorized emulator does not support. {fix}")
    options: dict[str, Any] = {name: given.get(name, default) for name, default in DEFAULTS.items()}
    if options["game"] not in get_all_rom_ids():
        raise UserError(f"{spec.id} needs the keyword game, with a name such as 'ms_pacman', not {options['game']!r}.")
    skip = spec.kwargs.get("frameskip")
    skip = skip if isinstance(skip, int) else 4  # a new run rejects a random frame skip, but a checkpoint may have one
    frame_limit = min(options["max_num_frames_per_episode"], (spec.max_episode_steps or np.inf) * skip)
    # By convention, an id without frame skipping leaves it to the preprocessing, which skips 4.
    return options | {"frameskip": 4 if skip == 1 else skip, "max_num_frames_per_episode": frame_limit}


class AtariEnvGroup:
    """Parallel games whose observations are stacks of four 84 × 84 frames. See `envs.SyncEnvGroup`."""

    def __init__(self, env: EnvSource, indices: range) -> None:
        from ale_py import ALEInterface, LoggerMode
        from ale_py.vector_env import AtariVectorEnv

        ALEInterface.setLoggerMode(LoggerMode.Error)
        # One thread: more would sleep during policy inference, and often wake up on the same core.
        options = get_emulator_options(env)
        options.update(num_envs=len(indices), num_threads=1, reward_clipping=False, autoreset_mode="SameStep")
        self.games = AtariVectorEnv(**options)
        self.observation_space, self.action_space = self.games.single_observation_space, self.games.single_action_space
        self.max_episode_steps, self.close = 0, self.games.close
        self.infos: list[dict[str, Any]] = []

    def reset(self, mask: np.ndarray, seeds: np.ndarray | None) -> np.ndarray:
        if seeds is not None:  # otherwise `step` has already restarted the finished games
            self.obs, info = self.games.reset(seed=seeds)
            self.lives = info["lives"]
        return self.obs[mask]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        self.obs, reward, game_over, truncated, info = self.games.step(actions)
        done = game_over | truncated
        next_obs = np.where(done[:, None, None, None], info["final_obs"], self.obs) if done.any() else self.obs
        # The game continues after a lost life, but the agent learns faster if that counts as termination.
        lost_life, self.lives = (info["lives"] < self.lives) & ~done, info["lives"]
        # In a game's final observation the emulator repeats the previous frame, so those rows are corrupted.
        return next_obs, reward.astype(float), game_over | lost_life, done, done
