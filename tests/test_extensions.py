"""One subclass can add a loss, a setting, an encoder or a decoder. The classes come from docs/extending.md."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, TINY_SETTINGS, collect_batch, new_agent
from pytest import approx

import acbvae
from train import joint_loss, train
from traverse import traverse

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def mine(cli, monkeypatch):
    """The manual's examples, saved as the module `mine`."""
    Path("mine.py").write_text("\n".join(code for code in EXAMPLES if "class " in code), encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("mine")
    del sys.modules["mine"]


def test_each_example_has_at_most_20_lines():
    assert len(EXAMPLES) >= 4 and max(len(code.splitlines()) for code in EXAMPLES) <= 20


def test_extra_setting_is_a_flag_and_extra_loss_is_a_log_column(cli, mine):
    command = f"train --env toy:Point-v0 {TINY} --model mine:TotalCorrelationAgent"
    for weight in (0, 2):
        cli(f"{command} --tc-weight {weight} --out {weight}.pt")
    without, with_term = (np.genfromtxt(f"{weight}.csv", delimiter=",", names=True) for weight in (0, 2))
    assert not without["tc"].any() and with_term["tc"].all() and without["kl"][-1] != with_term["kl"][-1]
    assert {"policy", "critic"} <= set(with_term.dtype.names)
    assert acbvae.load("2.pt", model=mine.TotalCorrelationAgent).settings.tc_weight == 2
    assert "tc_weight=2.0" in cli("compare 0.pt 2.pt --out table.csv")
    assert "--tc-weight" in cli(f"{command} --tc-weight 3 --out 2.pt --resume", fails=True)
    with pytest.raises(ValueError, match="--tc-weight must be of type float"):
        train("toy:Point-v0", model=mine.TotalCorrelationAgent, tc_weight="high")


def test_total_correlation_example_separates_dependent_from_independent_latents(mine):
    torch.manual_seed(0)
    agent, mu = new_agent("toy:Point-v0", model=mine.TotalCorrelationAgent, tc_weight=1.0), torch.randn(1000, 2)
    independent, dependent = (
        agent.compute_extra_losses({}, acbvae.Prediction(x, torch.ones(1000, 2), None))["tc"]
        for x in (mu, mu[:, [0, 0]])
    )
    assert (independent, dependent) == approx((0, -0.5 * np.log(1 - 0.5**2)), abs=0.04)  # a correlation of ½


def test_custom_image_encoder_is_trained_by_the_critic_and_reloads(mine):
    agent = new_agent("toy:Odd-v0", model=mine.PoolingAgent, rollout=4)
    joint_loss(agent, collect_batch(agent))[1]["critic"].backward()
    assert all(parameter.grad.any() for parameter in agent.encoder.parameters())
    trained = train("toy:Odd-v0", model=mine.PoolingAgent, out="a.pt", **TINY_SETTINGS)
    obs = np.full((1, 40, 56, 1), 99, np.uint8)
    assert np.array_equal(acbvae.load("a.pt", mine.PoolingAgent).encode(obs), trained.encode(obs))


def test_replacing_the_image_encoder_after_construction_is_rejected():
    class LateAgent(acbvae.Agent):
        def __init__(self, *args):
            super().__init__(*args)
            self.encoder = self.create_encoder()

    with pytest.raises(ValueError, match="Override create_encoder"):
        new_agent("toy:Odd-v0", model=LateAgent)


class ResidualAgent(acbvae.Agent):
    def forward(self, s, a):
        prediction = super().forward(s, a)
        return prediction._replace(next_s=s + prediction.next_s)


@pytest.mark.parametrize("variant", ["target", "forward"])
def test_state_difference_decoder_predicts_states_and_has_no_traversal(mine, capsys, variant):
    model = mine.DifferenceAgent if variant == "target" else ResidualAgent
    agent = train("toy:Point-v0", model=model, algo="random", steps=4000)
    assert "no latent traversals" in capsys.readouterr().out
    assert agent.predict([[1001.0, 999, 1000]], [[0.4, -0.4]])[0] == approx([1001.4, 998.6, 1000.1], abs=0.1)
    with pytest.raises(ValueError, match="z alone"):
        agent.decode(np.zeros((1, agent.n)))
    report = traverse(agent)
    assert "z alone" in repr(report) and not report.results["sweep_values"] and report.results["fidelity"] > 0.9


@pytest.mark.parametrize(
    ("condition", "num_mapped", "is_aligned"),
    [
        (lambda self, z, a: torch.cat([a, z], 1), 0, True),
        (lambda self, z, a: torch.cat([z, a], 1), 0, True),
        (lambda self, z, a: z * (1 + acbvae.map_action(a, self.n)), 2, True),
        (lambda self, z, a: z + acbvae.map_action(a, self.n).flip(1), 0, True),
        (lambda self, z, a: z, 0, False),
    ],
)
def test_mapped_latents_and_alignment_follow_from_condition(condition, num_mapped, is_aligned):
    agent = new_agent("toy:Point-v0", model=type("Mine", (acbvae.Agent,), {"condition": condition}), alignment=1.0)
    assert (agent.num_mapped, "alignment" in joint_loss(agent, collect_batch(agent))[1]) == (num_mapped, is_aligned)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"extra_settings": {"beta": 1.0}}, "unused name"),
        ({"compute_extra_losses": lambda self, batch, prediction: {"kl": prediction.mu.sum()}}, "unused identifier"),
        ({"compute_extra_losses": lambda self, batch, prediction: {"mine": prediction.mu}}, "scalar"),
        ({"create_decoder": lambda self: torch.nn.Linear(self.n, 1)}, "must return"),
        ({"get_target": lambda self, s, next_s: next_s**3}, "affine"),
    ],
)
def test_invalid_extension_is_rejected(members, message):
    with pytest.raises(ValueError, match=message):
        train("toy:Point-v0", model=type("Mine", (acbvae.Agent,), members), **TINY_SETTINGS)
