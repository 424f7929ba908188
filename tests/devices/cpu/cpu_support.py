"""Runs a function of LLVM values over tensors."""

import torch

from firesteel.core.code import NativeLaunch, NativeRun
from firesteel.devices.cpu import formats, jit, targets
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.values import PTR
from firesteel.runtime.driver import load_run

HOST = targets.host()
RUNNABLE = [*targets.runnable(), *(HOST.with_lanes(lanes) for lanes in (4, 16) if lanes != HOST.lanes)]


def sequence(launches):
    jit.finish_launches(launches)
    return load_run(NativeRun(launches))


def run(module, *values, name="main"):
    launch = NativeLaunch(jit.compile_module(module).routine(name), [(slot, 0) for slot in range(len(values))])
    return sequence([launch])(*values)


def elementwise_module(function, dtypes, result_dtype, target, lanes=None):
    lanes = lanes or target.lanes
    module = Module(target)
    with module.routine("main") as builder:
        result, *sources = (builder.slot(1 + slot, PTR) for slot in range(1 + len(dtypes)))
        with builder.loop(0, builder.slot(0), lanes) as index:
            loaded = [builder.load(formats.storage_type(d)[lanes], s, index) for d, s in zip(dtypes, sources)]
            builder.store(function(*loaded), result, index)
    return module


def elementwise(function, inputs, result_dtype, target=HOST, lanes=None):
    count = len(inputs[0])
    padded = [torch.cat([tensor, tensor[:1].expand(16)]) for tensor in inputs]
    result = torch.empty(count + 16, dtype=result_dtype)
    module = elementwise_module(function, [tensor.dtype for tensor in inputs], result_dtype, target, lanes)
    assert run(module, count, result, *padded) == 0
    return result[:count]
