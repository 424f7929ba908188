"""Lists of expected failures, so that one new failure fails a sweep.

A list is a JSON file of the form `{cause: {"name: kind": [run, ...]}}`. A run is one way to run the sweep: a dtype
with its options, or a Python version. The kind is part of the entry, so a listed graph break that turns into a wrong
value is a new failure. This module imports only the standard library, as the CPython sweep has no other.
"""

import json

UNEXPLAINED = "Unexplained: mend these, or move each under its cause"


class ExpectedFailures:
    """The entries of one run, in the list at `path`."""

    def __init__(self, path, run):
        self.path, self.run = path, run
        self.causes = json.loads(path.read_text(encoding="utf-8"))

    def entries(self):
        return {entry for group in self.causes.values() for entry, runs in group.items() if self.run in runs}

    def judge(self, kinds, update=False):
        """Prints how a sweep differs from the list, and returns whether the sweep passes.

        `kinds` maps the name of everything that ran to its kind of failure, or to None. Entries for other names are
        left alone. With `update`, the list is rewritten to match.
        """
        failures = {f"{name}: {kind}" for name, kind in kinds.items() if kind}
        listed = {entry for entry in self.entries() if entry.rpartition(": ")[0] in kinds}
        new, gone = failures - listed, listed - failures
        for entry in sorted(new):
            print(f"NEW FAILURE {entry}")
        for entry in sorted(gone):
            print(f"NO LONGER FAILS {entry}")
        if update:
            self._rewrite(new, gone)
        elif new or gone:
            print(f"--update writes these changes to {self.path}")
        unexplained = sorted(failures & self.causes.get(UNEXPLAINED, {}).keys())
        for entry in unexplained:
            print(f"NO CAUSE for {entry} in {self.path}")
        return not unexplained and (update or not new)

    def _rewrite(self, new, gone):
        for entry in new:  # An entry that another run has keeps its cause.
            cause = next((cause for cause, group in self.causes.items() if entry in group), UNEXPLAINED)
            self.causes.setdefault(cause, {}).setdefault(entry, []).append(self.run)
        for group in self.causes.values():
            for entry in gone & group.keys():
                group[entry] = [run for run in group[entry] if run != self.run]
        self.causes = {
            cause: {entry: sorted(runs) for entry, runs in sorted(group.items()) if runs}
            for cause, group in self.causes.items()
            if any(group.values())
        }
        self.path.write_text(json.dumps(self.causes, indent=2) + "\n", encoding="utf-8")
