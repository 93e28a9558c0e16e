"""An environment is interpreted as its author meant, or rejected with the real cause."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from bead import LINE, Bead, draw_bead, world
from conftest import ROOT, TINY, new_agent
from gymnasium import spaces, wrappers
from pytest import approx

import acbvae
import envs
from acbvae_kit.data import sources
from acbvae_kit.env import atari, registry
from acbvae_kit.env.space_spec import deserialize_space, is_image, serialize_space
from acbvae_kit.errors import UserError
from acbvae_kit.nn.preprocessing import ObservationPreprocessor
from train import train

SMALL = dict(num_envs=2, rollout=16, steps=96, epochs=1, hidden=16, algo="random")
BYTES = spaces.Box(0, 255, (16, 16), np.uint8)


def train_and_predict(space, observe, **settings):
    """Return a trained agent's prediction at each position of the bead."""
    agent = train(world(space, observe), **SMALL | settings)
    agent = acbvae.load(settings["out"]) if "out" in settings else agent
    return agent.predict(np.array([observe(x) for x in range(8)]), np.arange(8) % 2)


def calibrate_env(env):
    return sources.calibrate_env(env, *sources.inspect_env(env)[1:])


# ---------------------------------------------------------------------------------------------
# Observations


def test_vector_predictions_do_not_depend_on_units(tmp_path):
    expected = train_and_predict(LINE, lambda x: np.array([x, x % 3.0]))
    cases = [(1e8, 1, {}), (0, 1e-6, {}), (0, 1e25, {}), ([1.7e9, 0], [1, 1e-9], {"out": tmp_path / "bead.pt"})]
    for origin, unit, settings in cases:
        actual = train_and_predict(LINE, lambda x, a=origin, b=unit: a + np.array([x, x % 3.0]) * b, **settings)
        assert (actual - origin) / unit == approx(expected, abs=1e-3)


def test_image_predictions_do_not_depend_on_brightness():
    expected = train_and_predict(BYTES, draw_bead, channels=4) / 255
    for high, dtype, value in [(255, np.uint8, 2), (255, np.float32, 1), (65535, np.uint16, 65535), (1, bool, 1)]:
        space = spaces.Box(0, high, (16, 16), dtype)
        actual = train_and_predict(space, lambda x, v=value, d=dtype: draw_bead(x, v, d), channels=4)
        assert actual / value == approx(expected, abs=1e-4)


def test_pixel_range_grows_with_the_observations():
    preprocessor = ObservationPreprocessor(calibrate_env(world(BYTES, lambda x: draw_bead(x, 2))))
    preprocessor.update_statistics(preprocessor.to_tensor(draw_bead(0, 2)[None]))
    assert preprocessor.preprocess(draw_bead(0, 8)[None]).max() == 1  # a Bernoulli target cannot exceed 1
    preprocessor.update_statistics(preprocessor.to_tensor(draw_bead(0, 8)[None]))
    assert ObservationPreprocessor(preprocessor.space).preprocess(draw_bead(0, 2)[None]).max() == 0.25
    assert preprocessor.moments.mean.max() == 0.625


@pytest.mark.parametrize("env", ["HalfCheetah-v4", "CartPole-v1", "DSprites-v0"])
def test_stock_environments_need_no_rescaling(env):
    assert not {"origin", "pixels"} & set(calibrate_env(env))


@pytest.mark.parametrize("dtype", ["f8", ">f4", "u2", "i8"])
def test_observations_reach_the_device_as_float32(dtype):
    """Apple's GPUs have no float64."""
    tensor = ObservationPreprocessor(serialize_space(LINE)).to_tensor(np.array([[1, 2]], dtype))
    assert tensor.dtype == torch.float32 and tensor.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((16, 16), 1, False),
        ((20, 32), 0, False),
        ((2, 16, 16), 2, False),
        ((16, 16, 4), 2, True),
        ((4, 16, 16), 0, True),
    ],
)
def test_bounds_that_vary_within_a_channel_make_a_table(shape, axis, expected):
    space = spaces.Box(0, 1 + np.indices(shape, np.float32)[axis])
    spec = calibrate_env(world(space, lambda x: space.high * x / 8))
    assert is_image(spec) == expected
    assert is_image(
        {key: spec[key] for key in ("kind", "low", "high", "shape", "dtype")}
    )  # as older checkpoints have it


@pytest.mark.parametrize("space", [spaces.Discrete(3, dtype=np.int32), spaces.MultiDiscrete([2, 3], np.uint8)])
def test_discrete_spec_keeps_its_dtype(space):
    assert deserialize_space(serialize_space(space)).dtype == space.dtype


