"""The equations against numbers worked by hand, and which loss reaches which weights."""

import math

import numpy as np
import pytest
import torch
from conftest import collect_batch, new_agent
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import tensor

import acbvae
import train
from acbvae_kit.nn import image_encoders, layers
from acbvae_kit.presets import VECTOR
from acbvae_kit.training import auxiliary_losses, diagnostics


def test_reparameterize():
    mu, sigma = tensor([[1.0, -2.0]], requires_grad=True), tensor([[0.5, 3.0]], requires_grad=True)
    z = acbvae.reparameterize(mu, sigma, tensor([[2.0, -1.0]]))
    z.sum().backward()
    assert z.tolist() == [[2, -5]]
    assert mu.grad.tolist() == [[1, 1]] and sigma.grad.tolist() == [[2, -1]]


def test_map_action():
    assert acbvae.map_action(tensor([[3.0, -1.0]]), 5).tolist() == [[3, -1, 0, 0, 0]]


def test_kl_divergence():
    kl = acbvae.kl_divergence(tensor([[0.0, 2.0, 0.0]]), tensor([[1.0, 1.0, 2.0]]))
    assert kl[0].tolist() == approx([0, 2, 1.5 - math.log(2)])


@given(st.floats(-5, 5), st.floats(0.01, 5))
def test_kl_divergence_agrees_with_torch(mu, sigma):
    q, p = torch.distributions.Normal(mu, sigma), torch.distributions.Normal(0, 1)
    assert acbvae.kl_divergence(q.loc, q.scale) == approx(torch.distributions.kl_divergence(q, p).item(), abs=1e-4)


@pytest.mark.parametrize("repeats", [1, 2])
def test_reconstruction_sums_over_elements_and_averages_over_the_batch(repeats):
    prediction, target = tensor([[1.0, 2.0], [0.0, 0.0]]).repeat(repeats, 1), torch.zeros(2 * repeats, 2)
    assert acbvae.reconstruction_loss(prediction, target, image=False) == approx((1 + 4) / 2)
    three_to_one, lit = torch.full((repeats, 1, 1, 2), math.log(3)), tensor([[[[1.0, 0.0]]]]).repeat(repeats, 1, 1, 1)
    assert acbvae.reconstruction_loss(three_to_one, lit, image=True) == approx(-math.log(3 / 4) - math.log(1 / 4))


def test_joint_loss():
    assert acbvae.ac_loss(tensor(2.0), tensor([0.5, 1.0]), beta=4) == 8
    assert acbvae.total_loss(tensor(1.0), tensor(8.0), alpha=0.25) == 3


def test_capacity_objective_penalizes_distance_from_capacity():
    assert acbvae.ac_loss(tensor(2.0), tensor([0.5, 1.0]), beta=4, capacity=2) == 4


def test_active_latents():
    mu = tensor([[1.0, 0.0, 0.0, 0.4], [-1.0, 0.0, 0.0, 0.0]])  # the last has 0.08 nats in one state, 0.04 on average
    assert diagnostics.count_active_latents(mu, tensor([[1.0, 0.5, 1.0, 1.0]] * 2)) == 2


@pytest.mark.parametrize(("width", "expected"), [(0, 2**2), (2, 2 * math.log(1 + 2**2 / (2 * 1**2)))])
def test_alignment_loss(width, expected):
    agent = new_agent("toy:Point-v0", alignment_width=width, action_scale=0.5)
    assert auxiliary_losses.alignment_loss(agent, tensor([[1.0, 3.0]]), tensor([[1.0, 1.0]])) == approx(expected)


def test_alignment_measures_that_opposite_actions_cancel_and_reach_uses_it():
    agent, a = new_agent("toy:Offset-v0", action_scale=1.0, algo="random"), torch.eye(3)
    effects = tensor([[0.5, 0, -0.5], [0, 0, 0], [-0.5, 0, 0.5]])  # left, no-op, right
    for _ in range(300):
        auxiliary_losses.alignment_loss(agent, effects, a)
    torch.testing.assert_close(agent.latent_effects, effects, atol=1e-3, rtol=0)
    agent.encode = lambda obs: (np.zeros((3, agent.n)), None)
    assert agent.reach(None, [[np.nan, np.nan, x] for x in (-1, 0, 1)]).tolist() == [-1, 0, 1]


def test_sparsity_loss():
    agent = new_agent("toy:Point-v0", latents=3)
    agent.decoder.forward = lambda z: z[:, 2:] * tensor([3.0, 4.0, 0.0])  # ‖·‖₁ = 7 and ‖·‖₂ = 5
    mu = tensor([[9.0, 9.0, 0.0], [1.0, 1.0, 2.0]])
    assert auxiliary_losses.sparsity_loss(agent, mu, torch.ones(2, 2)) == approx(2 * (7 - 0.8 * 5))


