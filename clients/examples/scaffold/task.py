"""SCAFFOLD, from Algorithm 1 of Karimireddy et al., "Stochastic Controlled Averaging" (2020), with option II.

Clients whose data differ drift apart as they train. Each corrects its steps by c - cᵢ, the difference between the
federation's gradient and its own, as estimated in earlier rounds. Both start at zero.
"""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from fedmlx import Task


def model():
    return nn.Linear(4, 1)


def loss(model, x, y):
    return nn.losses.mse_loss(model(x).squeeze(-1), y)


def weights(model):
    return dict(tree_flatten(model.trainable_parameters()))


def extras(model):
    """Beside its change to each tensor, a client sends its change to that tensor's cᵢ."""
    return {name: value.shape for name, value in weights(model).items()}


def train(model, data, context):
    """On a client. `context.shared` holds c and `context.state` holds cᵢ."""
    rate, steps, batch_size = (context.settings[key] for key in ("learning_rate", "steps", "batch_size"))
    inputs, targets = map(mx.array, data)
    x = y = weights(model)  # as in the paper: the weights received, and this client's as they move
    c = {name: context.shared.get(name, 0) for name in x}
    c_i = {name: context.state.get(name, 0) for name in x}
    losses = 0
    for step in range(1, steps + 1):
        rows = mx.array(context.rng.permutation(len(inputs))[:batch_size])
        value, gradients = nn.value_and_grad(model, loss)(model, inputs[rows], targets[rows])
        y = {name: y[name] - rate * (g - c_i[name] + c[name]) for name, g in tree_flatten(gradients)}
        model.update(tree_unflatten(y))
        losses += value
        mx.eval(y, losses)
        context.progress(step=step, loss=value)
    for name in x:
        context.state[name] = c_i[name] - c[name] + (x[name] - y[name]) / (steps * rate)
        context.extras[name] = context.state[name] - c_i[name]
    return {"loss": losses / steps}


def rule(updates, context):
    """On the coordinator. The model moves by the mean change, and c stays the mean of cᵢ over all the members."""
    for update in updates:
        for name, change in update.extras.items():
            context.shared[name] = context.shared.get(name, 0) + change / context.clients
    return {name: sum(update.delta(name) for update in updates) / len(updates) for name in context.names}


task = Task(model=model, loss=loss, train=train, extras=extras)