@pytest.mark.parametrize(
    ("space", "observe", "message"),
    [
        (BYTES, lambda x: draw_bead(x, 0.5, np.float32), "float32 observations.*uint8"),
        (BYTES, lambda x: draw_bead(x, 300, int), "int64 observations.*uint8"),
        (spaces.Box(0, 1, (16, 16)), lambda x: draw_bead(x, 255, np.float32), "0 to 255.*0 to 1"),
        (spaces.Box(0, 1, (16, 16)), lambda x: draw_bead(x, 2, float) - 1, "-1 to 1.*0 to 1"),
        (LINE, lambda x: np.array([x]), r"\(1,\).*\(2,\)"),
        (LINE, lambda x: np.ones(2) if x != 5 else 1.0, r"\(\).*\(2,\)"),
        (spaces.Box(0, np.inf, (1,)), lambda x: np.array([1e9 + x]), "float64.*float32"),
        (spaces.Dict(x=spaces.Box(0, 9, (1,), int)), lambda x: {"x": np.array([x / 10])}, "float64.*int64"),
        (spaces.Dict(x=LINE), lambda x: {"y": np.ones(2)}, "no part 'x'"),
        (spaces.Discrete(8), lambda x: x - 1, r"-1.*Discrete\(8\)"),
        (spaces.Dict(a=spaces.Tuple([BYTES])), lambda x: {"a": (draw_bead(x),)}, "TransformObservation"),
        (spaces.Box(0, 255, (4, 16, 16, 3), np.uint8), None, "ReshapeObservation"),
        (spaces.Box(-np.inf, np.inf, (16, 16, 3)), None, "bounded Box"),
    ],
)
def test_observations_that_would_be_misread_are_rejected(space, observe, message):
    with pytest.raises(UserError, match=message):
        train(world(space, observe), **SMALL)


@pytest.mark.parametrize(
    ("space", "observe"),
    [(spaces.Box(-1, 1, (2,)), lambda x: [x / 3, 0.1]), (BYTES, lambda x: draw_bead(x, 255, float))],
)
def test_harmless_deviations_are_accepted(space, observe):
    with envs.VecEnv(world(space, observe), 1, [0]) as vec_env:
        assert vec_env.obs[0] == approx(np.array(observe(vec_env.group.envs[0].unwrapped.x)))


@pytest.mark.filterwarnings("ignore:Element 1")
def test_outliers_do_not_reach_the_statistics():
    def create_env():
        counter = iter(range(10**6))
        return world(LINE, lambda x: np.array([x, 1e9 if next(counter) % 40 == 4 else x]))()

    preprocessor = train(create_env, **SMALL).preprocessor
    assert preprocessor.space["seen"] == [0, 7] and "origin" not in preprocessor.space
    assert preprocessor.moments.std.tolist() == approx([2.3, 2.3], abs=0.7)


@pytest.mark.parametrize("name", ["FourValues", "NoSeed", "NoInfo", "NotGymnasium"])
def test_old_gym_api_is_named(cli, name):
    assert "old Gym API" in cli(f"train --env bead:{name}-v0", fails=True)


def test_first_line_describes_the_problem(cli):
    expected = "States: vectors of shape (2,), seen from 0 to 7. Actions: Discrete. m = 2 of n = 4 latents."
    assert cli(f"train --env bead:Bead-v0 {TINY} --latents 4").splitlines()[0] == expected
    assert sources.describe_problem(new_agent("ALE/Pong-v5")).startswith(
        "States: images of shape (4, 84, 84), from 0 to 255, 4 frames a step, sticky actions 0.25. "
    )


@pytest.mark.parametrize("keys", ["ba", "abc", "ac"])
def test_changed_dict_keys_are_rejected(keys):
    def create_factory(keys):
        return world(spaces.Dict([(key, LINE) for key in keys]), lambda x: dict.fromkeys(keys, np.array([x, 1.0])))

    agent = train(create_factory("ab"), **SMALL)
    sources.reopen_source(agent, create_factory("ab"))
    with pytest.raises(UserError, match="no longer match"):
        sources.reopen_source(agent, create_factory(keys))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("len(1)", TypeError),
        ("import no_such_package", ModuleNotFoundError),
        ("class Bead(Bead):\n def __init__(self): from os import nothing", ImportError),
        ("class Bead(Bead):\n def step(self, a): open('level.txt')", FileNotFoundError),
        ("class Bead(Bead):\n def step(self, a): a, b = 1, 2, 3", ValueError),
    ],
)
def test_bug_in_user_module_keeps_its_traceback(cli, monkeypatch, code, error):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    Path("buggy.py").write_text(f"from bead import Bead, gym\n{code}\ngym.register('Buggy-v0', Bead)")
    with pytest.raises(error) as caught:
        cli("train --env buggy:Buggy-v0")
    sys.modules.pop("buggy", None), gym.registry.pop("Buggy-v0", None)
    assert caught.traceback[-1].path.name == "buggy.py"


