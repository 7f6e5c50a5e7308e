"""What a step costs, what comes back from it, and how the device's memory is kept."""

import inspect
import sys

import numpy as np
import pytest

from prism.backends import split
from prism.backends.cuda import part
from prism.backends.cuda.device import Device
from prism.backends.interface import Interrupted, Needs, Span, Store
from prism.backends.opening import Hardware, open_program
from prism.errors import PrismError
from prism.graph import ops
from prism.progress import silent
from tests.architectures.dense import dense_model
from tests.backends.cuda import stand_in
from tests.backends.cuda.test_models import decoder_of
from tests.backends.harness import activation, gpu_program, normal, span
from tests.tiny import tiny_model


@pytest.fixture
def llama(tmp_path):
    return decoder_of(tmp_path, *tiny_model(type="Q4_0", layers=4, heads=2))


def opened(decoder, **options):
    return gpu_program(*decoder.graph.outputs, context=decoder.context, **options)


def step(program, decoder, spans, best=0):
    count = sum(x.count for x in spans)
    inputs = {decoder.tokens: np.arange(count), decoder.output_rows: np.array([count - 1])}
    return program.run(spans, inputs, best)[0].copy()


def test_a_decode_is_one_graph_and_one_wait_however_long_the_sequence(emulated, llama):
    with opened(llama) as program:
        pages = []
        step(program, llama, [span(program, 0, 62, pages)])
        emulated.calls.clear()
        step(program, llama, [span(program, 62, 1, pages)], best=40)
        # For each layer: queries, keys and values; the output; gate and up; down. Then the head.
        assert emulated.calls["multiply"] == 4 * 4 + 1
        # The others are folded into matmuls. These two lie either side of choosing the outputs.
        assert emulated.calls["normalise"] == 2
        for position in (63, 64, 65):
            spans = [span(program, position, 1, pages)]
            emulated.calls.clear()
            step(program, llama, spans, best=position - 20)
            # The one copy tells the device where the sequence's pages lie.
            assert emulated.calls == {"memcpy": 1, "graph": 1, "synchronize": 1}


@pytest.mark.parametrize(("processors", "heads"), [(132, 32), (108, 32), (40, 12)])
def test_the_attention_of_a_decode_fills_the_device_once(monkeypatch, processors, heads):
    monkeypatch.setitem(sys.modules, "cupy", stand_in.Gpu(processors=processors).module)
    grids = {}
    monkeypatch.setattr(
        Device, "launch", lambda _, kernel, grid, *rest: grids.update({kernel.name: grid})
    )
    x = activation(1, heads, 128)
    with gpu_program(ops.attention(x, x, x, ops.Attention(0, 1.0))) as program:
        program.run([span(program, 0, 1, [])], {x: normal(*x.shape)})
    # At 255 registers a thread, a processor holds two blocks.
    assert 2 * processors - heads < np.prod(grids["attend"]) <= 2 * processors


@pytest.mark.parametrize("width", [5, 1000, 5003, 40000])
@pytest.mark.parametrize("best", [1, 40, 512])
def test_only_the_best_logits_come_back(gpu, width, best):
    x, values = activation(4, width), normal(4, width)
    values[1], values[2, [1, 3]], values[3, ::2] = values[1].round(), (np.nan, -np.nan), -np.inf
    with gpu_program(ops.scale(x, 2)) as program:
        (whole,) = program.run([Span(0, 4, [])], {x: values})
        np.testing.assert_array_equal(whole, 2 * values)
        (found,) = program.run([Span(0, 4, [])], {x: values}, best)
        sent = found != -np.inf
        np.testing.assert_array_equal(found[sent], 2 * values[sent])
        order = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")[:, :best]
        assert np.take_along_axis(sent | np.isinf(values), order, axis=1).all()
        assert sent[0].sum() <= 2 * best


@pytest.mark.parametrize("gpu_layers", [2, "all"])
def test_a_copy_of_a_page_goes_its_own_way(gpu, llama, gpu_layers):
    with opened(llama, gpu_layers=gpu_layers) as program:
        page = program.new_page()
        step(program, llama, [Span(0, 9, [page])])
        copy, expected = page.copy(), step(program, llama, [Span(9, 1, [page])])
        step(program, llama, [Span(3, 6, [page])])
        assert not np.array_equal(step(program, llama, [Span(9, 1, [page])]), expected)
        np.testing.assert_array_equal(step(program, llama, [Span(9, 1, [copy])]), expected)


