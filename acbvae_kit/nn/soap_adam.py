"""Adam with one-sided SOAP preconditioning (Vyas et al., 2024). Nothing here is specific to the paper.

Adam normalizes each coordinate of the gradient separately, which works poorly when a layer's inputs are
correlated. SOAP runs Adam in the eigenbasis of the gradient's covariance instead, so PPO needs fewer epochs.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

BETA1, BETA2 = 0.9, 0.999  # Adam's decay rates, which are unrelated to the β of the VAE


class SoapAdam(Optimizer):
    """Preconditions each weight with at most `max_precond_dim` inputs. With 0 it equals torch.optim.Adam.

    The moment estimates are views into flat buffers, so Adam's update costs a few operations for all layers.
    """

    # The base class wraps these methods for torch.compile, whose import would add seconds to every run.
    state_dict, zero_grad = inspect.unwrap(Optimizer.state_dict), inspect.unwrap(Optimizer.zero_grad)

    def __init__(self, params: ParamsT, lr: float = 1e-3, max_precond_dim: int = 0) -> None:
        self.max_precond_dim = max_precond_dim
        super().__init__(params, {"lr": lr})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)
        self.allocate_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inspect.unwrap(Optimizer.load_state_dict)(self, state_dict)
        self.allocate_state()

    def allocate_state(self) -> None:
        """Create the flat buffers, and move any existing state into them."""
        params = [param for group in self.param_groups for param in group["params"]]
        sizes = [param.numel() for param in params]
        self.buffers = [params[0].new_zeros(sum(sizes)) for _ in range(3)]
        self.step_count = max((int(state.get("step", 0)) for state in self.state.values()), default=0)
        self.updates: dict[Tensor, Tensor] = {}  # for each parameter: first its gradient, then its update
        self.matrices: list[tuple[Any, ...]] = []  # for each preconditioned weight: its state and its 2-D views
        for param, *slices in zip(params, *(buffer.split(sizes) for buffer in self.buffers), strict=True):
            self.updates[param], exp_avg, exp_avg_sq = (x.as_strided(param.shape, param.stride()) for x in slices)
            state: dict[str, Any] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            if param.ndim > 1 and (input_size := param[0].numel()) <= self.max_precond_dim:
                identity = torch.eye(input_size, device=param.device)
                # Column-major like the result of eigh, so that a resumed run rounds in the same way.
                state |= {"eigenvectors": identity.T, "covariance": torch.zeros_like(identity)}
                self.matrices.append((state, *(x.view(-1, input_size) for x in slices)))
            for name in state.keys() & self.state[param].keys():
                state[name].copy_(self.state[param][name])
            state["step"], self.state[param] = self.step_count, state

    def update_eigenbasis(self, state: dict[str, Any], grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        """Track the covariance GᵀG of a weight's gradient. Its eigenvectors Q change slowly, so update them rarely."""
        if self.step_count % 4 == 1:
            state["covariance"].addmm_(grad.T, grad, beta=0.97)
        if self.step_count % 100 == 1 or self.step_count in (9, 25):
            normalized = (state["covariance"] / state["covariance"].trace()).nan_to_num(0, 0, 0)
            eigenvectors = torch.linalg.eigh(normalized.cpu().double()).eigenvectors.to(grad)
            rotation, state["eigenvectors"] = state["eigenvectors"].T @ eigenvectors, eigenvectors
            exp_avg.copy_(exp_avg @ rotation)  # the moment estimates move to the new basis too
            exp_avg_sq.copy_(exp_avg_sq @ rotation.square())

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        self.step_count += 1
        for param, grad in self.updates.items():
            self.state[param]["step"] = self.step_count
            if param.grad is None:
                grad.zero_()
            else:
                grad.copy_(param.grad)
        for state, grad, *moments in self.matrices:
            self.update_eigenbasis(state, grad, *moments)
            grad.copy_(grad @ state["eigenvectors"])  # g = G·Q

        # Adam: moving averages m of g and v of g². Both start at 0, and 1 − βᵗ corrects that bias.
        update, exp_avg, exp_avg_sq = self.buffers  # `update` holds g now, and then m / √v
        exp_avg.lerp_(update, 1 - BETA1)
        exp_avg_sq.lerp_(update.square_(), 1 - BETA2)
        correction1, correction2 = 1 - BETA1**self.step_count, math.sqrt(1 - BETA2**self.step_count)
        torch.div(exp_avg, torch.sqrt(exp_avg_sq, out=update).add_(1e-8 * correction2), out=update)

        # w ← w − lr·(m / √v)·Qᵀ
        for state, matrix_update, *_ in self.matrices:
            matrix_update.copy_(matrix_update @ state["eigenvectors"].T)
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.add_(self.updates[param], alpha=-group["lr"] * correction2 / correction1)
        return loss
