"""VecEnv gives true transitions, and the same ones on every backend and any number of cores."""

import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from bead import LINE, Bead, world
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

import envs
from acbvae_kit.env import registry
from acbvae_kit.env.mujoco_batch import MujocoBatchGroup
from acbvae_kit.errors import UserError


def collect_transitions(env, step_count, cores=0, num_envs=3, seed=0):
    with envs.VecEnv(env, num_envs, [seed], cores) as vec_env:
        space = gym.vector.utils.batch_space(vec_env.group.action_space, num_envs)
        space.seed(0)
        return envs.concatenate_transitions([vec_env.step(space.sample()) for _ in range(step_count)])


def assert_same_transitions(actual, expected):
    for name, column in actual._asdict().items():
        np.testing.assert_array_equal(column, getattr(expected, name), name, strict=True)


def edit_spec(monkeypatch, env_id, new_id=None, **changes):
    monkeypatch.setitem(gym.registry, new_id or env_id, replace(gym.spec(env_id), id=new_id or env_id, **changes))


# ---------------------------------------------------------------------------------------------
# Backends


@pytest.mark.parametrize("version", ["v4", "v5"])
@pytest.mark.parametrize("robot", ["HalfCheetah", "Hopper", "Walker2d", "Swimmer"])
def test_mujoco_batch_equals_gymnasium_bit_for_bit_across_resets(monkeypatch, robot, version):
    edit_spec(monkeypatch, env := f"{robot}-{version}", max_episode_steps=25)
    with envs.VecEnv(env, 1, cores=1) as vec_env:
        assert isinstance(vec_env.group, MujocoBatchGroup) and vec_env.max_episode_steps == 25
    expected = collect_transitions(env, 130)
    assert (expected.done & ~expected.terminated).any()
    assert expected.terminated.any() == (robot in ("Hopper", "Walker2d"))
    for cores in (1, 2):
        assert_same_transitions(collect_transitions(env, 130, cores), expected)


def test_mujoco_batch_steps_from_another_thread():
    with ThreadPoolExecutor(1) as executor:
        actual = executor.submit(collect_transitions, "Hopper-v5", 5, 2).result()
    assert_same_transitions(actual, collect_transitions("Hopper-v5", 5))


@pytest.mark.parametrize(("env", "cores"), [("ALE/Breakout-v5", 2), ("Ant-v5", 9), ("GlobalNoise-v0", 2)])
def test_threads_give_the_same_transitions_and_exit(monkeypatch, env, cores):
    edit_spec(monkeypatch, registry.find_spec(env).id, max_episode_steps=10)
    expected, threads = collect_transitions(env, 25, 1), set(threading.enumerate())
    assert expected.done[2::3].any()  # an episode ended in the last group
    assert_same_transitions(collect_transitions(env, 25, cores), expected)
    assert set(threading.enumerate()) <= threads


def test_exception_in_another_thread_reaches_the_caller():
    with envs.VecEnv("Reacher-v5", 2, [0], cores=2) as vec_env, pytest.raises(ZeroDivisionError):
        vec_env.group.groups[1].envs[0].step = lambda _: 1 / 0
        vec_env.step(np.zeros((2, 2)))


@pytest.mark.parametrize("env", ["Hopper-v5", "RegisteredInScript-v0"])
def test_threads_use_an_edited_env_spec(monkeypatch, env):
    unedited = collect_transitions("Hopper-v5", 10)
    edit_spec(monkeypatch, "Hopper-v5", env, kwargs={"healthy_reward": 101.0}, max_episode_steps=10)
    actual = collect_transitions(env, 10, cores=2)
    assert actual.reward[:9] == pytest.approx(unedited.reward[:9] + 100) and actual.done[-3:].all()
    assert_same_transitions(actual, collect_transitions(env, 10))


def test_class_from_the_main_script_runs_on_two_cores(monkeypatch):
    script_class = type("ScriptBead", (Bead,), {"__module__": "__main__"})
    edit_spec(monkeypatch, "Bead-v0", "Script-v0", entry_point=script_class)
    assert_same_transitions(collect_transitions("Script-v0", 12, cores=2), collect_transitions("Bead-v0", 12))


