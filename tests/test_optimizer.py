"""SoapAdam behaves like torch.optim.Adam, and its preconditioning helps."""

import copy

import pytest
import torch
from conftest import new_agent

import train
from acbvae_kit.nn.soap_adam import SoapAdam


def create_optimizer(agent):
    optimizer = train.create_optimizer(agent)
    for group in optimizer.param_groups:
        group["lr"] = agent.settings.lr * group.get("lr_scale", 1)
    return optimizer


def take_steps(agent, optimizer, seeds):
    """A loss with a different gradient for every weight, long enough to be clipped on odd seeds."""
    for seed in seeds:
        torch.manual_seed(seed)
        size = 1.0 if seed % 2 else 1e-4
        optimizer.zero_grad()
        sum((size * torch.randn(w.shape) * w.sin()).sum() for w in agent.parameters()).backward()
        torch.nn.utils.clip_grad_norm_(agent.parameters(), 1)
        optimizer.step()


@pytest.mark.parametrize("env", ["toy:Point-v0", "toy:Odd-v0"])
def test_unpreconditioned_steps_equal_torch_adam(env):
    ours = new_agent(env, decoder_lr_scale=3.0, hidden=8, lr=0.01, max_precond_dim=0)
    theirs, optimizer = copy.deepcopy(ours), create_optimizer(ours)
    rest = [w for name, w in theirs.named_parameters() if not name.startswith("decoder")]
    adam = torch.optim.Adam([{"params": rest}, {"params": theirs.decoder.parameters(), "lr": 0.03}], lr=0.01)
    take_steps(ours, optimizer, range(6))
    take_steps(theirs, adam, range(6))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_preconditioning_learns_from_correlated_inputs():
    errors = []
    for max_precond_dim in (0, 128):
        agent = new_agent("toy:Point-v0", hidden=16, max_precond_dim=max_precond_dim)
        optimizer, x = create_optimizer(agent), torch.randn(256, 1) + 0.02 * torch.randn(256, 16)
        target = 5 * (x[:, :8] - x[:, 8:])  # all in the small differences
        for step in range(200):
            optimizer.zero_grad()
            (error := (agent.encoder.head(x) - target).square().mean()).backward()
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
            optimizer.step()
        errors.append(error.item())
    assert errors[1] < 0.1 * errors[0]


def test_restored_optimizer_continues_identically():
    agent = new_agent("toy:Odd-v0", hidden=8, max_precond_dim=128)
    optimizer = create_optimizer(agent)
    take_steps(agent, optimizer, range(12))
    twin = new_agent("toy:Odd-v0", hidden=8, max_precond_dim=128)
    twin.load_state_dict(agent.state_dict())
    restored = create_optimizer(twin)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(agent, optimizer, range(12, 27))
    take_steps(twin, restored, range(12, 27))
    torch.testing.assert_close(agent.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)


def test_torch_adam_is_interchangeable_across_resumes(cli, monkeypatch):
    cli("train --env toy:Point-v0 --steps 2048")
    with monkeypatch.context() as patch:
        patch.setattr(train, "create_optimizer", lambda agent: torch.optim.Adam(agent.parameters()))
        cli("train --resume --env toy:Point-v0 --steps 12288")
    cli("train --resume --env toy:Point-v0 --steps 14336")
    saved = torch.load("ckpt.pt")
    assert saved["optimiser"]["state"][0]["step"] == 14336 / 256 * 10 and saved["log"][-1, 2] > -20  # at first, −40


def test_it_follows_the_optimizer_interface():
    """Gradients cleared by the module, a frozen parameter, a closure, a scheduler and a group added later."""
    models = [torch.nn.Linear(3, 2), None]
    models[1] = copy.deepcopy(models[0])
    for model, optimizer_class in zip(models, (SoapAdam, torch.optim.Adam), strict=True):
        frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        optimizer = optimizer_class([model.weight, frozen], lr=0.1)
        optimizer.add_param_group({"params": [model.bias], "lr": 0.2})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def compute_loss(model=model):
            model.zero_grad()
            (loss := (model(torch.ones(3)) - 5).square().sum()).backward()
            return loss

        losses = [(optimizer.step(compute_loss), scheduler.step())[0].item() for _ in range(4)]
        assert losses[-1] < losses[0] and frozen == 1 and isinstance(optimizer, torch.optim.Optimizer)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
