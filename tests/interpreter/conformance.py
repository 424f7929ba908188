"""Runs CPython's own tests, from the Python that runs this file, through the interpreter.

    PYTHONPATH=tests python tests/interpreter/conformance.py [-v] [--update] [test_module[.Class[.test]] ...]

Only tests that pass natively count. Each test method runs in a machine that interprets all the Python it reaches.
The run fails on any failure that conformance_failures.json does not list for this version of Python.
"""

import argparse
import contextlib
import importlib
import io
import pathlib
import signal
import sys
import types
import unittest
import warnings

from sweeps.expected import ExpectedFailures

MODULES = """
    grammar generators exceptions with scope descr class super patma dataclasses contextlib except_star
    yield_from raise exception_variations exception_group keywordonlyarg positional_only_arg named_expressions
    augassign binop richcmp isinstance property decorators funcattrs subclassinit genericclass contains
    dictcomps unary compare
""".split()
FAILURES = pathlib.Path(__file__).with_name("conformance_failures.json")
# In CPU time. A test that is listed as too slow gets the short limit, which saves waiting for it. All others get the
# long one, so that a slow machine makes no new failure.
SHORT_SECONDS, LONG_SECONDS = 3, 30


def import_interpreter():
    """Import the interpreter alone, as this Python need not have the package's dependencies."""
    package = types.ModuleType("firesteel")
    package.__path__ = [str(pathlib.Path(__file__).parents[2] / "src" / "firesteel")]
    sys.modules.setdefault("firesteel", package)
    return importlib.import_module("firesteel.interpreter")


interpreter = import_interpreter()


class Timeout(interpreter.Suspend):
    pass


def time_out(*_):
    raise Timeout


def interpret(method):
    limit = sys.getrecursionlimit()
    try:
        interpreter.Machine.calling(interpreter.Host(), method, (), {}).run()
    finally:
        sys.setrecursionlimit(limit)


def cases_in(suite):
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases_in(member)
        else:
            yield member


def name_of(case):
    return case.id().removeprefix("test.")


def failure_of(case, interpreted, seconds=LONG_SECONDS):
    """The kind of a test's failure and its report, or None if it passes."""
    case = type(case)(case._testMethodName)
    if interpreted:
        case._callTestMethod = interpret
    result = unittest.TestResult()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            unittest.TestSuite([case]).run(result)
    except Timeout:
        pass  # Mostly unittest has caught it, so the timer is asked below.
    finally:
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
    if not left:
        return "timeout", f"it takes more than {seconds} s"
    problems = [("fails", report) for _, report in result.errors + result.failures]
    return problems[0] if problems else ("skipped", "skipped") if result.skipped else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[f"test_{name}" for name in MODULES])
    parser.add_argument("-v", "--verbose", action="store_true", help="print each failure's traceback")
    parser.add_argument("--update", action="store_true", help="rewrite the list of expected failures to match")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, time_out)
    warnings.simplefilter("ignore")
    expected = ExpectedFailures(FAILURES, "{}.{}".format(*sys.version_info))
    listed, kinds = expected.entries(), {}
    for name in options.names:
        importlib.import_module(f"test.{name.partition('.')[0]}")
        cases = cases_in(unittest.defaultTestLoader.loadTestsFromName(f"test.{name}"))
        # A doctest runs its examples through `exec`, and so natively.
        cases = [case for case in cases if type(case).__module__ != "doctest" and failure_of(case, False) is None]
        for case in cases:
            test = name_of(case)
            seconds = SHORT_SECONDS if f"{test}: timeout" in listed else LONG_SECONDS
            kinds[test], report = failure_of(case, True, seconds) or (None, None)
            if report and (options.verbose or f"{test}: {kinds[test]}" not in listed):
                print(f"  {test}: {report if options.verbose else report.splitlines()[-1][:110]}")
        print(f"{name}: {sum(not kinds[name_of(case)] for case in cases)}/{len(cases)}", flush=True)
    print(f"Python {sys.version.split()[0]}: {sum(not kind for kind in kinds.values())} of {len(kinds)} tests pass")
    return 0 if expected.judge(kinds, options.update) and kinds else 1


if __name__ == "__main__":
    sys.exit(main())
