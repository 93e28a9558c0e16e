"""Every supported space trains, and the model's outputs are in the environment's units and layout."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy
from conftest import TINY
from gymnasium import spaces as s
from hypothesis import given
from hypothesis import strategies as st

import acbvae
from acbvae_kit.env.space_spec import deserialize_space, serialize_space
from acbvae_kit.errors import UserError
from acbvae_kit.nn.preprocessing import ActionCodec, ObservationPreprocessor, RunningMeanStd


@pytest.mark.parametrize("name", toy.SPACES)
def test_space_trains_and_loaded_agent_accepts_vector_env_batches(cli, name):
    cli(f"train --env toy:{name}-v0 {TINY}")
    agent, (observations, actions) = acbvae.load("ckpt.pt"), toy.SPACES[name]
    assert (
        deserialize_space(agent.preprocessor.space) == observations
        and deserialize_space(agent.action_codec.space) == actions
    )
    obs, _ = gym.make_vec(f"{name}-v0", 5).reset(seed=0)
    mu, sigma = agent.encode(obs)
    assert mu.shape == sigma.shape == (5, agent.n) and agent.n > agent.m
    action = agent.act_from(1e4 * mu, sigma, sample=True)
    assert all(actions.contains(np.asarray(a)) for a in action)
    prediction = agent.predict(obs, action)
    layout = observations.shape if isinstance(observations, s.Box) else (s.flatdim(observations),)
    assert prediction.shape == (5, *layout) and np.isfinite(prediction).all()


@pytest.mark.parametrize("name", ["Multi", "Whole", "Flat"])
def test_space_works_in_traverse_and_govern(cli, name):
    cli(f"train --env toy:{name}-v0 {TINY}" + " --channels 4" * (name == "Flat"))
    cli(f"traverse ckpt.pt --env toy:{name}-v0")
    cli(f"govern ckpt.pt --env toy:{name}-v0 --set mu1=3")
    free = json.loads(Path("ckpt_govern/results.json").read_text())["free"]["return"]
    assert free == json.loads(Path("ckpt_traverse/results.json").read_text())["return"]


@pytest.mark.parametrize("name", toy.REFUSED)
def test_unsupported_spaces_are_rejected_by_name(cli, name):
    assert f"Error: {name} " in cli(f"train --env toy:{name}-v0", fails=True)


@pytest.mark.parametrize("name", ["Multi", "Last", "First", "Odd", "Flat"])
def test_preprocessing_round_trip(name):
    space = toy.SPACES[name][0]
    space.seed(0)
    states, obs = ObservationPreprocessor(serialize_space(space)), np.stack([space.sample() for _ in range(4)])
    states.update_statistics(states.to_tensor(obs))
    s = states.preprocess(obs)
    np.testing.assert_allclose(states.to_env(s.logit() if states.is_image else s), obs, atol=1e-3)


def test_unbatched_observation_is_rejected():
    with pytest.raises(UserError, match=r"obs\[None\]"):
        ObservationPreprocessor(serialize_space(toy.VECTOR)).to_tensor(np.zeros(3))


@pytest.mark.parametrize(
    ("space", "action", "a"),
    [
        (s.Discrete(3, start=-1), -1, [1, 0, 0]),
        (s.MultiDiscrete([3, 3], start=[-1, -1]), [-1, 1], [-1, 1]),
        (s.MultiDiscrete([2, 3]), [1, 2], [0, 1, 0, 0, 1]),
        (s.MultiBinary(2), [0, 1], [0, 1]),
        (s.Box(10, 30, (2,)), [10, 25], [-1, 0.5]),
        (s.Box(-np.inf, np.inf, (1,)), [7], [7]),
    ],
)
def test_the_action_vector(space, action, a):
    assert ActionCodec(serialize_space(space)).to_vector(np.array([action])).tolist() == [a]


BOUND = st.floats(width=32, allow_nan=False)


@given(BOUND, BOUND, st.floats(-1e4, 1e4))
def test_any_raw_action_in_any_box_is_legal_and_has_a_finite_vector(one, other, raw_action):
    low, high = sorted([one, other])
    if low < np.inf and high > -np.inf:
        actions = ActionCodec(serialize_space(space := s.Box(low, high, (1,))))
        action = actions.to_env(torch.tensor([[raw_action]]))
        assert space.contains(action[0]) and actions.to_vector(action).isfinite().all()


@given(st.lists(st.lists(st.floats(995, 1005), min_size=1, max_size=9), min_size=1, max_size=5))
def test_moments_do_not_depend_on_how_the_data_are_split(batches):
    moments, everything = RunningMeanStd(()), np.concatenate(batches)
    for batch in batches:
        moments.update(torch.tensor(batch))
    np.testing.assert_allclose([moments.mean, moments.variance], [everything.mean(), everything.var()], atol=2e-3)


def test_discrete_action_has_the_dtype_of_its_space():
    codec = ActionCodec(serialize_space(s.Discrete(3, dtype=np.int32)))
    assert codec.sample_uniform(2).dtype == np.int32
