"""Importing firesteel and compiling with it leave PyTorch's modules and classes as they were."""

import subprocess
import sys

PROGRAM = """
import sys
import torch

SAFE_GLOBALS = "torch._weights_only_unpickler", "_marked_safe_globals_set"  # the public `add_safe_globals` rebinds it

def attributes():
    modules = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "torch"}
    found = {(name, key): value for name, module in modules.items() for key, value in vars(module).items()}
    for (name, key), cls in found.copy().items():
        if issubclass(type(cls), type) and cls.__module__.startswith("torch"):
            found.update({(f"{name}.{key}", member): value for member, value in vars(cls).items()})
    return found

def changes(before):
    after, owners = attributes(), {owner for owner, _ in before}
    # On first use, PyTorch itself adds submodules and operators, and fills in caches that were None.
    filled = {key: value for key, value in before.items() if value is not None and key != SAFE_GLOBALS}
    replaced = [key for key, value in filled.items() if after.get(key) is not value]
    return replaced + [key for key, value in after.items() if key not in filled and key[0] in owners and is_ours(value)]

def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("firesteel")

def step(x):
    return torch.nn.functional.softplus(torch.special.xlog1py(x, x) @ x).logsumexp(0).sum()

x = torch.rand(5, 5, requires_grad=True)
step(x).backward()
before = attributes()

import firesteel
import firesteel.float8

print(changes(before))
compiled = firesteel.compile(step, fullgraph=True)
compiled(x).backward()
print(changes(before), firesteel.stats(compiled).compilations, "torch._dynamo" in sys.modules)
"""


def test_pytorch_keeps_its_attributes_and_its_reference_operators_import_no_dynamo():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["[]", "[] 1 False"], done.stderr
