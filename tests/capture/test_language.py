import pytest
import torch
from capture.capture_support import compare
from interpreter.programs import PROGRAMS


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_compiles_whole(program):
    def scenario(compile):
        compiled = compile(program)
        return [compiled(torch.randn(3)) for _ in range(2)]

    compare(scenario, compilations=1)
