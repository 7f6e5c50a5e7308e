"""A model as the fields of its file, and random changes to those. It shares no code with prism."""

import math
import struct
from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

CODES = "BbHhIif?..Qqd"
"""By the number of a value's type."""
STRING, ARRAY = 8, 9
WHOLE = [0, 1, 2, 3, 7, 16, 31, 33, 64, 255, 320, 4096, 2**24, 2**31, 2**32 - 1, 2**63, -1]
REAL = [0.0, -0.0, -1.0, 0.5, 1e-45, 1e-20, 1e19, 3e38, 1e300, math.inf, -math.inf, math.nan]
TEXT = [
    *("", " ", "\0", "\udcff", "4", "a b", "▁", "<0x41>", "{{", "{{ 1 // 0 }}", "é" * 300, "<eos>"),
    *("llama", "gpt2", "bert", "t5", "gemma4", "mamba2", "none", "yarn", "longrope", "adapter"),
]
RARE_KEYS = (
    "*.pooling_type *.nextn_predict_layers *.expert_count *.expert_used_count *.vocab_size "
    "*.expert_weights_scale *.attention.sliding_window *.attention.sliding_window_pattern "
    "*.attention.scale *.attention.causal *.attention.shared_kv_layers *.rope.freq_base "
    "*.rope.dimension_count *.rope.scaling.type *.rope.scaling.factor *.rope.scaling.attn_factor "
    "*.rope.scaling.yarn_log_multiplier *.final_logit_softcapping *.attn_logit_softcapping "
    "general.alignment general.type general.name general.quantization_version split.count "
    "general.sampling.temp general.sampling.top_k general.sampling.penalty_last_n "
    "adapter.lora.alpha tokenizer.ggml.scores tokenizer.ggml.unknown_token_id "
    "tokenizer.ggml.eot_token_id tokenizer.ggml.add_eos_token tokenizer.ggml.precompiled_charsmap"
)


@dataclass(frozen=True)
class Entry:
    values: np.ndarray
    type: int = Type.F32
    claims: tuple = ()
    """(field, value) for what the header says in place of the truth."""


