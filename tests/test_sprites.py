"""The sprite environments and the DCI metric."""

import math

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT, new_agent
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import dsprites_env
from acbvae_kit import presets
from acbvae_kit.data import sources
from acbvae_kit.evaluation import dci
from traverse import traverse

ENV_IDS = ["DSprites-v0", "DSpritesColor-v0"]


def create_env(factors, **options):
    env = dsprites_env.DSprites(color=True, **options)
    env.reset(seed=0)
    env.factors = np.array(factors, float)
    return env


@pytest.mark.parametrize("name", [*ENV_IDS, "DSpritesFullTurn-v0"])
def test_env_checker_passes_and_episodes_last_30_steps(name):
    env = gym.make(name)
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert [env.step(np.zeros(4, int))[1:4] for _ in range(30)] == [(0, False, False)] * 29 + [(0, False, True)]


@pytest.mark.parametrize(("y", "x", "scale"), [(0, 1, 1), (1, 0, 1), (0.5, 0.5, 0)])
def test_the_heart_matches_dsprites(y, x, scale):
    rows, columns = create_env([y, x, 0.5, scale, 0]).render_observation().any(2).nonzero()
    size = 0.5 + 0.5 * scale
    assert len(rows) == approx(225 * size**2, rel=0.08)
    assert (np.ptp(columns) + 1, np.ptp(rows) + 1) == approx((20 * size, 18 * size), abs=2)
    assert (rows.mean() + 0.5, columns.mean() + 0.5) == approx((16 + 32 * y, 16 + 32 * x), abs=1)


def test_rotation_spans_half_a_turn_or_a_whole_one():
    left, upright, right = (create_env([0.5, 0.5, r, 1, 0]).render_observation() for r in (0, 0.5, 1))
    assert np.array_equal(left, np.rot90(upright)) and np.array_equal(right, np.rot90(upright, -1))
    env = create_env([0.5, 0.5, 0.9375, 1, 0], full_turn=True)
    assert env.step(np.array([0, 0, 1, 0]))[4]["factors"][2] == 0.0625


@given(st.lists(st.floats(0, 1), min_size=5, max_size=5), st.lists(st.integers(-1, 1), min_size=4, max_size=4))
def test_step_is_an_eighth_and_hue_is_independent_of_the_action(factors, action):
    after = create_env(factors).step(np.array(action))[4]["factors"]
    assert after[:4] == approx([min(max(f + a / 8, 0), 1) for f, a in zip(factors, action, strict=False)])
    assert after[4] == approx((factors[4] + 1 / 3) % 1)


def test_hue_goes_red_green_blue():
    env = create_env([0.5, 0.5, 0.5, 1, 2 / 3])
    assert [env.step(np.zeros(4, int))[0][32, 32].tolist() for _ in range(3)] == (255 * np.eye(3)).tolist()


def test_square_is_resampled_while_the_heart_is_static():
    env = gym.make("DSprites-v0")
    factors = env.reset(seed=0)[1]["factors"]
    frames = np.stack([env.step(np.zeros(4, int))[0][..., 0] > 0 for _ in range(30)])
    heart = create_env([*factors, 0]).render_observation().any(2)
    assert np.array_equal(frames.all(0), heart)
    assert 100 < np.median((frames & ~heart).sum((1, 2))) < 361


A, Q = 5 * np.eye(5), 1 - math.log(2) / math.log(10)


@pytest.mark.parametrize(
    ("importance", "scores"),
    [
        (A, (1, 1)),
        (np.array([[1, 0], [0, 1], [0, 0]]), (1, 1)),
        (np.zeros((5, 5)), (0, 0)),
        (np.vstack([A, A]), (1, Q)),
        (np.hstack([A, A]), (Q, 1)),
    ],
)
def test_dci_known_answers(importance, scores):
    assert dci.compute_dci_scores(importance) == approx(scores, abs=1e-6)


def test_dci_distinguishes_disentangled_entangled_and_random_codes():
    factors, noise = np.random.default_rng(0).random((2, 1000, 2))
    clean, mixed, useless = (dci.compute_dci(mu, factors) for mu in (-factors, factors @ [[1, 1], [1, -1]], noise))
    assert clean["disentanglement"] > 0.99 and clean["informativeness"].max() < 0.02
    assert clean["correlation"].diagonal() == approx(-1)
    assert mixed["disentanglement"] < 0.2
    assert useless["informativeness"].min() > 0.9


def test_paper_gives_the_stated_values():
    for env, beta in zip(ENV_IDS, (20, 6), strict=True):
        s = presets.resolve_settings(env[:-3], {"env": env}, paper=True)
        assert (s.beta, new_agent(env).n, s.steps, s.channels, s.alignment, s.free_nats) == (
            beta,
            10,
            1_100_000,
            0,
            0,
            0,
        )
    for game, n in (("Breakout", 5), ("Seaquest", 20)):
        s = presets.resolve_settings(sources.inspect_env(f"ALE/{game}-v5")[0], {"env": f"ALE/{game}-v5"}, paper=True)
        assert (s.algo, s.alpha, s.beta, s.latents) == ("a2c", 0.001, 10, n)
    hopper = new_agent("Hopper-v4", paper=True)
    assert (hopper.n, hopper.settings.action_scale, hopper.settings.min_action_std) == (6, 1, 0)
    s = presets.resolve_settings("image data", {"data": "images.npz"}, paper=True)
    assert (s.alignment, s.free_nats, s.action_scale, s.decoder_lr_scale) == (0, 0, 1, 1)


def test_a_short_run_puts_position_in_its_own_latents(cli):
    cli("train --env DSpritesColor-v0 --steps 20000")
    correlation = np.array(traverse("ckpt.pt").results["dci"]["correlation"])
    assert correlation[0, 0] > 0.9 and correlation[1, 1] > 0.9


@pytest.mark.parametrize("name", ENV_IDS)
def test_the_pretrained_model_has_each_factor_in_its_own_latent(name):
    dci = traverse(ROOT / "pretrained" / f"{name}.pt").results["dci"]
    assert np.diagonal(dci["correlation"])[:4].min() > 0.95 and dci["disentanglement"] > 0.9
