"""The layered decoder for Atari."""

import numpy as np
import pytest
import torch
from conftest import new_agent
from pytest import approx

import envs
from acbvae_kit.errors import UserError
from acbvae_kit.nn import layered_decoder
from acbvae_kit.training import auxiliary_losses

BREAKOUT = "BreakoutNoFrameskip-v4"


def create_paddle_agent():
    """An agent whose RIGHT and LEFT latents move the agent sprite 21 pixels for each unit."""
    agent = new_agent(BREAKOUT, action_scale=0.2).eval()
    agent.layered_decoder.raw_displacements.data = torch.tensor([[0, 0], [0, 0], [0, 0.5], [0, -0.5]]) + 3
    return agent, agent.layered_decoder


def test_sprite_at_fractional_position_is_interpolated():
    sprite = layered_decoder.Sprite(2, input_size=1)
    sprite.mask.data, sprite.visibility.bias.data = torch.tensor([[9.0, -9], [-9, -9]]), torch.tensor([9.0])
    # The one lit pixel of the mask lands on row 3 and column 5¼. Its intensity is ½.
    frame = sprite(torch.full((1, 1, 8, 8), -30.0), torch.tensor([[0, 2.25 / 4]]), torch.zeros(1, 1)).sigmoid()[0, 0]
    assert frame[3, 5:7].tolist() == approx([0.375, 0.125], abs=1e-3) and frame.sum().item() == approx(0.5, abs=1e-3)


def test_only_latents_with_a_displacement_move_the_agent_sprite():
    _, decoder = create_paddle_agent()
    positions, _ = decoder.compute_positions(torch.eye(20))
    assert positions[:, 1].tolist() == approx([0, 0, 0.5, -0.5] + [0] * 16, abs=1e-3)
    assert decoder.compute_positions(9 * torch.eye(20))[0][2, 1].item() == approx(0.9, abs=1e-3)  # the bound


def test_changing_displacements_preserves_the_sprite_position():
    agent, decoder = create_paddle_agent()
    agent.encoder.head.bias.data[1] = 0.6
    before = agent.encode(obs := np.zeros((1, 4, 84, 84), np.uint8))[0]
    position = decoder.compute_positions(torch.tensor(before))[0]
    decoder.raw_displacements.data *= 2
    after = agent.encode(obs)[0]
    assert after[0, 2] == approx(before[0, 2] / 2, rel=0.01) and before[0, 2] > 0.3
    torch.testing.assert_close(decoder.compute_positions(torch.tensor(after))[0], position, atol=0.01, rtol=0)


def test_reaching_lowers_rights_latent_with_left_and_leaves_fire_to_the_policy():
    agent, _ = create_paddle_agent()
    agent.act_from = lambda mu, *_: np.ones(len(mu), int)  # always FIRE
    obs, target = np.zeros((4, 4, 84, 84), np.uint8), np.full((4, 4), np.nan)
    target[:3, 2] = agent.encode(obs)[0][:3, 2] + [1, -1, 0]
    assert agent.reach(obs, target).tolist() == [2, 3, 1, 1]


def test_locator_selects_the_controlled_object_over_a_random_one():
    torch.manual_seed(0)
    locator, position = layered_decoder.AgentLocator(2, 32, 32), torch.zeros(1, 2, requires_grad=True)
    optimizer = torch.optim.Adam([*locator.parameters(), position], 0.01)
    for _ in range(200):
        change, action = torch.zeros(32, 1, 32, 32), torch.randint(2, (32,))
        for row, direction in ((26, action), (5, torch.randint(2, (32,)))):
            x = torch.randint(4, 28, (32,))
            change[range(32), 0, row, x], change[range(32), 0, row, x + 2 * direction - 1] = -0.5, 0.5
        optimizer.zero_grad()
        locator(change, action, position.expand(32, 2)).backward()
        optimizer.step()
    assert 16 * (position[0, 0].item() + 1) == approx(26, abs=4)


def test_open_loop_columns_feed_predictions_back_and_stop_at_episode_end():
    agent = new_agent(BREAKOUT, num_envs=1)
    agent.predict = lambda obs, action: obs[:, -1] + 1.0
    obs, done = np.zeros((12, 4, 84, 84), np.uint8), np.arange(12) == 9
    columns = auxiliary_losses.build_open_loop_columns(
        agent, envs.Transition(obs, np.zeros(12, int), np.zeros(12), obs, done, done, ~done)
    )
    assert columns["open_loop_obs"][:, -1, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 0, 0]
    assert torch.equal(columns["is_open_loop"], columns["open_loop_obs"][:, -1, 0, 0] > 0)


@pytest.mark.parametrize(
    "flags", [{"agent_sprite_size": 0}, {"latents": 6}, {"model": "concat"}, {"model": "beta-vae"}]
)
def test_plain_decoder_is_used_without_action_map_or_spare_latents(flags):
    assert new_agent(BREAKOUT, **flags).layered_decoder is None


def test_agent_sprite_size_is_rejected_outside_atari():
    with pytest.raises(UserError, match="only to Atari"):
        new_agent("CartPole-v1", agent_sprite_size=16)
