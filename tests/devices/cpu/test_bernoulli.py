"""The vector routine for dropout masks against PyTorch's `bernoulli_`."""

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.devices.cpu import targets
from firesteel.devices.cpu.bernoulli import draw_routine
from firesteel.runtime import bernoulli


def draw_for(target=None):
    return bernoulli.load_draw(draw_routine(target or targets.host()))


def generators(seed=0):
    return torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)


def check_fill(count, p, ours, theirs, target=None):
    memory = torch.full((count + 128,), 7, dtype=torch.uint8)
    mask = memory[64 : 64 + count].view(torch.bool)
    assert bernoulli.fill(draw_for(target), mask, p, ours)
    assert torch.equal(mask, torch.empty(count, dtype=torch.bool).bernoulli_(p, generator=theirs))
    assert torch.equal(ours.get_state(), theirs.get_state())
    assert (memory[:64] == 7).all() and (memory[64 + count :] == 7).all()


def test_this_pytorch_draws_as_the_routine_does():
    assert bernoulli.matches_pytorch(draw_for())


@pytest.mark.parametrize("target", targets.runnable(), ids=lambda target: target.name)
def test_any_count_from_any_place_in_the_stream(target):
    ours, theirs = generators()
    for skipped in (0, 1, 2):
        for count in (312, 0, 1, 311, 15, 313, 2495, 2496, 2497, 4992, 20011):
            for p in (0.0, 0.1, 0.9, 1.0):
                check_fill(count, p, ours, theirs, target)
        for generator in (ours, theirs):
            torch.rand(skipped + 1, generator=generator)
            torch.randn(1, generator=generator)  # leaves a second normal sample in the state


def test_all_53_bits_decide():
    drawn = torch.rand(50, dtype=torch.float64, generator=generators()[0]).tolist()
    for number in drawn:
        for p in (number, number + 2**-53):
            check_fill(50, p, *generators())


def test_a_draw_by_another_thread_is_not_undone():
    (ours, theirs), routine = generators(), draw_for()

    def interrupted(*arguments):
        routine(*arguments)
        torch.rand(1, generator=ours)

    assert not bernoulli.fill(interrupted, torch.empty(2000, dtype=torch.bool), 0.5, ours)
    torch.rand(1, generator=theirs)
    assert torch.equal(ours.get_state(), theirs.get_state())


def dropouts(x):
    return F.dropout(x, 0.3) + torch.rand(3)[0], F.dropout(x.t(), 0.6)


def seeded(function, x):
    torch.manual_seed(3)
    return function(x), torch.get_rng_state()


@pytest.mark.parametrize("native", [True, False])
def test_compiled_dropout_of_varying_size(native, monkeypatch):
    fill, counts = bernoulli.fill, []
    monkeypatch.setattr(bernoulli, "_verified", lambda routine: bernoulli.load_draw(routine) if native else None)
    monkeypatch.setattr(
        bernoulli, "fill", lambda draw, mask, *rest: counts.append(mask.numel()) or fill(draw, mask, *rest)
    )
    compiled = firesteel.compile(dropouts, fullgraph=True, dynamic=True)
    for x in (torch.randn(70, 51), torch.randn(3, 5)):
        torch.testing.assert_close(seeded(compiled, x), seeded(dropouts, x), rtol=0, atol=0)
    assert counts == [3570, 3570] * native


def test_a_package_draws_eagers_stream(tmp_path):
    class Dropouts(torch.nn.Module):
        def forward(self, x):
            return dropouts(x), x.clone().random_(3, 9)

    program = firesteel.export(Dropouts(), (torch.randn(70, 51),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    firesteel.package(program, str(tmp_path / "dropouts.firesteel"))
    run, x = firesteel.load(str(tmp_path / "dropouts.firesteel")), torch.randn(90, 51)
    torch.testing.assert_close(seeded(run, x), seeded(Dropouts(), x), rtol=0, atol=0)