def test_daemonic_process_can_use_two_cores():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        actual = pool.apply(collect_transitions, ("Reacher-v5", 3, 2))
    assert_same_transitions(actual, collect_transitions("Reacher-v5", 3))


def test_patched_stock_class_is_used_on_two_cores(monkeypatch):
    monkeypatch.setattr(HopperEnv, "_get_rew", lambda *_: (7.0, {}))
    assert set(collect_transitions("Hopper-v5", 3, cores=2).reward) == {7.0}


# ---------------------------------------------------------------------------------------------
# Seeds and evaluation


def test_seeds_share_no_initial_states():
    starts = [envs.VecEnv("toy:Point-v0", 8, seed).obs for seed in ([0, 0, 0], [1, 0, 0], [0, 0, 1024], [0, 1])]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 32


def test_global_generators_are_seeded_per_environment_and_restored():
    def seed_caller(seed):
        np.random.seed(seed), random.seed(seed)
        np.random.normal()  # leaves a second Gaussian sample cached

    results = []
    for caller_seed in (1, 2):
        seed_caller(caller_seed)
        expected = np.random.normal(), np.random.rand(), random.random()
        seed_caller(caller_seed)
        results.append(collect_transitions("bead:GlobalNoise-v0", 12))
        registry.make_env("bead:GlobalNoise-v0").reset()
        assert (np.random.normal(), np.random.rand(), random.random()) == expected
    assert_same_transitions(*results)
    other_seed = collect_transitions("bead:GlobalNoise-v0", 12, seed=1)
    assert len(np.unique([results[0].next_obs, other_seed.next_obs])) == 2 * 12 * 3 * 2


def test_evaluation_stops_at_max_episode_steps():
    with envs.VecEnv("toy:Endless-v0", 2, [0]) as vec_env:
        returns, capped = envs.evaluate_policy(vec_env, lambda obs: np.zeros(2, int), seed=0, max_episode_steps=50)
    assert returns.tolist() == [50, 50] and capped == 2 and vec_env.max_episode_steps == 0


# ---------------------------------------------------------------------------------------------
# Valid transitions


def create_faulty_bead(value, period, baseline=lambda x: x % 3.0):
    """Return a factory of beads whose element 1 is `value` in every `period`-th observation."""

    def create_env():
        counter = iter(range(1, 10**6))
        return world(LINE, lambda x: np.array([x, baseline(x) if next(counter) % period else value]))()

    return create_env


@pytest.mark.parametrize(("value", "period"), [(1e9, 300), (-1e4, 37), (3e38, 37)])
def test_outlier_rows_are_invalid_and_reported_once(value, period):
    with pytest.warns(UserWarning, match="Element 1 .* outlier") as caught:
        rows = collect_transitions(create_faulty_bead(value, period), 700)
    assert len(caught) == 1 and f"{value:g}" in str(caught[0].message)
    assert np.array_equal(~rows.valid, (rows.obs[:, 1] == value) | (rows.next_obs[:, 1] == value))


@pytest.mark.parametrize(("value", "baseline"), [(1, lambda x: 0), (5000, lambda x: 0), (1, lambda x: 1e-9 * x)])
def test_rare_values_are_valid(value, baseline):
    rows = collect_transitions(create_faulty_bead(value, 300, baseline), 700)
    assert rows.valid.all() and rows.next_obs[:, 1].max() == value


def test_contact_forces_are_valid():
    assert collect_transitions(lambda: gym.make("Humanoid-v5"), 400, num_envs=4).valid.all()


def test_gradual_growth_is_valid():
    def create_env():
        counter = iter(range(10**6))
        return world(LINE, lambda x: np.array([x, 1.03 ** next(counter)]))()

    rows = collect_transitions(create_env, 1000, num_envs=1)
    assert rows.valid.all() and rows.next_obs.max() > 1e12


