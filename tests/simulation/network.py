"""Carries each call to storage or to the service, and decides what goes wrong with it."""

from dataclasses import dataclass

FAULTS = (
    "fails before",
    "fails after",
    "fails, and lands late",
    "stalls before",
    "stalls after",
    "fails for a while",
    "freezes its worker",
    "kills before",
    "kills after",
    "misleads",  # a create gets a 409, and one file of a bulk delete stays with no error
)
_STALL_SECONDS = (1, 4, 10, 15, 20, 30, 45, 100)
# How much more often than a read a call meets a fault. The rare calls are those that matter.
_RISK = {"read": 1, "write": 4, "paid": 15}


@dataclass
class Trip:
    """One call, as the checks need to know it."""

    process: object
    sent_at: float
    fault: str | None = None
    returned_at: float | None = None


class Network:
    def __init__(self, scheduler, random, scenario):
        self._scheduler, self._random = scheduler, random
        self._faults, self._weak_spot, self.rate = scenario.faults, scenario.weak_spot, scenario.fault_rate
        self._script = list(scenario.script)
        self.changes, self.on_change = 0, lambda number: None
        self.on_stall = lambda process, seconds: seconds
        self.trip = None  # of the call that is taking effect

    def call(self, label, effect, error, *, risk="read", seconds=0.0, storage=False, misleading=None):
        """`error(had_effect)` is what a failed call raises. A call that was sent lands even if its sender has died.

        `misleading` is what the call does in place of its effect, where it has such a habit.
        """
        scheduler, random, process = self._scheduler, self._random, self._scheduler.process
        if process is None:
            return effect()
        chance = self.rate * _RISK[risk] * (12 if self._weak_spot in label else 1)
        fault = random.choice(self._faults) if random.random() < min(chance, 0.35) else None
        if misleading and self.rate and "misleads" in self._faults and random.random() < 0.1:
            fault = "misleads"
        lasts = None
        if line := next((line for line in self._script if line[0] in process.name and line[1] in label), None):
            self._script.remove(line)
            fault, lasts = line[2:]
        if fault == "misleads":
            fault, effect = (fault, misleading) if misleading else (None, effect)
        if fault == "fails for a while":
            fault, process.cut_off_until[storage] = "fails before", scheduler.now + (lasts or random.choice((1, 5, 30)))
        elif scheduler.now < process.cut_off_until[storage] and (risk != "read" or not storage):
            fault = "fails before"
        trip, outcome = Trip(process, scheduler.now, fault), []
        there, back = random.uniform(0.002, 0.04), random.uniform(0.002, 0.04) + seconds
        stall = 0.0
        if fault and fault.startswith(("stalls", "freezes", "fails, and")):
            stall = lasts or self.on_stall(process, random.choice(_STALL_SECONDS) * random.uniform(0.7, 1.3))
        if fault:
            scheduler.note(f"FAULT {label} {fault}" + (f" ({stall:.1f} s)" if stall else ""))

        def land():
            self.trip = trip
            if risk != "read":
                scheduler.note(label, process)
                self.changes += 1
                self.on_change(self.changes)
            try:
                outcome.append((effect(), None))
            except Exception as problem:
                outcome.append((None, problem))

        if fault == "freezes its worker":
            process.frozen_until = scheduler.now + stall
        if fault == "freezes its worker" or (storage and fault in ("stalls before", "stalls after")):
            process.stalls.append((scheduler.now, scheduler.now + stall))
        if fault not in ("fails before", "kills before"):
            scheduler.after(there + (0.0 if fault == "stalls after" else stall), land)
        scheduler.wait(there + back + (0.0 if fault == "fails, and lands late" else stall))
        if fault and fault.startswith("kills"):
            scheduler.end(process, killed=True)
        trip.returned_at = scheduler.now
        if fault and fault.startswith("fails"):
            if storage and risk == "write":
                process.failed_writes.append(scheduler.now)
                process.stalls.append((trip.sent_at, scheduler.now))
            raise error(fault != "fails before")
        [(result, problem)] = outcome
        if problem:
            raise problem
        return result
