"""A perceptron's training step in JAX, compiled whole."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp
from torch import nn
from workloads import Workload

Slot = tuple[Any, ...]
"""A weight, and its optimizer's state."""


def sgd(rate: float, slot: Slot, gradient: Any, _: Any) -> Slot:
    velocity = 0.9 * slot[1] + gradient
    return slot[0] - rate * velocity, velocity


def adamw(slot: Slot, gradient: Any, count: Any) -> Slot:
    weight, first, second = slot
    first, second = first + 0.1 * (gradient - first), second + 0.001 * (gradient**2 - second)
    spread = jnp.sqrt(second / (1 - 0.999**count)) + 1e-8
    return (1 - 1e-5) * weight - 0.001 / (1 - 0.9**count) * first / spread, first, second


def cross_entropy(weights: list[Any], x: Any, labels: Any) -> Any:
    for number in range(0, len(weights), 2):
        x = (jax.nn.relu(x) if number else x) @ weights[number] + weights[number + 1]
    return jnp.mean(jax.nn.logsumexp(x, 1) - x[jnp.arange(len(x)), labels])


def step_of(work: Workload) -> Callable[[], Any]:
    model, batches, labels = work.build()
    assert labels is not None
    xs, targets = itertools.cycle([jnp.asarray(batch.numpy()) for batch in batches]), jnp.asarray(labels.numpy())
    rule, moments = (partial(sgd, work.sgd_rate), 1) if work.optimizer == "sgd" else (adamw, 2)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    weights = [jnp.array(weight.detach().numpy().T) for layer in layers for weight in layer.parameters()]
    state = [(weight, *(jnp.zeros_like(weight) for _ in range(moments))) for weight in weights], jnp.zeros(())

    def advance(state: Any, x: Any, targets: Any) -> Any:
        slots, count = state[0], state[1] + 1
        loss, gradients = jax.value_and_grad(cross_entropy)([slot[0] for slot in slots], x, targets)
        return loss, ([rule(slot, gradient, count) for slot, gradient in zip(slots, gradients, strict=True)], count)

    compiled = jax.jit(advance, donate_argnums=0)

    def step() -> Any:
        nonlocal state
        loss, state = compiled(state, next(xs), targets)
        return loss.block_until_ready()

    return step