# ---------------------------------------------------------------------------------------------
# Normalization wrappers


def create_far_bead():
    return wrappers.TransformReward(world(LINE, lambda x: np.array([1000.0 + x, x]))(), lambda r: 50 + r)


def wrap_like_cleanrl(env):
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrap_like_cleanrl,
        lambda env: wrappers.FrameStackObservation(wrappers.NormalizeObservation(wrappers.NormalizeReward(env)), 1),
    ],
)
def test_normalizers_are_bypassed_at_any_depth(wrap):
    results = []
    for factory in (create_far_bead, lambda: wrap(create_far_bead())):
        with envs.VecEnv(factory, 2, [0]) as vec_env:
            rows = envs.concatenate_transitions([vec_env.step(np.arange(2)) for _ in range(15)])
        results.append([rows.obs.ravel(), rows.next_obs.ravel(), rows.reward])
    assert all(map(np.array_equal, *results))
    assert "bypasses Normalize" in sources.describe_problem(train(factory, **SMALL))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: reward - 1),
        lambda env: wrappers.TransformObservation(wrappers.NormalizeObservation(env), np.tanh, None),
        lambda env: type("Custom", (gym.Wrapper,), {"step": lambda self, action: None})(
            wrappers.NormalizeObservation(env)
        ),
    ],
)
def test_wrapper_that_depends_on_a_normalizer_is_rejected(wrap):
    with pytest.raises(UserError, match="normalizes by itself"):
        registry.make_env(lambda: wrap(Bead()))


def test_checkpoint_trained_on_normalized_observations_is_rejected():
    agent = train(lambda: wrappers.NormalizeObservation(Bead()), **SMALL)
    agent.source_identity = ""  # as in formats 1 to 3
    with pytest.raises(UserError, match="statistics it lacks"):
        sources.reopen_source(agent)


# ---------------------------------------------------------------------------------------------
# Names and factors


class LabeledBead(Bead):
    def __init__(self, factors, **names):
        super().__init__()
        vars(self).update(names, factors=factors)

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"factors": self.factors}


@pytest.mark.parametrize(
    ("factors", "names", "expected_values", "expected_names"),
    [
        ({"x": 1, "v": np.array([2, 3])}, {}, [1, 2, 3], ["x", "v[0]", "v[1]"]),
        ({"x": 1, "y": True, "z": 3}, {"factor_names": ("z", "y", "x")}, [3, 1, 1], ["z", "y", "x"]),
        ((np.array([1, 2]), 3), {"factor_names": np.array(["a", "b", "c"])}, [1, 2, 3], ["a", "b", "c"]),
        (4, {"factor_names": None}, [4], []),
    ],
)
def test_factors_become_a_flat_float_array(factors, names, expected_values, expected_names):
    with envs.VecEnv(factory := lambda: LabeledBead(factors, **names), 1, [0]) as vec_env:
        np.testing.assert_array_equal(vec_env.group.infos[0]["factors"], np.float64(expected_values), strict=True)
    assert registry.get_names(factory).factors == expected_names


@pytest.mark.parametrize(
    ("factors", "names", "message"),
    [
        ([1, 2], {"factor_names": ["x"]}, "2 values, but factor_names has 1"),
        ([1, "red"], {}, "finite numbers.*red"),
        ({"color": "red"}, {}, "finite numbers.*red"),
        ([1], {"action_names": ["push"]}, "action_names has 1 names.* 2 elements"),
        ([1], {"observation_names": list("xyz")}, "observation_names has 3 names.* 2 elements"),
    ],
)
def test_bad_names_and_factors_are_rejected_before_training(factors, names, message):
    with pytest.raises(UserError, match=message):
        calibrate_env(lambda: LabeledBead(factors, **names))


def test_names_are_dropped_when_a_wrapper_resizes_their_space():
    def create_env():
        return LabeledBead([1], action_names=("left", "right"), observation_names=("x", "7 - x"))

    assert registry.get_names(create_env) == (["left", "right"], ["x", "7 - x"], [])
    assert registry.get_names(lambda: wrappers.FrameStackObservation(create_env(), 2)) == (["left", "right"], [], [])


