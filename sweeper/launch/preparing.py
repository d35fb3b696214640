"""Having workloads prepared, in another process, since a tokenizer imports torch."""

import sys
import tempfile
from pathlib import Path

from sweeper.errors import BadInput
from sweeper.launch import logs, processes
from sweeper.records import files
from sweeper.records.examples import Steps
from sweeper.records.folder import Folder
from sweeper.records.manifest import Order, Prepared


def prepare(order: Order) -> list[tuple[Prepared, Steps]]:
    """Works in a temporary folder, so that bad input leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="sweeper-") as name:
        scratch = Folder(Path(name))
        order_path, reply_path = scratch.path / "order.json", scratch.path / "reply.json"
        files.write(order_path, order)
        quiet = {"TRANSFORMERS_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
        if order.dry_run or not sys.stderr.isatty():  # only weights are worth a bar, and only a terminal can draw one
            quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        # What the user's modules print as they are imported belongs with the progress, not with the report.
        worker = processes.start("sweeper.worker.prepare", order_path, reply_path, name, env=quiet, stdout=2)
        try:
            code = worker.wait()
        finally:
            processes.kill_group(worker.pid)
        if not reply_path.exists():
            raise BadInput(f"Preparing the model and the data failed with status {code}.")
        reply: list[Prepared] | str = files.read(reply_path, list[Prepared] | str)  # type: ignore[arg-type]
        if isinstance(reply, str):
            raise BadInput(logs.redact(reply))
        return [(prepared, scratch.read_steps(prepared.id)) for prepared in reply]
