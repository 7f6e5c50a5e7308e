"""Runs damaged models through the public calls: `python -m tests.gguf.fuzz FIRST_SEED COUNT`.

Each seed prints one line. Anything but a refusal or a result ends the process, and so do a hang,
a greedy allocation and a kernel that goes past the end of a buffer.
"""

import ctypes
import faulthandler
import mmap
import resource
import sys
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import prism
from prism.backends.cpu import memory
from tests.architectures.dense import CASES, dense_model
from tests.architectures.test_hybrids import MODELS, floats
from tests.architectures.test_lora import adapter_for
from tests.architectures.variants import VARIANTS, rotated, variant
from tests.encoder import tiny_bert
from tests.gguf.damage import Fields
from tests.text.vocabulary import configured, sentence_piece_vocabulary

SECONDS, BYTES = 120, 4 << 30
"""For each seed. The first ones may have to compile kernels."""
REFUSALS = prism.ModelError, prism.RequestError
"""Any other `PrismError` stands for a fault of prism's own, such as a failed engine."""
TEXT = "Hello world, a bc é 你<|im_end|>"
CHANGES = {
    Fields.change_setting: 10,
    Fields.resize_everywhere: 5,
    **dict.fromkeys([Fields.reshape_tensor, Fields.retype, Fields.poison, Fields.change_byte], 2),
    **dict.fromkeys([Fields.drop, Fields.copy_tensor, Fields.lie], 2),
    Fields.cut: 1,
}


def with_tokenizer(name):
    metadata, tensors = variant("qwen3")
    return configured(metadata | sentence_piece_vocabulary(), model=name, merges=["a b"]), tensors


def with_rotation():
    metadata, tensors = variant("llama")
    return rotated(metadata, tensors), tensors


BUILDERS = {
    **{case: partial(dense_model, case) for case in CASES if "27B" not in case},
    **{name: partial(floats, name) for name in MODELS},
    **{x: partial(variant, "llama", **VARIANTS[x]) for x in ("scales", "yarn", "longrope")},
    **{f"{x} tokenizer": partial(with_tokenizer, x) for x in ("llama", "t5", "bert", "gemma4")},
    "qwen2": partial(variant, "qwen2", **VARIANTS["fused"]),
    "rotated": with_rotation,
    "bert": tiny_bert,
}


@cache
def sound_model(name):
    return BUILDERS[name]()


def write_case(seed, folder):
    """Gives the keywords for `load`. If there is an adapter, that is what gets damaged."""
    random, name = Random(seed), list(BUILDERS)[seed % len(BUILDERS)]
    files = {"model": Fields(*sound_model(name), random)}
    if random.random() < 0.15:
        files["lora"] = Fields(*adapter_for(*sound_model(name))[:2], random)
    changes = random.choices(list(CHANGES), CHANGES.values(), k=random.choice([1, 1, 1, 2, 3]))
    print(seed, name, *files, *(change.__name__ for change in changes), end=": ", flush=True)
    for change in changes:
        change([*files.values()][-1])
    paths = {key: folder / f"{key}.gguf" for key in files}
    for key, fields in files.items():
        paths[key].write_bytes(fields.to_bytes())
    choices = {"repack": [True, False], "cache_bits": [16, 16, 8], "threads": [1, 2]}
    return paths | {key: random.choice(values) for key, values in choices.items()}


def use(keywords):
    with suppress(*REFUSALS):
        prism.inspect(keywords["model"])
    with prism.load(**keywords) as model:
        options = {"max_tokens": 3, "seed": 0}
        chat = partial(model.chat, [{"role": "user", "content": TEXT}], **options)
        for call in (chat, partial(model.generate, TEXT, regex="a|b", **options)):
            with suppress(*REFUSALS):
                call()
        tokens = [model.vocabulary_size - 1, 0] * 35
        with suppress(*REFUSALS):
            return model.embed(tokens, pooling="mean")
        return model.generate(tokens, logprobs=2, **options)


def fenced(nbytes, huge_pages=False, allocate=memory.allocate):
    """Memory between two pages that cannot be touched. It ends as near the second as it may."""
    page, size = mmap.PAGESIZE, memory.round_up(nbytes, memory.BUFFERS.alignment)
    whole = allocate(memory.round_up(size, page) + 2 * page)
    for fence in (whole[:page], whole[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return whole[-page - size :][:nbytes]


def main(first, count):
    for name, module in list(sys.modules.items()):
        if name.startswith("prism.backends.cpu.") and hasattr(module, "allocate"):
            module.allocate = fenced
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        with TemporaryDirectory() as folder:
            try:
                use(write_case(seed, Path(folder)))
                print("ran")
            except REFUSALS as error:
                print(f"refused, {error!a:.160}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