def test_action_scale_and_beta_are_derived_from_data_unless_given(cli):
    obs, action = np.random.default_rng(0).normal(size=(2, 5000, 2))
    np.savez("slow.npz", obs=obs, action=action.clip(-1, 1), next_obs=obs + 0.05 * action.clip(-1, 1))
    variants = [{"seed": 0}, {"seed": 1}, {"beta": 0.5}, {"action_scale": 0.7}, {"paper": True}]
    settings = [new_agent("", data="slow.npz", **flags).settings for flags in variants]
    assert [x.action_scale for x in settings] == approx([0.1, 0.1, 0.1, 0.7, 1], rel=0.05)
    assert [x.beta for x in settings] == approx([0.0005 / 9] * 2 + [0.5, 0.0005, 0.0005], rel=0.1)
    assert settings[0].beta == settings[1].beta


def test_free_bits_decay_only_for_unmapped_latents():
    kl = tensor([1.0, 1.0, 5.0])
    floored = [auxiliary_losses.apply_free_bits(kl, 3.0, num_mapped=1, progress=p).tolist() for p in (0, 1 / 3, 1)]
    assert floored == [[3, 3, 5], [3, 1.5, 5], [3, 1, 5]]


def test_duplicated_batch_has_the_same_loss():
    agent = new_agent("toy:Point-v0", beta=3.0, alpha=0.5, algo="random", sparsity=0)
    with torch.no_grad():  # μ = 2, σ = 1 and ŝ = 1, whatever the state
        for layer, bias in (
            (agent.encoder.head, [2.0] * 4 + [math.log(math.e - 1)] * 4),
            (agent.decoder.layers[-1], [1.0] * 3),
        ):
            layer.weight.zero_()
            layer.bias.copy_(tensor(bias))
    for repeats in (1, 2):
        batch = dict(
            obs=torch.zeros(repeats, 3), a=torch.ones(repeats, 2), next_obs=tensor([[1.0, 2.0, 4.0]] * repeats)
        )
        assert train.joint_loss(agent, batch)[0].item() == approx(0.5 * ((0 + 1 + 9) + 3 * 4 * 2))


def find_trained_modules(agent, loss):
    agent.zero_grad()
    loss.backward(retain_graph=True)
    names = ((name.removeprefix("encoder.").split(".")[0], p) for name, p in agent.named_parameters())
    return {name for name, p in names if p.grad is not None and p.grad.any()}


@pytest.mark.parametrize("env", ["toy:Point-v0", "toy:Odd-v0"])
def test_which_loss_reaches_which_weights(env):
    agent = new_agent(env, rollout=4)
    _, terms = train.joint_loss(agent, collect_batch(agent))
    encoder = {"features", "head"}
    assert find_trained_modules(agent, terms["reconstruction"]) == encoder | {"decoder"}
    assert find_trained_modules(agent, terms["kl"].sum()) == encoder
    assert find_trained_modules(agent, terms["policy"]) == encoder | {"policy"}
    assert find_trained_modules(agent, terms["critic"]) == (
        {"critic", "features"} if agent.preprocessor.is_image else {"critic"}
    )


@pytest.mark.parametrize("alpha", [0.0, 0.01])
def test_only_alpha_zero_gives_plain_rl_gradients(alpha):
    agent = new_agent("toy:Point-v0", alpha=alpha, rollout=4)
    loss, terms = train.joint_loss(agent, collect_batch(agent))
    ours, plain = (
        torch.autograd.grad(x, [*agent.parameters()], retain_graph=True, materialize_grads=True)
        for x in (loss, terms["policy"] + 0.5 * terms["critic"])
    )
    assert all(map(torch.allclose, ours, plain)) == (alpha == 0)


@pytest.mark.parametrize("i", [0, 1])
def test_action_i_moves_only_latent_i(i):
    agent, seen = new_agent("toy:Point-v0", action_scale=0.25), []
    agent.decoder.register_forward_pre_hook(lambda _, z: seen.append(z[0].detach()))
    s = torch.ones(1, 3)
    for action in (np.zeros((1, 2)), 0.5 * np.eye(2)[[i]]):  # 0.5 is the action's upper bound
        torch.manual_seed(0)
        agent(s, agent.embed_action(action))
        agent.predict(s.numpy(), action)
    for before, after in zip(seen[:2], seen[2:], strict=True):
        assert (after - before)[0].tolist() == approx(0.25 * np.eye(4)[i], abs=1e-6)


def test_policy_reads_h_or_the_z_that_it_sampled():
    mu, sigma, raw_action = torch.ones(1, 4), torch.full((1, 4), 0.5), tensor([[0.0, 0.0] + [4.0] * 4])  # a, then ε
    for reads, kept, expected in (("h", 2, [1] * 4 + [0.5] * 4), ("z", 6, [3] * 4)):
        agent, seen = new_agent("toy:Point-v0", policy_reads=reads), []
        assert agent.get_action_distribution(mu, sigma).sample().shape == (1, kept)
        agent.policy.layers.register_forward_pre_hook(lambda _, h, seen=seen: seen.append(h[0][0].tolist()))
        agent.get_action_distribution(mu, sigma).log_prob(raw_action[:, :kept])
        assert seen == [expected]


def compute_loss_with(rollout, agent, **changes):
    for name, value in changes.items():
        setattr(agent.settings, name, value)
    torch.manual_seed(0)
    return train.joint_loss(agent, rollout)[0].item()


