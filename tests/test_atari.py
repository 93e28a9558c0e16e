"""The networks and losses that are specific to Atari, and the pretrained Breakout agent."""

import numpy as np
import pytest
import torch
from conftest import ROOT, new_agent
from pytest import approx

import acbvae
import envs
import train
from acbvae_kit.data import sources
from acbvae_kit.evaluation import evaluation_set, rollouts
from acbvae_kit.nn import image_decoders
from acbvae_kit.training import diagnostics
from experiments import metrics


def test_first_layer_reads_amplified_differences_and_newest_frame():
    agent, seen = new_agent("ALE/Pong-v5"), []
    agent.preprocessor.moments.mean = torch.rand(4, 84, 84)
    agent.encoder.features.conv2.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    agent.encoder.features(s := torch.rand(2, 4, 84, 84))
    x = s - agent.preprocessor.moments.mean
    plain = agent.encoder.features.conv1(torch.cat([8 * x.diff(dim=1), 2 * x[:, 3:]], dim=1)).relu()
    torch.testing.assert_close(seen[0], plain, atol=1e-4, rtol=0)


def test_rank_one_decoder_is_an_outer_product():
    decoder = image_decoders.LowRankDecoder(3, (1, 2, 3), hidden=4, rank=1)
    for layer, values in ((decoder.columns, [1.0, 2.0]), (decoder.rows, [0.0, 3.0, 5.0])):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(values)
    assert decoder(torch.ones(1, 3)).tolist() == [[[[0, 3, 5], [0, 6, 10]]]]


def test_changed_pixel_has_five_times_the_weight():
    agent = new_agent("ALE/Pong-v5", changed_pixel_weight=4.0, agent_sprite_size=0, algo="random", alpha=1.0, beta=0.0)
    agent.decoder.forward = lambda z: torch.zeros(len(z), 1, 84, 84)  # every pixel costs ln 2
    s = torch.zeros(1, 4, 84, 84)
    s[0, 0], next_s = 1, s.clone()  # older frames do not count
    next_s[0, 3, 0, :10] = 0.5
    loss, _ = train.joint_loss(
        agent, dict(obs=255 * s, a=agent.embed_action(np.zeros(1, int)), next_obs=255 * next_s[:, 3:])
    )
    assert loss.item() == approx((84 * 84 + 4 * 10) * np.log(2), rel=1e-4)


@pytest.mark.parametrize(("strength", "hinted"), [(0.4, False), (0, True)])
def test_diagnostics_detect_small_action_effect_on_gray_frames(strength, hinted):
    agent = acbvae.load(ROOT / "pretrained" / "Breakout.pt")
    torch.manual_seed(0)
    with envs.VecEnv(agent.settings.env, agent.settings.num_envs, [0]) as vec_env:
        rollout = train.collect_rollout(agent, vec_env)
    rollout["a"] *= strength
    assert any("ignores the action" in hint for hint in diagnostics.diagnose_training(agent, rollout)) == hinted


def test_pretrained_breakout_scores_and_only_right_and_left_move_the_paddle():

    agent = acbvae.load(ROOT / "pretrained" / "Breakout.pt")
    sources.reopen_source(agent)
    torch.manual_seed(0)
    results = metrics.measure_game(agent, evaluation_set.collect_evaluation_set(agent, None, seed=0))
    assert results["moved"][2:4].min() >= 50 and np.delete(results["moved"], [2, 3]).max() <= 8
    assert results["reach_error"] <= 4 and results["paddle_after_10"] < results["paddle_after_10_copying"] / 3
    with envs.VecEnv(agent.settings.env, 3, [0]) as vec_env:
        assert (
            envs.evaluate_policy(vec_env, rollouts.make_eval_policy(agent), seed=0, max_episode_steps=1000)[0].mean()
            > 20
        )  # at random: 1
