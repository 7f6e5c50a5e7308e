"""The feed-forward block of a mixture of experts."""

import numpy as np

from prism.architectures.blocks import Layer
from prism.architectures.parameters import ALL
from prism.errors import ModelError
from prism.graph import Tensor, ops
from prism.graph.ops import Activation

_SOFTMAX, _SIGMOID = 1, 2
"""Values of `expert_gating_func`."""


def router_logits(layer: Layer, x: Tensor) -> Tensor:
    return layer.linear(x, "ffn_gate_inp", layer.count("expert_count"))


def softmax_experts(
    layer: Layer,
    x: Tensor,
    function: Activation = Activation.SILU,
    up_function: Activation | None = None,
) -> Tensor:
    """The common kind: experts are weighed by a softmax over those that were chosen."""
    _require_gating(layer, _SOFTMAX)
    scores = ops.normalise(router_logits(layer, x), ops.Norm.SOFTMAX)
    choices = choose(layer, scores)
    weights = ops.weigh(scores, choices, scale=layer.parameters.real("expert_weights_scale", 1))
    return ops.mix(run_experts(layer, x, choices, function, up_function), weights)


def sigmoid_experts(layer: Layer, x: Tensor, eps: float) -> Tensor:
    """A bias that evens out the experts' load sways the choice, but not the weights."""
    _require_gating(layer, _SIGMOID)
    scores = ops.activate(router_logits(layer, x), Activation.SIGMOID)
    choices = choose(layer, ops.add(scores, layer.vector("exp_probs_b.bias", scores.width)))
    weights = ops.weigh(scores, choices, eps, layer.parameters.real("expert_weights_scale", 1))
    return ops.mix(run_experts(layer, x, choices), weights)


def choose(layer: Layer, scores: Tensor) -> Tensor:
    slots = layer.count("expert_used_count")
    if slots > scores.width:
        raise ModelError(f"a token cannot use {slots} of {scores.width} experts")
    if layer.parameters.whole("expert_group_count") > 1:
        raise ModelError("experts that are chosen in groups are not supported")
    return ops.route(scores, slots)


def run_experts(
    layer: Layer,
    x: Tensor,
    choices: Tensor,
    function: Activation = Activation.SILU,
    up_function: Activation | None = None,
) -> Tensor:
    """[tokens, slots, width]: each chosen expert's down(function(gate(x)) * up(x))."""
    rows = layer.parameters.shape(f"{layer.prefix}ffn_down_exps.weight")[-1]
    if layer.has("ffn_gate_up_exps.weight"):
        halves = slice(0, rows), slice(rows, 2 * rows)
        gate, up = (_linear(layer, x, choices, "gate_up", 2 * rows, half) for half in halves)
    else:
        gate, up = (_linear(layer, x, choices, name, rows) for name in ("gate", "up"))
    up = ops.activate(up, up_function) if up_function else up
    return _linear(layer, ops.multiply(ops.activate(gate, function), up), choices, "down", x.width)


def _require_gating(layer: Layer, expected: int) -> None:
    name = "expert_gating_func"
    if (found := layer.count(name, expected)) != expected:
        raise ModelError(f"{layer.parameters.key(name)} is {found}, but must be {expected}")


def _linear(
    layer: Layer, x: Tensor, choices: Tensor, kind: str, rows: int, part: slice = ALL
) -> Tensor:
    name, parameters = f"{layer.prefix}ffn_{kind}_exps", layer.parameters
    experts, scale, bias = layer.count("expert_count"), None, None
    weight = parameters.matrix(f"{name}.weight", experts, rows, x.width, part=part)
    if f"{name}.scale" in parameters:
        scales = parameters.values(f"{name}.scale", experts)[:, np.newaxis]
        scale = ops.constant(scales.repeat(weight.shape[1], axis=1))
    if f"{name}.bias" in parameters:
        bias = ops.constant(parameters.values(f"{name}.bias", experts, rows)[:, part])
    y = ops.expert_matmul(layer.rotation.input_for(weight.name, x), weight, choices, scale, bias)
    return layer.adapter.adapt_experts(y, weight, x, choices, rows, part)