def test_alignment_enters_the_loss_with_its_weight():
    agent = new_agent("toy:Point-v0", alignment=1.0, alpha=0.5, rollout=4, action_scale=1.0, alignment_width=0)
    rollout = collect_batch(agent)
    mu, later_mu = (agent.encoder(agent.preprocessor(rollout[key][:17]))[0] for key in ("obs", "later_obs"))
    error = (later_mu[:, :2] - mu[:, :2] - rollout["a_sum"][:17]).square().sum(1).mean().item()
    increase = compute_loss_with(rollout, agent, alignment=3.0) - compute_loss_with(rollout, agent, alignment=0.0)
    assert error > 0.1 and increase == approx(0.5 * 3 * error, rel=1e-4)


def test_entropy_enters_the_loss_as_a_bonus():
    agent = new_agent("toy:Point-v0", action_std=2.0, rollout=4)
    rollout, entropy = collect_batch(agent), 2 * (0.5 * math.log(2 * math.pi * math.e) + math.log(2))
    increase = compute_loss_with(rollout, agent, entropy=0.1) - compute_loss_with(rollout, agent, entropy=0.0)
    assert increase == approx(-0.1 * entropy, rel=1e-4)


def test_free_bits_stop_the_kl_gradient_below_the_floor():
    for floor, has_gradient in ((0.0, True), (50.0, False)):
        agent = new_agent("toy:Point-v0", algo="random", free_nats=floor, alignment=0, beta=1.0, rollout=4)
        agent.decoder.layers[-1].weight.data.zero_()  # so that the KL alone reaches the encoder
        train.joint_loss(agent, collect_batch(agent), progress=0)[0].backward()
        assert (agent.encoder.head.bias.grad.abs().max() > 1e-5) == has_gradient


def test_paper_uses_mlps_and_no_auxiliary_losses_on_sprites():
    agent = new_agent("DSprites-v0", paper=True, num_envs=2, rollout=2)
    assert {type(x) for x in agent.modules() if [*x.parameters(recurse=False)]} == {torch.nn.Linear}
    assert agent.encoder.features.layers[1].in_features == 64 * 64
    loss, terms = train.joint_loss(agent, collect_batch(agent))
    assert loss.item() == approx((terms["reconstruction"] + 20 * terms["kl"].sum()).item())


@pytest.mark.parametrize(
    ("model", "action", "future", "noise", "beta"),
    [
        ("ac-beta-vae", True, True, True, VECTOR["beta"]),
        ("ac-vae", True, True, True, 1),
        ("ac-ae", True, True, False, 0),
        ("concat", True, True, True, VECTOR["beta"]),
        ("beta-vae", False, True, True, VECTOR["beta"]),
        ("vae", False, True, True, 1),
        ("beta-vae-same", False, False, True, VECTOR["beta"]),
        ("vae-same", False, False, True, 1),
    ],
)
def test_what_each_baseline_depends_on(model, action, future, noise, beta):
    agent, s = new_agent("toy:Point-v0", model=model, algo="random"), torch.ones(1, 3)

    def loss(a=0.0, next_s=s, seed=0):
        torch.manual_seed(seed)
        return train.joint_loss(agent, dict(obs=s, a=torch.full((1, 2), a), next_obs=next_s))[1][
            "reconstruction"
        ].item()

    assert [changed != loss() for changed in (loss(a=0.5), loss(next_s=-s), loss(seed=1))] == [action, future, noise]
    assert agent.settings.beta == beta and agent.num_mapped == 2 * model.startswith("ac-")


def test_action_std_is_bounded_and_out_of_bounds_mean_is_penalized():
    agent = new_agent("toy:Point-v0", rollout=4, min_action_std=0.3)
    agent.policy.log_std.data = tensor([0.01, 0.5]).log()
    agent.policy.layers[-1].weight.data.zero_()
    agent.policy.layers[-1].bias.data = tensor([-3.0, 0.9])
    assert agent.get_action_distribution(torch.zeros(1, 4), torch.ones(1, 4)).stddev[0].tolist() == approx([0.3, 0.5])
    rollout = collect_batch(agent)
    increase = compute_loss_with(rollout, agent, bound_penalty=0.5) - compute_loss_with(
        rollout, agent, bound_penalty=0.0
    )
    assert increase == approx(0.5 * 2**2, rel=1e-4)


def test_glimpse_is_translation_invariant():
    glimpse, s = image_encoders.Glimpse(0.38, cell_count=8), torch.zeros(2, 1, 64, 64)
    s[0, 0, 18:24, 40:44] = s[1, 0, 42:48, 16:20] = 1
    positions = (
        layers.create_coordinate_grid(8, 8)[[2 * 8 + 5, 5 * 8 + 2], None] * 2
    )  # the cells that hold it, as AttentionPool returns them
    seen, elsewhere = glimpse(s, positions), glimpse(s, positions.flip(0))
    assert torch.allclose(seen[0], seen[1], atol=1e-4) and not torch.allclose(seen, elsewhere, atol=1e-2)
