"""Checks that an output which our reader accepts is one whole, current table."""

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources import open_source
from airflow_provider_llm._core.storage.scratch import scratch_folder


class Outputs:
    """A table is named by its run and the number of edits before it."""

    def __init__(self, world):
        self._world = world
        self._shown = {}  # by destination, the table that a reader would get now
        self._last_shown = {}  # by destination and table, when that last stopped being so
        self._newest_reported = {}  # by run
        self._answers = {}  # by table, those that it was last read with
        self.first_shown = {}  # by run and answer
        self.successes, self.tries = [], []  # (when, answers) of each worker that succeeded: as it ended, as it began

    def changed(self, path):
        """Reads the destination after every change to what readers look at, with nothing else running."""
        if path.startswith("out/") and not path.endswith(".draft") and "/_claims/" not in path:
            destination = "sim://" + "/".join(path.split("/")[:2])
            self._last_shown[destination, self._shown.get(destination)] = self._world.scheduler.now
            folder = destination.removeprefix("sim://") + "/"
            has_rows = any(name.startswith(folder) and name.endswith(".parquet") for name in self._world.storage.files)
            self._shown[destination] = self.read(destination) if has_rows else None

    def reported(self, destination, table, started_at):
        run, edit = table
        if self._shown.get(destination) != table and self._last_shown.get((destination, table), -1) < started_at:
            if self._world.landed_late(destination, started_at):
                self._world.excuse("output", "an upload landed late, so readers refuse the folder")
            else:
                self._world.violate("output", f"{table} was reported as written, but no reader could have read it")
        self._newest_reported[run] = max(edit, self._newest_reported.get(run, 0))
        self.successes.append((self._world.scheduler.now, self._answers.get(table, ())))
        self.tries.append((started_at, self._answers.get(table, ())))

    def answers_of(self, task):
        """Those of its newest table."""
        return self._answers.get((task.name, len(task.tables) - 1), ())

    def read(self, destination):
        world, newest, flaws = self._world, dict(self._newest_reported), self._world.scenario.habits.flaws
        try:
            with scratch_folder() as scratch:
                source = open_source(world.location(destination), needed=(), scratch=scratch, options=SourceOptions())
                rows = pa.concat_tables(batch[0] for batch in source.batches()).to_pylist()
        except (LLMError, FileNotFoundError):
            return None
        run, edit = table = rows[0]["run"], rows[0]["edit"]
        found = [(row["run"], row["edit"], row["text"]) for row in rows]
        good = {(c.prompt, c.answer, c.service.model.partition(":")[2]) for c in world.charges if not c.flaw}
        ok = {(row["text"], row["answer"], row["answer_model"]) for row in rows if row["answer_status"] == "ok"}
        failed = {row["text"]: row["answer_status"] for row in rows if row["answer_status"] != "ok"}
        # The second model is never wrong, so only its error can keep a row from a good answer.
        left = [text for text in failed if not world.services["dear"].has_failed(text)]
        if found != [(run, edit, text) for text in world.tasks[run].tables[edit]]:
            world.violate("output", f"{destination} was read as {found}, which is no one's whole table")
        elif ok - good:
            world.violate("output", f"{destination} gives a row an answer that is wrong, or not its own or its model's")
        elif left and "fallback" in world.tasks[run].arguments:
            world.violate("output", f"{destination} has {left} with no good answer, which the fallback would give")
        elif lost := [text for text, status in failed.items() if status != "error" and text not in flaws]:
            world.violate("output", f"{destination} rejects the good answers of {lost}")
        elif edit < newest.get(run, 0):
            world.violate("output", f"{destination} went back to {table} after a newer table was reported")
        if not world.scheduler.process:  # a reader's view may be out of date
            self._answers[table] = {row["answer"] for row in rows}
            for answer in self._answers[table]:
                self.first_shown.setdefault((run, answer), world.scheduler.now)
        return table
