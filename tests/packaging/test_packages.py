import collections
import dataclasses
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import firesteel
from firesteel.devices.cpu import targets
from firesteel.packaging import load, package

HERE = Path(__file__).parent
Pair = collections.namedtuple("Pair", "total rows")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(50, 24), nn.LayerNorm(24), nn.Linear(24, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, mask, scale):
        logits = self.head(self.norm(self.embed(ids)).tanh()) * mask[..., None] * scale
        return {"best": logits.kthvalue(50).values, "parts": Pair(logits.sum(), [logits, None])}


def net_inputs(length, batch=2):
    return (torch.arange(batch * length).view(batch, length) % 50,), {"mask": torch.rand(batch, length), "scale": 2}


@pytest.fixture(scope="module")
def net_program():
    length = Dim("length", min=3, max=64)
    return firesteel.export(
        Net(), *net_inputs(7), dynamic_shapes={"ids": {1: length}, "mask": {1: length}, "scale": None}
    )


@pytest.fixture(scope="module")
def net_path(net_program, tmp_path_factory):
    path = tmp_path_factory.mktemp("packages") / "net.firesteel"
    package(net_program, path)
    return path


def packaged(tmp_path, module, *args, export=firesteel.export, **options):
    package(export(module, args, **options), tmp_path / "package")
    return load(tmp_path / "package")


def with_manifest(source, destination, **changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if name == "manifest.json" else data)
    return destination