class Fields:
    """Each public method but `to_bytes` makes one change."""

    def __init__(self, metadata, tensors, random):
        self.settings, self._random = dict(metadata), random
        self.tensors = {name: Entry(np.asarray(x, np.float32)) for name, x in tensors.items()}
        self._family, self._late_changes = metadata["general.architecture"], []

    def change_setting(self):
        random = self._random
        rare = random.choice(RARE_KEYS.split()).replace("*", self._family)
        key = random.choice([rare, *random.choices(list(self.settings), k=2)])
        old = self.settings.get(key)
        if isinstance(old, list) and old and random.random() < 0.8:
            at, item = random.randrange(len(old)), self._like(random.choice(old))
            lists = [old[:at], old + old, old[::-1], [item] * len(old)]
            new = random.choice([*lists, *[[*old[:at], item, *old[at + 1 :]]] * 4])
        elif random.random() < 0.7:
            new = self._like(old)
        else:
            item = self._like(None)
            new = random.choice([item, [item] * random.choice([0, 1, 2, 6, 320])])
        self.settings[key] = new

    def drop(self):
        table = self._random.choice([self.settings, self.tensors])
        del table[self._random.choice(list(table))]

    def copy_tensor(self):
        source, target = self._random.choices(list(self.tensors), k=2)
        suffix = self._random.choice([".weight", ".bias", ".scale"])
        self.tensors[target.replace(".weight", suffix)] = self.tensors[source]

    def reshape_tensor(self):
        name, random = self._any_tensor(), self._random
        shape = list(self.tensors[name].values.shape)
        shape[random.randrange(len(shape))] = random.choice(WHOLE[:11])
        self._resize(name, random.choice([shape, shape[::-1], [1, *shape], [2, *shape], [1]]))

    def resize_everywhere(self):
        """Shapes and settings that still agree get past the checks, and so to the kernels."""
        random, sizes = self._random, {n for x in self.tensors.values() for n in x.values.shape}
        old, new = (
            random.choice([16, *sorted(sizes - {0})]),
            random.choice([0, 1, 2, 3, 6, 10, 34, 50]),
        )
        multiples = old >= 8 and random.random() < 0.7

        def resized(n):
            fits = type(n) is int and n != 320 and (n % old == 0 if multiples else n == old)
            return n // old * new if fits else n

        for key, value in self.settings.items():
            if not key.startswith("tokenizer."):
                is_list = isinstance(value, list)
                self.settings[key] = list(map(resized, value)) if is_list else resized(value)
        for name, entry in self.tensors.items():
            self._resize(name, list(map(resized, entry.values.shape)))

    def retype(self):
        type = self._random.choice([Type.F16, Type.Q8_0])
        for name in self._random.choice([[self._any_tensor()], list(self.tensors)]):
            self.tensors[name] = replace(self.tensors[name], type=type)

    def poison(self):
        name = self._any_tensor()
        values = self.tensors[name].values.copy()
        with np.errstate(over="ignore"):
            values.reshape(-1)[:: self._random.choice([1, 50])] = self._random.choice(REAL)
        self.tensors[name] = replace(self.tensors[name], values=values)

    def lie(self):
        name, random, number = self._any_tensor(), self._random, self._random.choice(WHOLE[:-1])
        shape = self.tensors[name].values.shape
        claims = [("offset", number), ("type", random.randrange(48))]
        claims += [("shape", x) for x in (shape[::-1], (number, *shape[1:]), (*shape, number), ())]
        self.tensors[name] = replace(self.tensors[name], claims=(random.choice(claims),))

    def change_byte(self):
        self._late_changes.append((self._random.random(), bytes([self._random.randrange(256)])))

    def cut(self):
        self._late_changes.append((self._random.random(), None))

    def to_bytes(self):
        header = [struct.pack("<4sIQQ", b"GGUF", 3, len(self.tensors), len(self.settings))]
        for key, value in self.settings.items():
            header += [_pack(STRING, [key]), _value(value)]
        data = bytearray()
        for name, entry in self.tensors.items():
            type, raw = _encoded(entry)
            said = {"shape": entry.values.shape, "type": type, "offset": len(data)}
            shape, *rest = (said | dict(entry.claims)).values()
            header.append(_pack(STRING, [name]))
            header.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], *rest))
            data += _padded(raw)
        header = _padded(b"".join(header))
        content = header + data
        for share, byte in self._late_changes:
            at = int(share * len(header if byte else content))
            content = content[:at] + byte + content[at + 1 :] if byte else content[:at]
        return content

    def _like(self, old):
        near = [old + 1, old - 1, old * 2, old // 2] * 3 if type(old) is int else []
        choices = {int: WHOLE + near, float: REAL, str: TEXT, bool: [False, True]}
        any_kind = self._random.choice([*choices.values()])
        return self._random.choice(choices.get(type(old), any_kind))

    def _any_tensor(self):
        return self._random.choice(list(self.tensors))

    def _resize(self, name, shape):
        entry = self.tensors[name]
        self.tensors[name] = replace(entry, values=np.resize(entry.values, shape))


def _value(value):
    if not isinstance(value, list):
        return struct.pack("<I", _kind([value])) + _pack(_kind([value]), [value])
    return struct.pack("<IIQ", ARRAY, _kind(value), len(value)) + _pack(_kind(value), value)


def _kind(items):
    if items and not isinstance(items[0], int | np.integer):
        return STRING if isinstance(items[0], str) else CODES.index("d")
    is_flag = items and isinstance(items[0], bool)
    return CODES.index("?" if is_flag else "q" if min(items, default=0) < 0 else "Q")


def _pack(kind, items):
    if kind == STRING:
        encoded = (item.encode(errors="surrogateescape") for item in items)
        return b"".join(struct.pack("<Q", len(x)) + x for x in encoded)
    limit = 2**63 - 1 if CODES[kind] == "q" else 2**64 - 1
    items = [min(x, limit) for x in items] if CODES[kind] in "qQ" else items
    return struct.pack(f"<{len(items)}{CODES[kind]}", *items)


def _encoded(entry):
    values, type = entry.values, entry.type
    if not values.size or values.shape[-1] % gguf.GGML_QUANT_SIZES[type][0]:
        type = Type.F32
    with np.errstate(all="ignore"):
        return type, gguf.quantize(values, type).tobytes()


def _padded(data):
    return data + bytes(-len(data) % 32)
