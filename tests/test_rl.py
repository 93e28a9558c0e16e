"""Rollouts contain valid transitions, returns are correct, and short runs learn."""

import math

import numpy as np
import pytest
import torch
from conftest import TINY, new_agent
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

import acbvae
import envs
import train
import traverse


def compute_advantages(reward, value, next_value, terminated, done, gamma=0.9, gae_lambda=1.0):
    columns = (np.array(x)[:, None] for x in (reward, value, next_value, terminated, done))
    return train.compute_gae(*columns, gamma, gae_lambda)[:, 0].tolist()


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_a_time_limit_bootstraps_and_a_terminal_state_does_not(terminated, target):
    result = compute_advantages([1, 1, 500], [0, 0, 0], [0.0, 10, 0], [False, terminated, False], [False, True, False])
    assert result == approx([1 + 0.9 * target, target, 500])  # the next episode's 500 leaks into neither


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(-9, 9)), min_size=1, max_size=9), st.floats(0, 1))
def test_with_lambda_one_the_advantage_is_return_minus_value(rows, gamma):
    reward, value = map(list, zip(*rows, strict=True))
    never = [False] * len(rows)
    discounted = sum(gamma**t * r for t, r in enumerate([*reward, 7.0]))
    assert compute_advantages(reward, value, [*value[1:], 7.0], never, never, gamma)[0] == approx(
        discounted - value[0], abs=1e-9
    )


@pytest.mark.parametrize(("env", "last"), [("toy:Three-v0", 1), ("toy:Five-v0", 1 + 0.5 * 5)])
def test_critic_bootstraps_from_the_true_successor(env, last):
    agent = new_agent(env, num_envs=2, rollout=7, gamma=0.5, gae_lambda=0.0)
    agent.critic.forward = lambda s: (s * agent.preprocessor.moments.std + agent.preprocessor.moments.mean)[
        :, 0
    ]  # V(s) = s
    with envs.VecEnv(env, 2, [0]) as vec_env:
        batch = train.collect_rollout(agent, vec_env)
    target = batch["return"]
    expected = torch.where(batch["next_obs"] == batch["next_obs"].max(), last, 1 + 0.5 * batch["next_obs"])
    assert target.tolist() == approx(expected[:, 0].tolist(), abs=1e-4)


def test_policy_losses():
    assert train.a2c_loss(tensor([-1.0, -2.0]), tensor([3.0, -1.0])) == approx(0.5)
    doubled = torch.full((2,), math.log(2))  # the gain is clipped, the harm is not
    assert train.ppo_loss(doubled, torch.zeros(2), tensor([1.0, -1.0]), clip=0.2) == approx(-(1.2 - 2) / 2)


@pytest.mark.parametrize(("env", "length"), [("toy:Three-v0", 3), ("toy:Five-v0", 5)])
def test_transitions_are_valid_across_episode_ends(env, length):
    with envs.VecEnv(env, 2, [0]) as vec_env:
        batch = train.collect_rollout(new_agent(env, num_envs=2, rollout=16), vec_env)
    assert torch.equal(batch["next_obs"], batch["obs"] + 1)
    assert batch["obs"][::2, 0].tolist() == [t % length for t in range(16)]
    assert list(vec_env.recent_returns) == [length] * (16 // length * 2)


def test_alignment_window_stops_at_episode_or_rollout_end():
    agent = new_agent("toy:Five-v0", num_envs=2, rollout=7, alignment=1.0, alignment_steps=3, action_scale=1.0)
    with envs.VecEnv("toy:Five-v0", 2, [0]) as vec_env:
        batch = train.collect_rollout(agent, vec_env)
    assert batch["later_obs"][::2, 0].tolist() == [3, 4, 5, 5, 5, 2, 2]
    assert torch.equal(
        batch["a_sum"].sum(1), (batch["later_obs"] - batch["obs"])[:, 0]
    )  # a one-hot for each step taken
    assert torch.equal(batch["a_sum"][1], batch["a"][1] + batch["a"][3] + batch["a"][5])


def test_a_minibatch_of_one_has_finite_losses(cli):
    cli("train --env toy:Point-v0 --num-envs 1 --rollout 9 --minibatch 4 --steps 18")
    assert np.isfinite(np.genfromtxt("ckpt.csv", delimiter=",", names=True)["reconstruction"]).all()


@pytest.mark.parametrize("flags", ["--steps 15000", "--algo a2c --steps 50000 --lr 3e-3"])
def test_a_short_run_learns_to_act_and_to_predict(cli, flags):
    assert "Hint" not in cli(f"train --env toy:Point-v0 {flags}")
    agent = acbvae.load("ckpt.pt")
    with envs.VecEnv("toy:Point-v0", 100, [0]) as vec_env:
        assert envs.evaluate_policy(vec_env, agent.act, seed=0)[0].mean() > -12  # standing still gives −40
    errors = traverse.traverse(agent, env="toy:Point-v0").results["prediction_error"]
    assert errors["model"] < 0.5 * min(errors["shuffled_actions"], errors["copy_state"])


def test_cartpole_is_solved(cli):
    cli("train --env CartPole-v1 --steps 60000")
    with envs.VecEnv("CartPole-v1", 10, [0]) as vec_env:
        assert envs.evaluate_policy(vec_env, acbvae.load("ckpt.pt").act, seed=0)[0].mean() >= 475


def test_the_same_seed_gives_the_same_weights(cli):
    for name, seed, threads in (("a", 1, 1), ("b", 1, 2), ("c", 2, 1)):
        torch.set_num_threads(threads)
        cli(f"train --env toy:Point-v0 {TINY} --hidden 128 --seed {seed} --out {name}.pt")
    a, b, c = (torch.load(f"{name}.pt")["weights"].values() for name in "abc")
    assert all(map(torch.equal, a, b)) and not all(map(torch.equal, a, c))


def test_rare_value_is_not_clipped_in_the_target():
    agent = new_agent("toy:Point-v0", algo="random")
    agent.decoder.forward = lambda z: torch.zeros(len(z), 3)
    batch = dict(obs=torch.zeros(1, 3), a=torch.zeros(1, 2), next_obs=tensor([[22.0, 0, 0]]))
    assert train.joint_loss(agent, batch)[1]["reconstruction"].item() == approx(22**2)
