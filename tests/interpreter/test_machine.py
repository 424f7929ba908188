import importlib.util
import pathlib
import traceback
import warnings

import pytest
from interpreter.programs import PROGRAMS

from firesteel.interpreter import MISSING, Deferred, Frame, Host, InterpreterFault, Machine, NativeCalls, Suspend

each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def interpret(function, *args, host=None):
    return Machine.calling(host or Host(), function, args, {}).run()


@each_program
def test_equals_python(program):
    assert interpret(program, 3) == program(3)


@each_program
def test_frames_are_all_the_state(program):
    """Every few instructions the frames are taken apart and rebuilt, and one instruction runs natively."""
    machine, host, rounds = Machine.calling(Host(), program, (3,), {}), NativeCalls(), 0
    result = machine.run(stop_at=12)
    while not machine.finished:
        frames = [Frame.from_values(frame.shape, frame.values()) for frame in machine.frames]
        for frame in frames:
            for index in frame.dead_locals():
                frame.slots[index] = MISSING if type(frame.slots[index]) is int else frame.slots[index]
        del frame
        machine = Machine(host, frames)
        result = machine.step() if host.inlines is False else machine.run(stop_at=7)
        host, rounds = NativeCalls() if host.inlines else Host(), rounds + 1
    assert rounds > 1
    assert result == program(3)


def test_callbacks_of_builtins_are_interpreted():
    entered = []

    class Watching(Host):
        def intercept(self, function, args, kwargs):
            entered.append(function.__name__)
            return MISSING

    def key(number):
        return -number

    assert interpret(lambda: max(sorted(map(key, [1, 2]), key=key), key=key), host=Watching()) == -2
    assert entered == ["<lambda>", *["key"] * 6]


def test_traceback_holds_only_the_users_frames():
    def inner(value):
        return value.absent

    def outer():
        return list(map(inner, [1]))

    with pytest.raises(AttributeError, match="'int' object has no attribute 'absent'") as caught:
        interpret(outer)
    entries = traceback.extract_tb(caught.value.__traceback__)
    assert [(entry.name, entry.line) for entry in entries[2:]] == [
        ("outer", "return list(map(inner, [1]))"),
        ("inner", "return value.absent"),
    ]


def test_suspend_passes_handlers_and_keeps_the_position():
    class Refusing(Host):
        def call_native(self, function, args, kwargs):
            if function is chr:
                raise Suspend
            return function(*args, **kwargs)

    def guarded():
        try:
            return chr(65)
        except BaseException:
            return "caught"

    machine = Machine.calling(Refusing(), guarded, (), {})
    with pytest.raises(Suspend):
        machine.run()
    assert machine.frames[-1].line == guarded.__code__.co_firstlineno + 2
    again = Machine.calling(Refusing(), guarded, (), {})
    assert again.run(stop_at=machine.steps) is MISSING
    assert Machine(NativeCalls(), again.frames).run() == "A"


def test_a_faulty_hook_is_not_the_programs_exception():
    class Faulty(Host):
        def read_name(self, namespace, name):
            raise KeyError(name)

    with pytest.raises(InterpreterFault):
        interpret(lambda: len, host=Faulty())


def test_deferred_locals_are_forced_only_when_loaded():
    class Lazy(Deferred):
        pass

    class Forcing(Host):
        forced = 0

        def force(self, deferred):
            self.forced += 1
            return 5

    machine = Machine.calling(Host(), lambda used, unused: used + used, (0, 0), {})
    while len(machine.frames) < 2:
        machine.step()
    frame = machine.frames[-1]
    assert frame.dead_locals() == {1}
    host = Forcing()
    assert Machine(host, [Frame.from_values(frame.shape, [Lazy(), Lazy(), *frame.values()[2:]])]).run() == 10
    assert host.forced == 1


def test_native_callees_see_the_handled_exception_and_the_caller():
    def report():
        try:
            raise KeyError("handled")
        except KeyError:
            warnings.warn("careful", stacklevel=1)
            return traceback.format_exc()

    machine = Machine.calling(Host(), report, (), {})
    while len(machine.frames) < 2:
        machine.step()
    with pytest.warns(UserWarning) as seen:
        assert "KeyError: 'handled'" in Machine(NativeCalls(), machine.frames).run()
    assert (seen[0].filename, seen[0].lineno) == (__file__, report.__code__.co_firstlineno + 4)


def test_recursion_is_limited():
    def endless():
        return endless()

    with pytest.raises(RecursionError):
        interpret(endless)


def test_iterators_work_after_they_escape():
    def numbers():
        received = yield 1
        yield received

    generator, pairs = interpret(lambda: (numbers(), zip(map(abs, [-1, -2]), "ab")))
    assert (next(generator), generator.send(7), list(generator)) == (1, 7, [])
    assert isinstance(pairs, zip) and list(pairs) == [(1, "a"), (2, "b")]


def test_torch_is_not_imported():
    folder = pathlib.Path(importlib.util.find_spec("firesteel.interpreter").origin).parent
    assert not [path for path in folder.rglob("*.py") if "import torch" in path.read_text()]