# ---------------------------------------------------------------------------------------------
# Identity

USER_MODULE = """
from bead import Bead
GAIN = 2
def compute_reward(x):
    return GAIN * x
class Mine(Bead):
    def step(self, action):
        return self.observe(self.x), compute_reward(self.x), False, False, {}
"""


def identify_code(code):
    exec(code, namespace := {"__name__": "user_module"})
    return sources.identify_source(namespace["Mine"])


def test_identity_follows_code_but_not_comments():
    edits = [("GAIN = 2", "GAIN = 3"), ("GAIN * x", "GAIN + x"), ("False, False", "True, False")]
    assert len({identify_code(USER_MODULE), *(identify_code(USER_MODULE.replace(*edit)) for edit in edits)}) == 4
    assert identify_code("# A comment\nSEED = 5\nx = 9\n" + USER_MODULE) == identify_code(USER_MODULE)


def test_identity_follows_parameters_and_wrappers():
    def create_heavy_hopper():
        env = gym.make("Hopper-v5")
        env.unwrapped.model.body_mass[1] *= 2
        return env

    factories = [
        *(lambda g=g: gym.make("Pendulum-v1", g=g) for g in (2, 25)),
        lambda: gym.make("Pendulum-v1", g=2, max_episode_steps=50),
        *(lambda k=k: wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: k * r) for k in (2, 3)),
        *(lambda name=name: gym.make("FrozenLake-v1", map_name=name) for name in ("4x4", "8x8")),
        *(lambda g=g: LabeledBead([1], config=SimpleNamespace(gravity=torch.tensor(g))) for g in (2, 25)),
        *(create_heavy_hopper, lambda: gym.make("Hopper-v5"), "ALE/Pong-v5", "PongNoFrameskip-v4"),
    ]
    assert len(set(map(sources.identify_source, factories))) == len(factories)


def test_identity_ignores_seeds_timestamps_and_directories():
    def create_env(seed):
        env = wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1"))
        env.reset(seed=seed), env.action_space.seed(seed)
        vars(env.unwrapped).update(seed=seed, created=time.perf_counter_ns(), level=Path(f"run{seed}/a").absolute())
        return env

    assert sources.identify_source(lambda: create_env(0)) == sources.identify_source(lambda: create_env(1))


def test_identity_is_equal_in_another_process(tmp_path):
    ids = ["bead:GlobalNoise-v0", "Hopper-v5", "DSprites-v0", "FrozenLake-v1"]
    code = f"from acbvae_kit.env.identity import hash_env; print(*map(hash_env, {ids}))"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables, text=True)
    assert output.split() == list(map(sources.identify_source, ids))


# ---------------------------------------------------------------------------------------------
# Atari options


@pytest.fixture
def register_game(monkeypatch):
    def register(max_episode_steps=None, **kwargs):
        spec = gym.envs.registration.EnvSpec("Mine-v0", "ale_py.env:AtariEnv", max_episode_steps=max_episode_steps)
        spec.kwargs = {"game": "pong"} | kwargs
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)
        return "Mine-v0"

    return register


def test_atari_options_are_honored(register_game):
    assert atari.get_emulator_options(register_game())["repeat_action_probability"] == 0.25  # the default of gym.make
    assert sources.inspect_env(register_game(full_action_space=True))[2]["n"] == 18


@pytest.mark.parametrize(
    "kwargs",
    [
        dict(max_episode_steps=12),
        dict(max_episode_steps=12, frameskip=2),
        dict(max_num_frames_per_episode=36, frameskip=3),
    ],
)
def test_atari_time_limit_truncates_with_an_invalid_row(register_game, kwargs):
    with envs.VecEnv(register_game(**kwargs), 1, [0]) as vec_env:
        rows = envs.concatenate_transitions([vec_env.step(np.zeros(1, int)) for _ in range(13)])
    assert rows.done.tolist() == (~rows.valid).tolist() == [False] * 11 + [True, False]
    assert not rows.terminated.any()


@pytest.mark.parametrize(
    "kwargs", [dict(obs_type="ram"), dict(mode=1), dict(difficulty=1), dict(continuous=True), dict(frameskip=(2, 5))]
)
def test_unsupported_atari_options_are_rejected_by_name(register_game, kwargs):
    with pytest.raises(UserError, match=f"asks for {next(iter(kwargs))}="):
        calibrate_env(register_game(**kwargs))