def test_a_step_that_lists_more_pages_than_any_before(gpu, llama, monkeypatch):
    monkeypatch.setattr(part, "_FIRST_TABLE_BYTES", 80)
    with opened(llama) as program:
        page = program.new_page()
        first = step(program, llama, [Span(0, 1, [page])])
        np.testing.assert_array_equal(step(program, llama, [Span(0, 1, [page] * 99)]), first)


def test_an_interrupted_step_leaves_the_program_usable(emulated, llama, monkeypatch):
    with opened(llama, gpu_layers=2) as program:
        expected = step(program, llama, [span(program, 0, 3, [])])
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(program._cpu, "run_stage", lambda stage: program.interrupt())
            step(program, llama, [span(program, 0, 3, [])])
        np.testing.assert_array_equal(step(program, llama, [span(program, 0, 3, [])]), expected)


def test_the_room_is_there_for_pages_of_any_kind_and_closing_frees_all(emulated, tmp_path):
    decoder = decoder_of(tmp_path, *dense_model("gemma2"))
    emulated.memory = split.HEADROOM + (4 << 20)
    with opened(decoder) as program:
        host, device = program.rooms
        assert not any(host.page_bytes.values())
        emulated.memory = emulated.used + device.nbytes
        for store in (Store.FULL, Store.WINDOW, Store.FULL):
            count = device.nbytes // device.page_bytes[store]
            pages = [program.new_page(store) for _ in range(count)]
            assert len({page.device_address for page in pages}) == count > 1
            with pytest.raises(PrismError, match="out of memory"):
                program.new_page(store)
            pages.clear()
        pages.append(program.new_page())
    assert not emulated.allocations
    assert not emulated.handles


def test_auto_takes_the_most_layers_that_fit_and_a_refusal_names_them(emulated, llama):
    with opened(llama, gpu_layers=3) as program:
        room = program.rooms[1]
    emulated.memory -= room.nbytes - room.size(Needs.of(llama.graph).pages(llama.context))
    for expected in (3, 2):
        with opened(llama, gpu_layers="auto") as program:
            assert program.gpu_layers == expected
        with pytest.raises(PrismError, match=f"gpu_layers=4, .* At most {expected} of"):
            opened(llama, gpu_layers=99)
        emulated.memory -= 1
    emulated.memory = split.HEADROOM
    with pytest.raises(PrismError, match="Not one"):
        opened(llama, gpu_layers="auto")
    assert not emulated.handles


def test_a_load_that_fails_frees_the_device(emulated, llama):
    def release(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_program(llama.graph, 128, Hardware(1, None, None, "all", False), release, silent)
    assert emulated.calls["malloc"]
    assert not emulated.allocations


def test_an_eight_bit_cache_is_refused_by_name(emulated):
    x = activation(1, 1, 32)
    with pytest.raises(PrismError, match="cache_bits=8"):
        gpu_program(ops.attention(x, x, x, ops.Attention(0, 1.0, bits=8)))


def _no_driver():
    def refuse():
        raise stand_in.CUDARuntimeError(35)

    module = stand_in.Gpu().module
    module.cuda.Device = refuse
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r'and CuPy.*pip install "\.\[cuda13\]"'),
        (_no_driver(), "its driver, and none answers"),
        (stand_in.Gpu(capability=(7, 0)).module, "Turing"),
        (stand_in.Gpu(driver=12080).module, r"libraries of CUDA 13.*\[cuda12\]"),
    ],
)
@pytest.mark.parametrize("gpu_layers", [1, "auto"])
def test_there_is_no_silent_fall_back(llama, monkeypatch, module, message, gpu_layers):
    monkeypatch.setitem(sys.modules, "cupy", module)
    with pytest.raises(PrismError, match=message):
        opened(llama, gpu_layers=gpu_layers)


def test_the_stand_in_has_the_names_and_numbers_of_cupy():
    def compare(ours, theirs):
        for name, value in vars(ours).items():
            real = getattr(theirs, name)
            if isinstance(value, int):
                assert value == real, name
            elif inspect.ismodule(real):
                compare(value, real)

    cupy = pytest.importorskip("cupy")
    pytest.importorskip("cupy_backends.cuda.libs.cublas", exc_type=ImportError)
    compare(stand_in.Gpu().module, cupy)
