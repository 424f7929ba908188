"""Runs CPython's own tests, from the Python that runs this file, through the interpreter.

    python tests/interpreter/conformance.py [-v] [test_module[.Class[.test]] ...]

Only tests that pass natively count. Each test method runs in a machine that interprets all the Python it reaches.
"""

import argparse
import contextlib
import importlib
import io
import pathlib
import signal
import sys
import traceback
import types
import unittest
import warnings

MODULES = """
    grammar generators exceptions with scope descr class super patma dataclasses contextlib except_star
    yield_from raise exception_variations exception_group keywordonlyarg positional_only_arg named_expressions
    augassign binop richcmp isinstance property decorators funcattrs subclassinit genericclass contains
    dictcomps unary compare
""".split()
REQUIRED_SHARE = 0.97
SECONDS_PER_TEST = 3  # of CPU time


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


def failure_of(case, interpreted):
    """The report of a test's failure, "skipped", or None if it passes."""
    case = type(case)(case._testMethodName)
    if interpreted:
        case._callTestMethod = interpret
    result = unittest.TestResult()
    signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_TEST)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            unittest.TestSuite([case]).run(result)
    except Timeout:
        return traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    problems = [report for _, report in result.errors + result.failures]
    return problems[0] if problems else "skipped" if result.skipped else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[f"test_{name}" for name in MODULES])
    parser.add_argument("-v", "--verbose", action="store_true", help="print each failure's traceback")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, time_out)
    warnings.simplefilter("ignore")
    passed = total = 0
    for name in options.names:
        importlib.import_module(f"test.{name.partition('.')[0]}")
        cases = cases_in(unittest.defaultTestLoader.loadTestsFromName(f"test.{name}"))
        # A doctest runs its examples through `exec`, and so natively.
        cases = [case for case in cases if type(case).__module__ != "doctest" and failure_of(case, False) is None]
        failures = {case.id(): report for case in cases if (report := failure_of(case, True))}
        print(f"{name}: {len(cases) - len(failures)}/{len(cases)}", flush=True)
        for test, report in failures.items():
            print(f"  {test.split('.', 2)[2]}: {report if options.verbose else report.splitlines()[-1][:110]}")
        passed, total = passed + len(cases) - len(failures), total + len(cases)
    print(f"Python {sys.version.split()[0]}: {passed}/{total} = {passed / total:.1%}")
    return 0 if passed >= REQUIRED_SHARE * total else 1


if __name__ == "__main__":
    sys.exit(main())
