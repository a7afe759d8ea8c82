"""Optimizers by name: MLX's own, and Yogi."""

from typing import Any

import mlx.core as mx
import mlx.optimizers as optim

from fedmlx.config.tables import Stepping


class Yogi(optim.Optimizer):
    """FedYogi, from Algorithm 2 of Reddi et al., "Adaptive Federated Optimization" (2021), with τ as `eps`.

    m ← β₁m + (1 - β₁)g;  v ← v - (1 - β₂)g² sign(v - g²), from τ²;  w ← w - λm / (√v + τ)
    """

    def __init__(self, learning_rate: float, betas: tuple[float, float] = (0.9, 0.99), eps: float = 1e-3) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.learning_rate = learning_rate
        self.betas, self.eps = betas, eps

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["m"] = mx.zeros_like(parameter)
        state["v"] = mx.full(parameter.shape, self.eps**2, parameter.dtype)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> mx.array:
        (b1, b2), squared = self.betas, mx.square(gradient)
        m = state["m"] = b1 * state["m"] + (1 - b1) * gradient
        v = state["v"] = state["v"] - (1 - b2) * squared * mx.sign(state["v"] - squared)
        stepped: mx.array = parameter - self.learning_rate.astype(gradient.dtype) * m / (mx.sqrt(v) + self.eps)
        return stepped


CLASSES: dict[str, Any] = {name.lower(): value for name, value in vars(optim).items() if isinstance(value, type)}
CLASSES["yogi"] = Yogi


def build(settings: Stepping, learning_rate: float) -> optim.Optimizer:
    optimizer: optim.Optimizer = CLASSES[settings.optimizer](learning_rate=learning_rate, **settings.options)
    return optimizer
