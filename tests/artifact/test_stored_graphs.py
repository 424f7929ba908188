"""A graph's code goes through a file, and runs as it did."""

import pytest
import torch
from devices.cuda.cuda_support import DEVICE, cuda_back_end
from loops.loop_support import trace

from firesteel.api.native import NativeBackend
from firesteel.artifact import archive
from firesteel.artifact.graphs import read_graph, write_graph


def stored(backend, graph, path):
    code, file = backend.generate(backend.schedule(graph)), archive.Writer()
    file.save(str(path), {"graph": write_graph(file, code)})
    with archive.reading(str(path)) as file:
        read = read_graph(file, file.manifest["graph"])
    assert str(read).startswith(code.source) and "# runs[0] = " in str(read)
    assert code.kernels and [each.name for each in read.kernels] == [each.name for each in code.kernels]
    return read


@pytest.mark.parametrize("check_bounds", [False, True])
def test_kernels_gemms_and_dropout_masks(check_bounds, tmp_path):
    def program(x):
        return ((x @ x.t()).tanh() * torch.ops.aten.bernoulli.p(x > 0, 0.5),)

    x, backend = torch.randn(40, 40), NativeBackend(check_bounds)
    code = stored(backend, trace(program, x), tmp_path / "graph")
    assert code.functions[0].routine is not None
    torch.manual_seed(0)
    (actual,) = backend.load(code).run(x)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, program(x)[0])


def test_kernels_for_a_gpu(tmp_path):
    x, backend = torch.randn(5, 40, device=DEVICE), NativeBackend()
    with cuda_back_end():
        code = stored(backend, trace(lambda x: ((x * 2).exp().sum(1),), x), tmp_path / "graph")
        torch.testing.assert_close(backend.load(code).run(x)[0], (x * 2).exp().sum(1))