@pytest.mark.filterwarnings("ignore:Element 1")
def test_sensor_stuck_at_an_outlier_raises():
    with envs.VecEnv("bead:Bead-v0", 1, [0]) as vec_env, pytest.raises(UserError, match=r"Element 1 .* 1e\+09"):
        vec_env.group.envs[0].unwrapped.observe = lambda x: np.array([x, 1e9])
        for _ in range(100):
            vec_env.step(np.zeros(1, int))


@pytest.mark.filterwarnings("ignore:Element")  # velocities explode just before a reset
def test_mujoco_divergence_ends_the_episode_with_an_invalid_row():
    def create_env():
        env = gym.make("HalfCheetah-v5")
        env.unwrapped.model.actuator_gear[:] *= 30
        return env

    with pytest.warns(UserWarning, match="diverged") as caught:
        rows = collect_transitions(create_env, 150)
    assert sum("diverged" in str(warning.message) for warning in caught) == 1 and rows.valid.mean() > 0.5
    assert rows.done.any() and not (rows.valid | rows.terminated | (rows.reward != 0))[rows.done].any()


@pytest.mark.parametrize("cores", [0, 2])
def test_divergence_affects_one_row_on_either_backend(cores):
    with envs.VecEnv("Hopper-v5", 2, [0], cores) as vec_env, pytest.warns(UserWarning, match="diverged"):
        (vec_env.group.qvel[1] if cores else vec_env.group.envs[1].unwrapped.data.qvel)[0] = 1e12
        rows = envs.concatenate_transitions([vec_env.step(np.zeros((2, 3))) for _ in range(2)])
    assert rows.valid.tolist() == (~rows.done).tolist() == [True, False, True, True]


def test_mujoco_profiler_is_removed_unless_the_user_set_a_callback():
    def run_hopper():
        env = registry.make_env("Hopper-v4").unwrapped
        env.reset(seed=0)
        return [env.step(np.ones(3))[1] for _ in range(20)], env.data.timer[0].duration

    mujoco.set_mjcb_time(time.perf_counter)
    try:
        rewards, seconds = run_hopper()
    finally:
        mujoco.set_mjcb_time(None)
    assert seconds > 0 and run_hopper() == (rewards, 0)


# ---------------------------------------------------------------------------------------------
# Atari


@pytest.mark.parametrize(("env", "is_sticky"), [("ALE/Breakout-v5", True), ("BreakoutNoFrameskip-v4", False)])
def test_atari_id_determines_sticky_actions(env, is_sticky):
    """Without sticky actions, the paddle follows the same path in every game."""
    with envs.VecEnv(env, 4, [0]) as vec_env:
        for t in range(40):
            vec_env.step(np.full(4, 2 + t // 3 % 2))
    assert (len(np.unique(vec_env.obs[:, :, 75:78, 4:80] > 50, axis=0)) > 1) == is_sticky


def test_atari_logs_whole_games_and_invalidates_only_the_final_frame():
    rng, rewards, lost_lives = np.random.default_rng(0), [], 0
    with envs.VecEnv("SpaceInvadersNoFrameskip-v4", 1, [0]) as vec_env:
        while not vec_env.recent_returns:
            step = vec_env.step(rng.integers(6, size=1))
            assert np.array_equal(step.next_obs[:, :3], step.obs[:, 1:])  # on the last step too
            rewards.append(vec_env.raw_rewards[0])
            assert step.reward[0] == np.sign(rewards[-1]) and step.valid[0] != step.done[0]
            lost_lives += step.terminated[0]
    assert lost_lives == 3 and max(rewards) >= 5
    assert list(vec_env.recent_returns) == [sum(rewards)]


def test_breakout_policy_that_never_fires_is_capped():
    with envs.VecEnv("ALE/Breakout-v5", 1, [0]) as vec_env:
        assert envs.evaluate_policy(vec_env, lambda obs: np.zeros(1, int), seed=0, max_episode_steps=400)[1] == 1
