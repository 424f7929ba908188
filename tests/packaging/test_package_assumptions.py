"""A package refuses what its trace did not allow for, and any file that is not a whole package."""

import json
import zipfile

import numpy
import pytest
import torch
from torch import nn
from torch.export import Dim

import firesteel

ANY = {0: Dim.DYNAMIC}


def packaged(folder, program):
    firesteel.package(program, folder / "model.firesteel")
    return firesteel.load(folder / "model.firesteel")


class Halves(nn.Module):
    def forward(self, x, total):
        total.add_(1)
        if x.shape[0] % 2 == 0:
            return x.view(2, -1)[1].exp().logcumsumexp(0) + x[-1] + x[:2].sum()


EXAMPLE = torch.ones(8), torch.ones(3)


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    program = firesteel.export(Halves(), EXAMPLE, dynamic_shapes=(ANY, ANY))
    return packaged(tmp_path_factory.mktemp("halves"), program)


def test_a_varying_size_may_be_one_only_where_the_trace_holds_for_it(halves):
    with pytest.raises(ValueError, match=r"dimension 0 of args\[1\] must be at least 1, but is 0"):
        halves(torch.ones(8), torch.ones(0))
    with pytest.raises(ValueError, match=r"dimension 0 of args\[0\] must be at least 2, but is 1"):
        halves(torch.ones(1), torch.ones(3))
    x = torch.randn(6)
    torch.testing.assert_close(halves(x, torch.ones(1)), Halves()(x, torch.ones(1)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:2].sum(0),
        lambda x: x[-2:] * 2,
        lambda x: x[1] * 2,
        lambda x: x.squeeze() * 2,
        lambda x: x * 2 if x.shape[0] > 1 else x,
    ],
)
def test_a_program_that_is_another_at_size_one_refuses_it(tmp_path, fn):
    run, x = packaged(tmp_path, firesteel.export(fn, (torch.ones(5, 3),), dynamic_shapes=(ANY,))), torch.randn(2, 3)
    torch.testing.assert_close(run(x), fn(x))
    with pytest.raises(ValueError, match="must be at least 2, but is 1"):
        run(x[:1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export", [firesteel.export, torch.export.export])
def test_a_model_takes_a_batch_and_a_length_of_one(tmp_path, export):
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.ReLU(inplace=True), attention).eval()
    model.register_forward_pre_hook(lambda _, args: (args[0].transpose(1, 2),))
    model[2].register_forward_pre_hook(lambda _, args: (args[0].transpose(1, 2),))
    shapes = ({0: Dim("batch"), 1: Dim("length", max=64)},)
    run = packaged(tmp_path, export(model, (torch.randn(3, 5, 8),), dynamic_shapes=shapes))
    for x in (torch.randn(1, 1, 8), torch.randn(1, 7, 8), torch.randn(20, 1, 8), torch.randn(4, 6, 8)):
        torch.testing.assert_close(run(x), model(x))


def test_conditions_are_tested_before_anything_runs(halves):
    with torch.profiler.profile() as profile, pytest.raises(RuntimeError, match=r"assumed Eq\(Mod"):
        halves(torch.ones(7), torch.ones(3))
    assert "aten::_logcumsumexp" not in [event.name for event in profile.events()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved", [False, True])
def test_the_guards_of_torch_export_are_tested(tmp_path, saved):
    program = torch.export.export(Halves(), EXAMPLE, dynamic_shapes=(ANY, ANY)).run_decompositions({})
    if saved:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    run, x, total = packaged(tmp_path, program), torch.randn(6), torch.ones(3)
    torch.testing.assert_close(run(x, total), Halves()(x, torch.ones(3)))
    with pytest.raises(ValueError, match="code needs"):
        run(torch.ones(7), total)
    assert total.eq(2).all()


def test_tensors_that_a_kernel_cannot_use_are_refused(halves):
    freed, array = torch.ones(8), numpy.ones(10, numpy.float32)
    freed.untyped_storage().resize_(0)
    with torch.inference_mode():
        frozen = torch.ones(3)
    for x, total, error, message in [
        (torch._efficientzerotensor(8), torch.ones(3), TypeError, "ZeroTensor"),
        (freed, torch.ones(3), ValueError, "freed or shrunk"),
        (torch.from_numpy(array[:8]), torch.from_numpy(array[7:]), ValueError, "must not share"),
        (torch.ones(8), torch.ones(1).expand(3), ValueError, "expanded"),
        (torch.ones(8), frozen, RuntimeError, "inference tensor"),
    ]:
        with pytest.raises(error, match=message):
            halves(x, total)
    total = torch.ones(3)._neg_view()
    halves(torch.from_numpy(array[:8]), total)
    assert total.tolist() == [0, 0, 0]


def test_another_default_dtype_is_refused(halves):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(RuntimeError, match="needs the default dtype torch.float32"):
            halves(*EXAMPLE)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_order_of_a_dictionary_is_tested(tmp_path):
    a, b = torch.zeros(2), torch.ones(2)
    run = packaged(tmp_path, firesteel.export(lambda parts: torch.cat(list(parts.values())), ({"a": a, "b": b},)))
    assert run({"a": a, "b": b}).tolist() == [0, 0, 1, 1]
    with pytest.raises(TypeError, match=r"args\[0\] must have its keys in the order \['a', 'b'\]"):
        run({"b": b, "a": a})


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, weight = tmp_path_factory.mktemp("small"), torch.arange(4.0)
    packaged(folder, firesteel.export(lambda x: x * weight, (torch.ones(4),)))
    return folder / "model.firesteel"


def is_refused(path):
    try:
        run = firesteel.load(path)
    except ValueError as error:
        assert str(error).startswith(f"{path} ") and not str(error).endswith(": ")
        return True
    assert run(torch.ones(4)).tolist() == [0, 1, 2, 3]
    return False


def test_damage_to_any_byte_of_the_directory_is_found_or_is_harmless(small, tmp_path):
    data, path, refused = small.read_bytes(), tmp_path / "damaged", 0
    for place in range(data.index(b"PK\x01\x02"), len(data)):
        for byte in (0, 8, 12, 14, 255):
            if byte != data[place]:
                path.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
                refused += is_refused(path)
    assert refused > 300


def test_a_sound_archive_with_wrong_contents_is_refused(small, tmp_path):
    with zipfile.ZipFile(small) as file:
        members = {name: file.read(name) for name in file.namelist()}
    manifest = json.loads(members["manifest.json"])
    unchecked = {key: value for key, value in manifest.items() if key != "checksums"}
    needed = ("target", "inputs", "outputs", "entry", "weights", "graph", "libraries", "operators")
    manifests = [{key: value for key, value in manifest.items() if key != lost} for lost in needed]
    manifests += [manifest | {key: 7} for key in needed]
    changes = [{"manifest.json": json.dumps(each)} for each in manifests]
    changes += [{"manifest.json": text} for text in (b"\xff", "[", "[]", "[" * 100_000)]
    changes += [{name: bytes(len(data))} for name, data in members.items()]
    changes += [{"manifest.json": json.dumps(unchecked), name: b""} for name in members]
    for change in changes:
        with zipfile.ZipFile(tmp_path / "changed", "w") as file:
            for name, data in (members | change).items():
                file.writestr(name, data)
        assert is_refused(tmp_path / "changed"), change
