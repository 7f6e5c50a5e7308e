import mmap
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from prism.gguf import release_pages
from prism.gguf.mapping import map_file


def resident_bytes(path):
    after_name = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return 1024 * int(re.search(r"Rss: +(\d+)", after_name)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_released_pages_leave_memory_and_stay_readable(tmp_path):
    path, size = tmp_path / "ones", 8 << 20
    path.write_bytes(b"\1" * size)
    data = np.frombuffer(map_file(path), np.uint8)
    assert data.sum() == resident_bytes(path) == size
    release_pages(data[:0])
    release_pages(data[size // 2 + 100 :].reshape(-1, 4))
    assert 0 < resident_bytes(path) <= size // 2
    assert data.sum() == size


def test_other_memory_keeps_its_values():
    anonymous = mmap.mmap(-1, 1 << 16, access=mmap.ACCESS_COPY)
    for data in np.empty(1 << 16, np.uint8), np.frombuffer(anonymous, np.uint8):
        data[:] = 1
        release_pages(data[1:])
        assert data.all()
