import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices.cpu import cpu_support
from devices.cpu.cpu_support import HOST, RUNNABLE, run

from firesteel.core import c_symbols
from firesteel.core.code import NativeLaunch
from firesteel.devices.cpu import formats, jit, vectors
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.values import F64, I32, I64, PTR
from firesteel.runtime import machine_code


def returning(code):
    module = Module(HOST)
    with module.routine("main") as builder:
        builder.store(builder.slot(1, F64), builder.slot(0, PTR))
        builder.ret(builder.const(I32, code))
    return jit.compile_module(module).routine("main")


def test_a_sequence_passes_offsets_and_stops_at_a_failure():
    out = torch.zeros(4, dtype=torch.float64)
    launches = [
        NativeLaunch(returning(0), [(0, 0), (1, 0)]),
        NativeLaunch(returning(7), [(0, 8), (2, 0)]),
        NativeLaunch(returning(0), [(0, 16), (1, 0)]),
    ]
    assert cpu_support.sequence(launches)(out[1:], 1.5, -2.5) == 7
    assert out.tolist() == [0, 1.5, -2.5, 0]


def test_a_sequence_rejects_bad_values():
    sequence = cpu_support.sequence([NativeLaunch(returning(0), [(0, 0), (1, 0)])])
    with pytest.raises(TypeError, match="too few"):
        sequence(torch.zeros(2))
    with pytest.raises(TypeError):
        sequence(torch.zeros(2), "text")
    with pytest.raises(OverflowError):
        sequence(torch.zeros(2), 2**70)


def test_equal_modules_share_code_which_dies_with_its_last_user():
    with ThreadPoolExecutor(8) as pool:
        routines = list(pool.map(returning, [41] * 8))
    jit.finish(routine.file for routine in routines)
    assert len({machine_code.address(routine) for routine in routines}) == 1
    library = weakref.ref(routines[0].file)
    sequence = cpu_support.sequence([NativeLaunch(routines[0], [(0, 0), (1, 0)])])
    del routines
    gc.collect()
    assert sequence(torch.zeros(2), 0.0) == 41
    del sequence
    gc.collect()
    assert library() is None


def test_modules_compiled_on_several_threads_are_each_right(threads, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "0")
    threads(4)
    routines = [returning(code) for code in range(1000, 1040)]
    assert all(routine.file in jit.pending for routine in routines)
    jit.finish(routine.file for routine in routines)
    assert not any(routine.file in jit.pending for routine in routines)
    runs = [cpu_support.sequence([NativeLaunch(routine, [(0, 0), (1, 0)])]) for routine in routines]
    assert [run(torch.zeros(2), 0.0) for run in runs] == list(range(1000, 1040))


def test_a_missing_symbol_raises():
    module = Module(HOST)
    with module.routine("main") as builder:
        builder.call("no_such_function_anywhere", I64)
    with pytest.raises(LookupError, match="no_such_function_anywhere"):
        run(module)


@pytest.mark.skipif("linux" not in HOST.triple, reason="reads ELF objects")
def test_a_missing_helper_that_llvm_calls_raises(monkeypatch):
    module = Module(HOST)
    with module.routine("main") as builder:
        builder.store(builder.intrinsic("cosh", builder.slot(1, F64)), builder.slot(0, PTR))
    assert not module.imports
    monkeypatch.setattr(machine_code, "address_of", machine_code.address_of.__wrapped__)
    monkeypatch.setattr(c_symbols, "_libraries", list)
    with pytest.raises(c_symbols.MissingSymbol, match="'cosh'"):
        run(module, torch.zeros(2), 1.0)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.float32, torch.float64], ids=str)
def test_transpose(size, dtype):
    module = Module(HOST)
    with module.routine("main") as builder:
        square = builder.slot(0, PTR)
        rows = [builder.load(formats.storage_type(dtype)[size], square, row * size) for row in range(size)]
        for position, column in enumerate(vectors.transpose(rows)):
            builder.store(column, square, position * size)
    square = torch.arange(size * size).to(dtype).view(size, size)
    expected = square.t().clone()
    run(module, square)
    assert torch.equal(square, expected)


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
def test_partial_vectors_touch_only_their_elements(target, dtype):
    module = Module(target)
    with module.routine("main") as builder:
        count = builder.slot(2)
        part = vectors.load_first(builder, formats.storage_type(dtype)[target.lanes], builder.slot(0, PTR), count)
        vectors.store_first(part + 1, builder.slot(1, PTR), count)
    for count in range(target.lanes + 1):
        out = torch.zeros(20, dtype=dtype)
        run(module, torch.arange(20).to(dtype), out, count)
        assert out.tolist() == [*range(1, count + 1), *[0] * (20 - count)]
