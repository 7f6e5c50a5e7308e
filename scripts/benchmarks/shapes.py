"""Files with the shapes of well-known models and random weights. Speed ignores the values."""

from pathlib import Path

from tests.tiny import tiny_model, write_model

FOLDER = Path(__file__).parents[2] / "models"

_FIELDS = "architecture layers width feed_forward heads kv_heads head_width vocabulary tied"
SHAPES = {
    name: dict(zip(_FIELDS.split(), values, strict=True))
    for name, values in {
        "SmolLM2-360M": ("llama", 32, 960, 2560, 15, 5, 64, 49152, True),
        "Qwen2.5-0.5B": ("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True),
        "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
        "Llama-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
        "Qwen3-1.7B": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True),
        "Llama-3B": ("llama", 28, 3072, 8192, 24, 8, 128, 128256, True),
        "Llama-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    }.items()
}


def tensor_type(mix, name, layers):
    """What llama-quantize gives a tensor, for the mixes below. Any other name is a pure type."""
    if not name.startswith("blk."):
        heads = {"Q4_K_M": "Q6_K", "Q4_0": "Q6_K", "IQ4_XS": "Q6_K", "IQ2_XS": "Q5_K"}
        return heads.get(mix, mix)
    _, layer, kind = name.split(".")
    layer, eighth = int(layer), layers // 8
    if mix == "Q4_K_M":
        favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        return "Q6_K" if favoured and kind in ("attn_v", "ffn_down") else "Q4_K"
    if kind == "attn_v":
        return {"IQ4_XS": "Q5_K", "IQ2_XS": "Q4_K"}.get(mix, mix)
    return "Q2_K" if mix == "IQ2_XS" and kind == "ffn_down" and layer < eighth else mix


def model_file(model):
    """A path as it is, or the file for "SHAPE:TYPE", made on first use."""
    shape, _, mix = model.rpartition(":")
    if shape not in SHAPES:
        return Path(model)
    path = FOLDER / f"random-{shape}-{mix}.gguf"
    if not path.exists():
        settings = SHAPES[shape]
        contents = tiny_model(
            type=lambda name: tensor_type(mix, name, settings["layers"]), context=32768, **settings
        )
        write_model(path.with_suffix(".partial"), *contents).replace(path)
    return path
