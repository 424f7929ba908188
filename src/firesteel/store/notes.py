"""What the store says about one segment: in the log `cache`, to a report, and to the fault policy."""

from dataclasses import dataclass, replace

from firesteel.core import events, faults, logs


@dataclass(frozen=True)
class Notes:
    title: str
    tally: faults.Tally
    fullgraph: bool

    def of_backward(self) -> "Notes":
        return replace(self, title=f"the backward of {self.title}")

    def log(self, message: str) -> None:
        logs.topic("cache").debug("%s: %s", self.title, message)

    def not_stored(self, reason: object) -> None:
        self.log(f"not stored, because {reason}")
        events.emit(events.NotStored(self.title, str(reason)))

    def fault(self, error: Exception, fallback: str) -> None:
        faults.handle_fault(error, f"the stored form of {self.title}", fallback, self.tally, self.fullgraph)
