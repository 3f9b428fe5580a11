"""Progress reporting for the commands that run scheduler jobs."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from pallas_aot.cli.output import print_to_stderr
from pallas_aot.compiler.protocol import Job
from pallas_aot.compiler.scheduling.scheduler import ProgressListener
from pallas_aot.payloads.formatting import escape_control_characters, quote_name
from pallas_aot.payloads.signatures import Signature

if TYPE_CHECKING:
    from rich import progress


class ProgressDisplay(ProgressListener, contextlib.ExitStack):
    """A listener that writes to stderr: a progress bar on a terminal, and otherwise a line for each job."""

    _bar: "progress.Progress | None" = None
    _job_count = _done_count = 0

    def __init__(self, activity: str) -> None:
        super().__init__()
        self._activity = activity

    def on_start(self, job_count: int) -> None:
        """Record `job_count`, and show the progress bar if stderr is a terminal."""
        self._job_count = job_count
        if job_count and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from rich import progress
            from rich.console import Console

            description_column = progress.TextColumn("{task.description}", markup=False)
            columns = (
                description_column,
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
            )
            self._bar = self.enter_context(progress.Progress(*columns, console=Console(stderr=True), transient=True))
            self._task_id = self._bar.add_task(self._activity, total=job_count)

    def on_job_done(self, job: Job, has_failed: bool) -> None:
        """Advance the progress bar, or print a line for `job` if there is no bar."""
        self._done_count += 1
        job_label = f"{quote_name(job.kernel)} for {job.target}"
        if self._bar:
            self._bar.update(self._task_id, completed=self._done_count, description=job_label)
        else:
            prefix = "FAILED " if has_failed else ""
            print_to_stderr(
                f"[{self._done_count}/{self._job_count}] {prefix}{job_label}: {Signature.from_key(job.key)}"
            )

    def on_message(self, text: str) -> None:
        """Print `text` above the progress bar, with control characters escaped."""
        text = "\n".join(map(escape_control_characters, text.expandtabs().splitlines()))
        if self._bar:
            self._bar.console.out(text, highlight=False)
        else:
            print_to_stderr(text)
