import functools

import pytest
import torch

from firesteel.core import registry
from firesteel.operators import lookup
from firesteel.operators.decomposing import find_decomposition


def overloads(name):
    namespace, packet, *overload = name.split(".")
    found = getattr(getattr(torch.ops, namespace), packet, None)
    return [getattr(found, each) for each in (found.overloads() if found else ()) if overload in ([], [each])]


def problems(entry):
    checks = {
        "has an inverse, but is no view": entry.inverse and not entry.aliases,
        "is an identity, but no view": entry.identity and not entry.aliases,
        "replaces a view, but is not patchable": entry.scatters_into and not entry.patchable,
        "has two decompositions": entry.decomposition and entry.from_table,
        "uses the table, but does not say for which dtypes": entry.from_table and not entry.dtypes,
        "has a stand-in that draws": entry.stand_in and lookup(entry.stand_in).seeded,
        "changes a view in place, but writes nothing": entry.in_place_of and not entry.written,
    }
    return [f"{entry.op} {problem}" for problem, found in checks.items() if found]


def test_entries_are_consistent():
    entries = [lookup(op) for name in registry.DECLARED for op in overloads(name)]
    assert len(entries) > 500
    assert [problem for entry in entries for problem in problems(entry)] == []


def test_operators_left_to_the_table_are_in_it():
    declared = {name: overloads(name) for name, facts in registry.DECLARED.items() if facts.get("from_table")}
    assert [name for name, ops in declared.items() if ops and not any(map(find_decomposition, ops))] == []


def test_a_custom_operator_has_effects():
    @torch.library.custom_op("registry_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert lookup(torch.ops.registry_test.twice.default).has_effects
    assert not lookup(torch.ops.aten.mul.Tensor).has_effects


def test_a_fact_is_given_once():
    with pytest.raises(ValueError, match="lowering twice"):
        registry.define("gelu", lowering=functools.partial(int))
