"""`check_answer(answer)` tests an exercise of the notebook.

Each check starts with a small example that a student can verify on paper. It then compares values and gradients
with the project's own code on inputs of several shapes, which detects hard-coded sizes and detached tensors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, tensor

import acbvae
import govern
from acbvae import Agent, Prediction

SHAPES = [(1, 2, 1), (4, 7, 3), (5, 6, 5)]  # (B, n, m)


def assert_close(description: str, actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    expected = np.asarray(expected.detach() if isinstance(expected, Tensor) else expected, float)
    if actual is None:
        raise AssertionError(f"{description}: expected {expected.round(3).tolist()}, but got None.")
    actual = np.asarray(actual.detach() if isinstance(actual, Tensor) else actual, float)
    if actual.shape != expected.shape:
        raise AssertionError(f"{description}: expected the shape {expected.shape}, but got {actual.shape}.")
    if not np.allclose(actual, expected, atol=tolerance):
        raise AssertionError(
            f"{description}: expected {expected.round(3).tolist()}, but got {actual.round(3).tolist()}."
        )


def assert_same_gradients(description: str, actual: Tensor, expected: Tensor, inputs: dict[str, Tensor]) -> None:
    """Assert that `actual` equals `expected`, and has the same gradient with respect to each of `inputs`."""
    assert_close(description, actual, expected)
    weights = torch.rand_like(expected) + 0.5  # unequal, so that errors in different elements cannot cancel
    for name, x in inputs.items():
        gradient = None
        if isinstance(actual, Tensor) and actual.requires_grad:
            (gradient,) = torch.autograd.grad((weights * actual).sum(), x, retain_graph=True, allow_unused=True)
        if gradient is None:
            raise AssertionError(
                f"{description}: expected a gradient with respect to {name}, but there is none. "
                "Look for detach(), item(), NumPy or torch.tensor(...), which leave the autograd graph."
            )
        (expected_gradient,) = torch.autograd.grad((weights * expected).sum(), x, retain_graph=True)
        assert_close(f"{description}, the gradient with respect to {name}", gradient, expected_gradient)


def sample_posterior(batch_size: int, n: int) -> tuple[Tensor, Tensor]:
    """Return a random μ and σ that require gradients."""
    return torch.randn(batch_size, n).requires_grad_(), (torch.rand(batch_size, n) + 0.3).requires_grad_()


def check_reparameterize(answer: Any) -> None:
    z = answer(tensor([[1.0, -2.0]]), tensor([[0.5, 3.0]]), tensor([[2.0, -1.0]]))
    assert_close("z for μ = [1, −2], σ = [0.5, 3] and ε = [2, −1]", z, [[2, -5]])
    for batch_size, n, _ in SHAPES:
        (mu, sigma), epsilon = sample_posterior(batch_size, n), torch.randn(batch_size, n)
        actual, expected = answer(mu, sigma, epsilon), acbvae.reparameterize(mu, sigma, epsilon)
        assert_same_gradients(f"z for B = {batch_size} and n = {n}", actual, expected, {"μ": mu, "σ": sigma})


def check_map_action(answer: Any) -> None:
    a_map = answer(tensor([[3.0, -1.0], [0.0, 2.0]]), 5)
    assert_close("a_map for the actions [3, −1] and [0, 2], with n = 5", a_map, [[3, -1, 0, 0, 0], [0, 2, 0, 0, 0]])
    for batch_size, n, m in SHAPES:  # the action is recorded data, so it needs no gradient
        a = torch.randn(batch_size, m)
        assert_close(f"a_map for B = {batch_size}, n = {n} and m = {m}", answer(a, n), acbvae.map_action(a, n))


def create_stub_agent(model: type[Agent], mu: Tensor, sigma: Tensor, m: int) -> Any:
    """Return a `model` in eval mode whose encoder returns `mu` and `sigma`, and whose decoder multiplies by 10."""
    agent: Any = model.__new__(model)
    nn.Module.__init__(agent)
    agent.n, agent.m = mu.shape[1], m
    agent.encoder, agent.decoder = lambda s: (mu, sigma), lambda z: 10 * z
    return agent.eval()


def check_condition(reference: type[Agent], expected_example: list[float], model: type[Agent]) -> None:
    z, a = tensor([[1.0, 2.0, 3.0]]), tensor([[0.5, -1.0]])
    actual = create_stub_agent(model, z, z, 2).condition(z, a)
    assert_close("The decoder's input for z = [1, 2, 3] and a = [0.5, −1]", actual, [expected_example])
    for batch_size, n, m in SHAPES:
        z, a = torch.randn(batch_size, n, requires_grad=True), torch.randn(batch_size, m)
        actual, expected = (create_stub_agent(x, z, z, m).condition(z, a) for x in (model, reference))
        assert_same_gradients(f"The decoder's input for n = {n} and m = {m}", actual, expected, {"z": z})


def check_agent(model: type[Agent]) -> None:
    check_condition(Agent, [1.5, 1, 3], model)
    mu, a = tensor([[1.0, 2.0, 3.0]]).repeat(10_000, 1), tensor([[0.5, -1.0]]).repeat(10_000, 1)
    agent, s = create_stub_agent(model, mu, torch.full_like(mu, 0.5), 2), torch.zeros_like(mu)
    case = "With μ = [1, 2, 3], σ = 0.5, a = [0.5, −1] and a decoder that multiplies by 10,"
    assert_close(f"{case} the prediction in eval mode", agent(s, a).next_s[0], [15, 10, 30])
    samples = agent.train()(s, a).next_s
    assert_close(f"{case} the mean prediction in training", samples.mean(0), [15, 10, 30], tolerance=0.3)
    assert_close(f"{case} its standard deviation in training", samples.std(0), [5, 5, 5], tolerance=0.3)
    assert_close(f"{case} the correlation matrix of its elements", samples.T.corrcoef(), np.eye(3), tolerance=0.1)
    agent.condition = lambda z, a: -z
    assert_close(f"{case} the prediction if `condition` returned −z", agent.eval()(s, a).next_s[0], [-10, -20, -30])
    for batch_size, n, m in SHAPES:
        (mu, sigma), a = sample_posterior(batch_size, n), torch.randn(batch_size, m)
        prediction = create_stub_agent(model, mu, sigma, m).train()(torch.zeros(batch_size, n), a)
        assert_same_gradients("The returned μ", prediction.mu, mu, {"μ": mu})
        assert_same_gradients("The returned σ", prediction.sigma, sigma, {"σ": sigma})
        # The answer draws its own ε. Recover it from ŝ = 10·(μ + σ·ε + a_map), to know the expected gradients.
        a_map = acbvae.map_action(a, n)
        epsilon = ((prediction.next_s / 10 - a_map - mu) / sigma).detach()
        expected = 10 * (mu + sigma * epsilon + a_map)
        assert_same_gradients("The prediction in training", prediction.next_s, expected, {"μ": mu, "σ": sigma})


def check_kl_divergence(answer: Any) -> None:
    kl = answer(tensor([[0.0, 2.0, 0.0]]), tensor([[1.0, 1.0, 2.0]]))
    assert_close("The KL for μ = [0, 2, 0] and σ = [1, 1, 2]", kl, [[0, 2, 1.5 - math.log(2)]])
    for batch_size, n, _ in SHAPES:
        mu, sigma = sample_posterior(batch_size, n)
        actual, expected = answer(mu, sigma), acbvae.kl_divergence(mu, sigma)
        assert_same_gradients(f"The KL for B = {batch_size} and n = {n}", actual, expected, {"μ": mu, "σ": sigma})


def check_ac_loss(answer: Any) -> None:
    mu, predicted = tensor([[1.0, 2.0, 0.0], [1.0, 0.0, 0.0]]), tensor([[2.0, 3.0, 1.0], [1.0, 1.0, 1.0]])
    loss, reconstruction, kl = answer(Prediction(mu, torch.ones(2, 3), predicted), torch.ones(2, 3), 4.0)
    assert_close("The reconstruction loss of two states with errors [1, 2, 0] and [0, 0, 0]", reconstruction, 2.5)
    assert_close("Each latent's KL for μ = [1, 2, 0] and [1, 0, 0], with σ = 1", kl, [0.5, 1, 0])
    assert_close("L_ac from those two terms, with β = 4", loss, 8.5)
    for (batch_size, n, state_size), beta in zip(SHAPES, (0.1, 1.0, 3.0), strict=True):
        mu, sigma = sample_posterior(batch_size, n)
        predicted, next_s = torch.randn(batch_size, state_size, requires_grad=True), torch.randn(batch_size, state_size)
        loss, reconstruction, kl = answer(Prediction(mu, sigma, predicted), next_s, beta)
        case = f"for B = {batch_size}, n = {n} and β = {beta}"
        # The two terms are only logged, so L_ac is the only result that needs gradients.
        expected_reconstruction = acbvae.reconstruction_loss(predicted, next_s, False)
        expected_kl = acbvae.kl_divergence(mu, sigma).mean(0)
        assert_close(f"The reconstruction loss {case}", reconstruction, expected_reconstruction)
        assert_close(f"Each latent's KL {case}", kl, expected_kl)
        expected = acbvae.ac_loss(expected_reconstruction, expected_kl, beta)
        assert_same_gradients(f"L_ac {case}", loss, expected, {"the prediction": predicted, "μ": mu, "σ": sigma})


def check_total_loss(answer: Any) -> None:
    for policy_value, vae_value, alpha in ((1.0, 8.0, 0.25), (-2.0, 3.0, 1.5)):
        policy_loss, vae_loss = tensor(policy_value, requires_grad=True), tensor(vae_value, requires_grad=True)
        actual, expected = answer(policy_loss, vae_loss, alpha), acbvae.total_loss(policy_loss, vae_loss, alpha)
        description = f"L_total for L_policy = {policy_value:g}, L_ac = {vae_value:g} and α = {alpha}"
        assert_same_gradients(description, actual, expected, {"L_policy": policy_loss, "L_ac": vae_loss})


def check_count_active_latents(answer: Any) -> None:
    mu, sigma = tensor([[1.0, 0.0, 0.0, 0.4], [-1.0, 0.0, 0.0, 0.0]]), tensor([[1.0, 0.5, 1.0, 1.0]] * 2)
    assert_close("The count for two states with KLs [0.5, 0.32, 0, 0.08] and [0.5, 0.32, 0, 0]", answer(mu, sigma), 2)
    for batch_size, n, active_count in SHAPES:
        mu = torch.full((batch_size, n), 0.3)
        mu[:, :active_count] = 0.33  # with σ = 1, the KL is μ²/2
        description = f"The count for {active_count} of {n} latents with a KL of 0.054, and the others with 0.045"
        assert_close(description, answer(mu, torch.ones_like(mu)), active_count)


def check_clamp_latents(answer: Any) -> None:
    mu = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    clamped = answer(mu, np.array([np.nan, 0, -5]))
    assert_close("[1, 2, 3] and [4, 5, 6], clamped to [NaN, 0, −5]", clamped, [[1, 0, -5], [4, 0, -5]])
    assert_close("The argument `mu` after the call", mu, [[1, 2, 3], [4, 5, 6]])
    for batch_size, n, clamped_count in SHAPES:
        mu, clamp_values = torch.randn(batch_size, n).numpy(), torch.randn(n).numpy()
        clamp_values[clamped_count:] = np.nan
        expected = govern.clamp_latents(mu, clamp_values)
        assert_close(f"μ with the first {clamped_count} of {n} latents clamped", answer(mu, clamp_values), expected)


CHECKS: dict[str, Callable[[Any], None]] = {
    "reparameterize": check_reparameterize,
    "map_action": check_map_action,
    "MyAgent": check_agent,
    "kl_divergence": check_kl_divergence,
    "ac_loss": check_ac_loss,
    "total_loss": check_total_loss,
    "ConcatAgent": partial(check_condition, acbvae.ConcatAgent, [1, 2, 3, 0.5, -1]),
    "NoActionAgent": partial(check_condition, acbvae.NoActionAgent, [1, 2, 3]),
    "count_active_latents": check_count_active_latents,
    "clamp_latents": check_clamp_latents,
}


def check_answer(answer: Any) -> None:
    """Run the check for `answer`, selected by its name. Raise an AssertionError that describes the first mismatch."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        CHECKS[answer.__name__](answer)
    print(f"{answer.__name__} passes.")
