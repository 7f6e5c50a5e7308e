"""Mamba-2: selective state spaces alone. Its C, B and x act as query, key and value."""

from prism.architectures import recurrent
from prism.architectures.blocks import Layer, Outputs
from prism.graph import Tensor, ops
from prism.graph.ops import Activation


def mamba2(model: Layer) -> Outputs:
    x = model.embed()
    for layer in model.layers():
        x = ops.add(x, _state_space(layer, layer.rms_norm(x, "attn_norm")))
    x = model.rms_norm(x, "output_norm")
    return Outputs(x, model.logits(x))


def _state_space(layer: Layer, x: Tensor) -> Tensor:
    heads, groups = recurrent.state_heads(layer)
    keys, values = groups * layer.count("ssm.state_size"), layer.count("ssm.inner_size")
    gate, *inputs, step = recurrent.project(layer, x, "ssm_in", values, values, keys, keys, heads)
    convolved = recurrent.convolve(layer, "ssm_conv1d", layer.count("ssm.conv_kernel"), *inputs)
    value, key, query = (
        ops.split_heads(ops.activate(part, Activation.SILU), count)
        for part, count in zip(convolved, (heads, groups, groups), strict=True)
    )

    a, d = (layer.parameters.values(layer.prefix + name, heads, 1) for name in ("ssm_a", "ssm_d"))
    step = recurrent.step_sizes(layer, step)
    decay = ops.multiply(step, ops.constant(a.ravel()))
    y = ops.recur(query, key, value, decay, step, ops.Recur(delta=False, tiled=False))
    y = ops.add(y, ops.multiply(value, ops.constant(d.repeat(value.width, axis=1))))

    y = ops.multiply(ops.merge_heads(y), ops.activate(gate, Activation.SILU))
    gains = layer.parameters.values(f"{layer.prefix}ssm_norm.weight", groups, values // groups)
    y = ops.multiply(layer.rms_norm(ops.split_heads(y, groups)), ops.constant(gains))
    return layer.linear(ops.merge_heads(y), "ssm_out", x.width)
