"""Linear layers, MLPs and their initialization. The paper gives no layer sizes, so all are ours."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

RELU_GAIN = 2**0.5  # compensates for the half of its input variance that a ReLU removes


def inference[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function whose first argument is a network, so that it runs in eval mode and without gradients."""

    @functools.wraps(function)
    def wrapper(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if was_training := network.training:
            network.eval()
        try:
            with torch.inference_mode():
                return function(network, *args, **kwargs)
        finally:
            if was_training:
                network.train()

    return cast(Function, wrapper)


def initialize_orthogonal[Layer: (nn.Linear, nn.Conv2d)](layer: Layer, gain: float) -> Layer:
    """Orthogonal initialization preserves the norm of activations from layer to layer; `gain` scales it."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def initialize_convolutions(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            initialize_orthogonal(layer, RELU_GAIN)


def create_linear(input_size: int, output_size: int, gain: float = 1.0) -> nn.Linear:
    return initialize_orthogonal(nn.Linear(input_size, output_size), gain)


def create_mlp(*sizes: int, activation: str = "relu", layer_norm: bool = False, gain: float = 1.0) -> nn.Sequential:
    """Return hidden layers, each with its activation: create_mlp(17, 128, 64) maps 17 inputs to 64 features.

    Layer normalization helps a critic, whose targets are non-stationary.
    """
    layers = nn.Sequential()
    for input_size, output_size in pairwise(sizes):
        layers.append(create_linear(input_size, output_size, gain))
        if layer_norm:
            layers.append(nn.LayerNorm(output_size))
        layers.append(nn.SiLU() if activation == "silu" else nn.ReLU(inplace=True))
    return layers


def create_coordinate_grid(height: int, width: int) -> Tensor:
    """Return (y, x) for each cell of a grid, from −1 to 1: (height·width, 2)."""
    return torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
