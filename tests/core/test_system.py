"""Other systems, containers and processors, simulated or built for."""

import os
import pathlib
import re
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch

import firesteel
from firesteel import float8
from firesteel.core import system
from firesteel.devices.cpu import jit, targets
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.values import F32, I8, I32, I64, PTR
from firesteel.runtime import machine_code, object_formats, threads

WINDOWS, MACOS = "x86_64-pc-windows-msvc", "arm64-apple-darwin23.0.0"
SOURCE = pathlib.Path(firesteel.__file__).parent
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it simulates a kind of Linux")


def test_what_only_posix_has_is_used_in_one_module():
    names = r"register_at_fork|sysconf\b|sched_getaffinity|gete?uid|O_(?:DIRECTORY|NOFOLLOW|NONBLOCK)|fork\(|getloadavg"
    pattern = re.compile(rf"os\.(?:{names})|mmap\.(?:MAP|MADV)_|import (?:resource|fcntl|pwd)\b|dir_fd|CDLL\(")
    users = {path.name for path in SOURCE.rglob("*.py") if pattern.search(path.read_text(encoding="utf-8"))}
    # The other two do nothing on Windows. `pages.py` is part of float8, which may not import `core`.
    assert users == {"system.py", "signals.py", "pages.py"}


@on_linux
@pytest.mark.parametrize(
    "group, kind, files, expected",
    [
        ("0::/a/b", "cgroup2", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/a", "cgroup2", {"a/cpu.max": "max 100000"}, None),
        ("4:cpu,cpuacct:/a", "cgroup", {"a/cpu.cfs_quota_us": "20000", "a/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/a", "cgroup", {"a/cpu.cfs_quota_us": "-1", "a/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota_is_read(group, kind, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_PROCESS", tmp_path)
    (tmp_path / "cgroup").write_text(f"9:cpuset:/elsewhere\n{group}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path}/groups rw shared:9 - {kind} cgroup rw\n")
    for name, value in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{value}\n")
    assert system.cpu_quota() == expected
    assert system.usable_cpus() == min(len(os.sched_getaffinity(0)), expected or sys.maxsize)


FORBIDDEN = """
import ctypes, sys, warnings, torch, firesteel
from firesteel.runtime import tiering
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it
    sys.exit(77)
tiering.HOT_CALLS = 2
f, x = lambda x: (x @ x).relu() * 2, torch.randn(8, 8)
compiled = firesteel.compile(f, fullgraph=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(5):
        torch.testing.assert_close(compiled(x), f(x))
[message] = [str(each.message) for each in caught if "firesteel" in str(each.message)]
assert "forbids executable memory" in message
assert (firesteel.stats(compiled).compilations, firesteel.stats(compiled).kernels) == (1, 0)
"""


@on_linux
def test_without_executable_memory_operators_run_in_pytorch_with_one_warning():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    status = subprocess.run([sys.executable, "-c", FORBIDDEN], env=environment, timeout=300).returncode
    if status == 77:
        pytest.skip("a process can give up executable memory only from Linux 6.3")
    assert status == 0


def detect(monkeypatch, triple, cpu, features):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    return targets.detected.__wrapped__()


@pytest.mark.parametrize(
    "hidden, instruction", [("bmi2", "shlx"), ("fma", "vfmadd"), ("avx2", "vpmulld.*ymm"), ("avx512f", "zmm")]
)
def test_a_feature_that_a_hypervisor_hides_is_not_used(hidden, instruction, monkeypatch):
    def assembly(**changes):
        features = dict.fromkeys([*targets.NAMED["avx512_bf16"].features, "vaes"], True) | changes
        target = detect(monkeypatch, "x86_64-unknown-linux-gnu", "znver4", features)
        module = Module(target)
        with module.routine("main") as builder:
            memory = builder.slot(0, PTR)
            floats, integers = builder.load(F32[16], memory), builder.load(I32[16], memory, 16)
            builder.store(builder.muladd(floats, floats, floats), memory)
            builder.store(integers * integers, memory, 16)
            builder.store(builder.slot(1, I64) << builder.slot(2, I64), memory, 16)
        return target, jit.assembly(module)

    whole, text = assembly()
    assert whole.has_bfloat16_dot and re.search(instruction.replace("ymm", "zmm"), text)
    target, text = assembly(**{hidden: False})
    assert not target.has_bfloat16_dot and not re.search(instruction, text)


@on_linux
@pytest.mark.parametrize("capabilities, name", [(1 << 14, "neon_bf16"), (~(1 << 14), "neon")])
def test_bfloat16_is_detected_on_arm_linux(capabilities, name, monkeypatch):
    assert system._auxiliary_value(6) == os.sysconf("SC_PAGE_SIZE")  # AT_PAGESZ
    monkeypatch.setattr(system, "_auxiliary_value", {26: capabilities}.get)
    assert detect(monkeypatch, "aarch64-unknown-linux-gnu", "neoverse-v1", {"neon": True, "sve": True}).name == name


@pytest.mark.parametrize("triple, lacking", [(WINDOWS, "pthread_|sem_|sched_|clock_|.*alloc|free"), (MACOS, "sem_")])
def test_the_scheduler_builds_for_other_systems_and_calls_only_what_they_have(triple, lacking):
    jit._initialise()
    scheduler = machine_code.assemble(threads.source(triple), triple)
    stand_ins = machine_code.assemble(threads.posix_source(triple), triple)
    wanted = [name for name in object_formats.undefined_symbols(scheduler.code) if re.match(lacking, name)]
    assert "sem_wait" in wanted and all(f"posix_{name}\0".encode() in stand_ins.code for name in wanted)
    assert set(object_formats.undefined_symbols(stand_ins.code)) == set(stand_ins.imports)


@pytest.mark.parametrize("triple, name, probe", [(WINDOWS, "avx2", ["__chkstk"]), (MACOS, "neon", [])])
def test_a_kernel_for_another_system_has_a_format_whose_imports_are_read(triple, name, probe):
    named = targets.NAMED[name]
    module = Module(targets.Target(name, triple, named.cpu, named.features, named.vector_bits))
    with module.routine("main") as builder:
        builder.call("puts", I32, builder.allocate(I8, 1 << 16))
        builder.store(builder.intrinsic("cosh", builder.slot(1, F32)), builder.slot(0, PTR))
    code = jit.compile_routine(module, "main").file.code
    assert sorted(object_formats.undefined_symbols(code)) == [*probe, "coshf", "puts"]


def test_a_package_for_macos_does_not_pass_for_one_for_windows():
    assert targets.platform_of("x86_64-apple-darwin23.0.0") != targets.platform_of(WINDOWS)
    assert targets.platform_of("aarch64-apple-macosx14.0") == targets.platform_of(MACOS)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_mxfp8_is_unchanged_when_subnormals_are_flushed(is_compiled, request):
    config = float8.Float8LinearConfig.from_recipe_name("mxfp8")
    model = float8.convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(32, 32)), config=config)
    x = torch.randn(32, 32).index_fill(0, torch.tensor([3]), 0)  # a block of zeros has the least scale
    expected = model(x)
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    assert torch.set_flush_denormal(True)
    torch.testing.assert_close((firesteel.compile(model, fullgraph=True) if is_compiled else model)(x), expected)