def assert_as_eager(function, length):
    args, kwargs = net_inputs(length)
    actual, expected = function(*args, **kwargs), Net()(*args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual["parts"].rows[1] is None and not actual["best"].requires_grad


@pytest.mark.parametrize("length", [3, 7, 64])
def test_a_package_gives_eager_results_at_any_length(net_path, length):
    assert_as_eager(load(net_path), length)


def test_a_package_is_machine_code_and_shared_weights_are_stored_once(net_path):
    with zipfile.ZipFile(net_path) as file:
        manifest = json.loads(file.read("manifest.json"))
        assert manifest["operators"] == ["aten.kthvalue.default"] and manifest["libraries"]
        assert [each.file_size for each in file.infolist()].count(50 * 24 * 4) == 1


def test_weights_are_folded_and_packed_on_loading_and_not_held_twice(tmp_path):
    model, x = nn.Sequential(nn.Linear(20, 40), nn.BatchNorm1d(40)), torch.randn(30, 20)
    model(x)
    function = packaged(tmp_path, model.eval(), x, dynamic_shapes=({0: Dim("rows")},))
    for rows in (x, x[:2]):
        torch.testing.assert_close(function(rows), model(rows))
    held = [weight for weight in function._entry.__globals__["weights"] if weight is not None and weight.dim()]
    assert [weight.dim() for weight in held] == [1, 1]  # the panels and the bias


def test_loading_needs_no_compiler_and_no_model(net_path, tmp_path):
    script = (
        "import sys, torch, firesteel\n"
        f"firesteel.load({str(net_path)!r})(torch.ones(2, 5).long(), mask=torch.ones(2, 5), scale=2)\n"
        "stages = 'interpreter capture tracing operators passes loops pipeline devices.cpu.builder'.split()\n"
        "heavy = {'sympy', 'torch._dynamo', *(f'firesteel.{stage}' for stage in stages)}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_other_strides_and_autocast_change_nothing(net_path):
    (ids,), kwargs = net_inputs(5)
    expected = load(net_path)(ids, **kwargs)
    with torch.autocast("cpu"):
        actual = load(net_path)(ids.t().contiguous().t(), scale=2, mask=(-kwargs["mask"])._neg_view())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


IDS, MASK = torch.zeros(2, 5, dtype=torch.int64), torch.ones(2, 5)


@pytest.mark.parametrize(
    ("ids", "changes", "error", "message"),
    [
        (IDS[:1], {}, ValueError, r"dimension 0 of args\[0\] must be 2, but is 1"),
        (IDS[0], {}, ValueError, r"args\[0\] must have 2 dimensions, but has size \[5\]"),
        (IDS[:, :4], {}, ValueError, r"dimension 1 of kwargs\['mask'\] must be 4 \(the same as dimension 1 of args"),
        (IDS[:, :2], {"mask": MASK[:, :2]}, ValueError, "must be at least 3, but is 2"),
        (IDS.repeat(1, 13), {"mask": MASK.repeat(1, 13)}, ValueError, "must be at most 64, but is 65"),
        (IDS.int(), {}, TypeError, "must have dtype torch.int64, but has torch.int32"),
        (IDS.to("meta"), {}, TypeError, "must be a dense CPU tensor"),
        (IDS.tolist(), {}, TypeError, "must be of type Tensor, but is of type list"),
        (IDS, {"scale": 3}, ValueError, r"kwargs\['scale'\] must be 2, as when"),
        (IDS, {"other": 3}, TypeError, r"kwargs must have the keys \['mask', 'scale'\]"),
        (IDS + 50, {}, IndexError, "index out of range"),
    ],
)
def test_a_wrong_input_is_named(net_path, ids, changes, error, message):
    with pytest.raises(error, match=message):
        load(net_path)(ids, **{"mask": MASK, "scale": 2} | changes)


def test_a_derived_size_is_checked(tmp_path):
    class Halves(nn.Module):
        def forward(self, x):
            return x[::2] * x[1::2]

    function = packaged(
        tmp_path,
        Halves(),
        torch.ones(8),
        export=torch.export.export,
        dynamic_shapes=({0: 2 * Dim("half", min=2, max=99)},),
    )
    assert function(torch.arange(6.0)).tolist() == [0, 6, 20]
    with pytest.raises(ValueError, match=r"dimension 0 of args\[0\] must be 6 \(2 \* "):
        function(torch.ones(7))


def test_buffers_and_inputs_are_updated(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            return x.mul_(2) + self.count

    function = packaged(tmp_path, Counter(), torch.ones(2, 3))
    for call, x in enumerate([torch.ones(2, 3), torch.ones(3, 2).t()], 1):
        assert function(x).eq(2 + call).all() and x.eq(2).all() and x._version > 0


def test_a_written_input_must_not_overlap_another(tmp_path):
    function = packaged(tmp_path, lambda x, y: x.add_(1) + y, torch.ones(3), torch.ones(3))
    x = torch.ones(3)
    with pytest.raises(ValueError, match=r"writes to args\[0\], so it must not share"):
        function(x, x)
    assert x.eq(1).all() and function(x, x.clone()).eq(3).all()


def test_a_float8_model_keeps_its_products_in_machine_code(tmp_path):
    torch.manual_seed(0)
    model, x = firesteel.float8.convert_to_float8_training(nn.Sequential(nn.Linear(32, 48))), torch.randn(5, 32)
    torch.testing.assert_close(packaged(tmp_path, model, x)(x), model(x))
    with zipfile.ZipFile(tmp_path / "package") as file:
        assert json.loads(file.read("manifest.json"))["operators"] == []


def test_named_results_are_read_by_attribute_and_position(tmp_path):
    @dataclasses.dataclass
    class Result:
        double: torch.Tensor
        half: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="tests.Result")
    result = packaged(tmp_path, lambda x: Result(x * 2, x / 2), torch.ones(()))(torch.tensor(4.0))
    assert (result.double, result["half"], result[1]) == (8, 2, 2)


def test_branches_constants_and_data_dependent_sizes(tmp_path):
    class Choosing(nn.Module):
        def forward(self, x):
            y = torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x * 2, (x + torch.tensor([1.0, 2.0, 3.0]),))
            return y[y > 0]

    function = packaged(tmp_path, Choosing(), torch.ones(3))
    torch.testing.assert_close(function(torch.tensor([0.0, 0.0, 3.0])), torch.tensor([1.0, 6.0]).cos())
    assert function(torch.tensor([-9.0, 0.0, 0.0])).tolist() == [4, 6]


def test_a_program_exported_with_an_expanded_input_refuses_others(tmp_path):
    function = packaged(tmp_path, nn.ReLU(), torch.ones(3).expand(2, 3), export=torch.export.export)
    assert function(torch.arange(3.0).expand(2, 3)).tolist() == [[0, 1, 2]] * 2
    with pytest.raises(ValueError, match=r"stride 0 of args\[0\] must be 0"):
        function(torch.ones(2, 3))


def test_damage_anywhere_is_found_or_is_harmless(net_path, tmp_path):
    data, path, found = net_path.read_bytes(), tmp_path / "damaged", 0
    for position in [*range(0, len(data), len(data) // 40), *range(len(data) - 120, len(data), 5)]:
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :])
        try:
            function = load(path)
        except ValueError as error:
            assert "is damaged" in str(error)
            found += 1
        else:
            assert_as_eager(function, 3)
    assert found > 35
    for contents in (b"", b"text", data[:-1], data[: len(data) // 2]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a firesteel package, or is damaged"):
            load(path)


def test_a_newer_format_or_a_missing_part_is_explained(net_path, tmp_path):
    with pytest.raises(ValueError, match="version 3 of the package format.*upgrade firesteel"):
        load(with_manifest(net_path, tmp_path / "newer", version=3))
    with pytest.raises(RuntimeError, match="operator elsewhere.op.default. Import the library"):
        load(with_manifest(net_path, tmp_path / "custom", operators=["elsewhere.op.default"]))
    target = {"name": None, "triple": targets.host().triple, "features": ["future"]}
    with pytest.raises(RuntimeError, match="this processor lacks future. Package the program again"):
        load(with_manifest(net_path, tmp_path / "future", target=target))
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


@pytest.mark.parametrize("name", ["sse2", "avx512", "neon"])
def test_any_target_builds_and_runs_only_where_it_can(net_program, name, tmp_path):
    package(net_program, tmp_path / name, target=name)
    if name in [target.name for target in targets.runnable()]:
        assert_as_eager(load(tmp_path / name), 9)
    else:
        with pytest.raises(RuntimeError, match="holds code for"):
            load(tmp_path / name)


def test_a_failure_leaves_the_old_file(net_program, tmp_path, monkeypatch):
    path = tmp_path / "package"
    path.write_text("old")

    def fail(_):
        raise OSError("the disk is full")

    with pytest.raises(ValueError, match="unknown target 'vax'.*avx2"):
        package(net_program, path, target="vax")
    with pytest.raises(TypeError, match="result of firesteel.export, and got a Net"):
        package(Net(), path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk is full"):
        package(net_program, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("name", ["sse2", "neon"])
@pytest.mark.parametrize("version", [1, 2])
def test_packages_of_every_format_version_still_run(version, name):
    """The fixtures are `Net`, with any length from 3 to 64."""
    if name in [target.name for target in targets.runnable()]:
        assert_as_eager(load(HERE / f"version{version}_{name}.firesteel"), 9)
    else:
        with pytest.raises(RuntimeError, match="holds code for"):
            load(HERE / f"version{version}_{name}.firesteel")


def test_programs_of_torch_export_are_taken(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(3, 4)
    program = torch.export.export(model, (x,))
    for form in (program, program.run_decompositions({})):
        package(form, tmp_path / "package")
        torch.testing.assert_close(load(tmp_path / "package")(x), model(x))
