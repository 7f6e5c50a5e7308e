"""Which range a request gets. Chunks are drawn as text: `#` is a taken byte and `.` a free one."""

import pytest

from prism.graph import BufferType, GraphError
from prism.graph.space import UNBOUNDED, Pool


def pool_like(*pictures):
    """A pool with these chunks. A `_` is a free byte that has never been used."""
    pool = Pool(BufferType(alignment=1, limit=1))
    for picture in pictures:
        chunk = pool.take(len(picture)).chunk
        chunk.size = len(picture.rstrip("_"))
    for chunk, picture in zip(pool.chunks, pictures, strict=True):
        for offset, byte in enumerate(picture):
            if byte != "#":
                chunk.release(offset, offset + 1)
    return pool


def take(pool, nbytes):
    """Make a request, and give its place as chunk:offset."""
    span = pool.take(nbytes)
    return f"{pool.chunks.index(span.chunk)}:{span.start}"


CHOICES = {
    "a hole before a tighter tail": (["....#.."], "0:0"),
    "a hole before another chunk's tail": (["....#.", "#.."], "0:0"),
    "the smallest hole that fits": ([".#....#...#.....#_"], "0:7"),
    "the highest of equal holes": (["..#..#..#_"], "0:6"),
    "the last chunk with a hole, though an earlier is tighter": (["..#_", "....#_", ".#_"], "1:0"),
    "the last free range is a tail, even below live data": (["...#_", "#..#"], "0:0"),
    "the tail with the least slack": (["#....", "#...", "#....."], "1:1"),
    "a tail with no slack before one with some": (["#...", "#.."], "1:1"),
    "any slack before any growth": (["#._", "#......"], "1:1"),
    "the tail with the least growth": (["#__", "#._", "#___"], "1:1"),
    "the earliest of tails with equal slack": (["#...", "#..."], "0:1"),
    "the earliest of tails with equal growth": (["#__", "#__"], "0:1"),
    "a new chunk when nothing fits": ([".#.", "##"], "2:0"),
    "ranges never merge across chunks": (["#.", ".#"], "2:0"),
}


@pytest.mark.parametrize(("chunks", "place"), CHOICES.values(), ids=CHOICES)
def test_where_two_bytes_go(chunks, place):
    assert take(pool_like(*chunks), 2) == place


def test_a_request_takes_the_low_end_and_an_emptied_range_is_dropped():
    pool = pool_like("...#_")
    pool.take(2)
    assert pool.chunks[0].free == [(2, 3), (4, 5)]
    pool.take(1)
    assert pool.chunks[0].free == [(4, 5)]


def test_sizes_are_rounded_up_to_the_alignment():
    pool = Pool(BufferType(alignment=16))
    assert [take(pool, nbytes) for nbytes in (1, 16, 17, 0)] == ["0:0", "0:16", "0:32", "0:64"]
    assert pool.sizes == [64]


def test_the_size_of_a_chunk_is_its_high_water_mark():
    pool = Pool(BufferType(alignment=1, limit=100))
    pool.take(30).release()
    pool.take(10)
    assert pool.sizes == [30]


@pytest.mark.parametrize(("limit", "capacity"), [(8, 8), (2, 4), (None, UNBOUNDED)])
def test_a_new_chunk_holds_the_larger_of_the_limit_and_the_request(limit, capacity):
    span = Pool(BufferType(alignment=1, limit=limit)).take(4)
    span.release()
    assert span.chunk.free == [(0, capacity)]


def test_the_sixteenth_chunk_ignores_the_limit():
    pool = Pool(BufferType(alignment=1, limit=1))
    for _ in range(100):
        pool.take(1)
    assert pool.sizes == [1] * 15 + [85]


@pytest.mark.parametrize(
    ("picture", "free"),
    [
        pytest.param(".###.", [(0, 1), (2, 3), (4, 5)], id="with nothing"),
        pytest.param("..##.", [(0, 3), (4, 5)], id="below"),
        pytest.param(".##..", [(0, 1), (2, 5)], id="above"),
        pytest.param("..#..", [(0, 5)], id="on both sides"),
    ],
)
def test_a_freed_range_merges(picture, free):
    [chunk] = pool_like(picture).chunks
    chunk.release(2, 3)
    assert chunk.free == free


def test_freeing_no_bytes_does_nothing():
    [chunk] = pool_like("##..").chunks
    chunk.release(1, 1)
    chunk.release(3, 3)
    assert chunk.free == [(2, 4)]


@pytest.mark.parametrize(("start", "end"), [(2, 4), (1, 3), (3, 5), (2, 3), (3, 4), (0, 6)])
def test_a_double_free_is_refused(start, end):
    [chunk] = pool_like("##..##").chunks
    with pytest.raises(GraphError, match="freed twice"):
        chunk.release(start, end)


def test_a_seventeenth_chunk_is_refused():
    pool = Pool(BufferType(alignment=1))
    for _ in range(16):
        pool.take(2**62)
    with pytest.raises(GraphError, match="in 16 chunks"):
        pool.take(2**62)


def test_a_size_that_overflows_once_aligned_is_refused():
    with pytest.raises(GraphError, match="more than any buffer can hold"):
        Pool(BufferType(alignment=8)).take(2**63 - 1)


@pytest.mark.parametrize("alignment", [0, -8, 12])
def test_an_alignment_must_be_a_power_of_two(alignment):
    with pytest.raises(GraphError, match="power of two"):
        BufferType(alignment)


@pytest.mark.parametrize("limit", [0, -8, 2**63])
def test_a_limit_must_be_a_possible_size(limit):
    with pytest.raises(GraphError, match="size limit"):
        BufferType(8, limit)
