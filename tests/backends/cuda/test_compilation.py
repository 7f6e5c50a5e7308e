"""Every kernel variant compiles for the oldest GPU, for Hopper and for the newest."""

import pytest

from prism.backends.cuda.layouts import layout_of
from prism.backends.cuda.products import multiply_kernel
from prism.backends.cuda.sequences import head_sizes
from prism.backends.cuda.sources import FOLDER, TILE, kernel
from prism.formats import FORMATS
from tests.backends.cuda import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.LIBRARY, reason="nvidia-cuda-nvrtc is not installed")

# Some types have the same layout on the device.
LAYOUTS = {layout_of(x).header: (name, layout_of(x)) for name, x in FORMATS.items()}.values()
VARIANTS = {
    **{(file, ""): kernel(f"{file}.") for file in ("rows", "choosing", "rope", "pack")},
    **{("recurrence", n): kernel("recurrence.", KEY_WIDTH=n) for n in (32, 128, 256)},
    **{("attention", n): kernel("attention.", **head_sizes(n, n)) for n in (64, 80, 128, 256, 512)},
    **{("unpack", name): kernel("unpack.", layout.header) for name, layout in LAYOUTS},
    **{
        ("multiply", f"{name} by {tokens}"): multiply_kernel(layout, tokens)
        for name, layout in LAYOUTS
        for tokens in (1, TILE)
    },
}


def test_no_file_is_left_out():
    assert {file for file, _ in VARIANTS} == {path.stem for path in FOLDER.glob("*.cu")}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_it_compiles_and_spills_no_registers(variant, architecture):
    source = VARIANTS[variant].source
    usage = nvrtc.compile_for(architecture, source)
    assert len(usage) == source.count("\nKERNEL(")
    assert not {name: used for name, used in usage.items() if used.local_bytes}
