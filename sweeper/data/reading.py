"""From a data setting to a sample of what it names. That needs no tokenizer, so bad files are refused quickly."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sweeper.config.workload import Data
from sweeper.data import hub
from sweeper.data.containers import STREAMS, Container, identify, read_records
from sweeper.data.forms import Forms
from sweeper.data.passages import Passage, read_passages
from sweeper.data.rows import Chat, Completion, Tally, recognise
from sweeper.data.sampling import Sample, sample
from sweeper.data.shards import open_shard
from sweeper.data.sources import Place, locate
from sweeper.data.synthetic import read_lengths
from sweeper.errors import BadInput


@dataclass
class Source:
    """Data that has been read and found sound."""

    name: str
    container: str
    form: str
    rows: Sample[Any]  # of rows, lengths, passages or shards
    dropped: int = 0  # before sampling
    notes: list[str] = field(default_factory=list)

    @property
    def needs_tokenizer(self) -> bool:
        return any(isinstance(row, Completion | Chat | Passage) for row in self.rows.shuffled + self.rows.longest)


def read(data: Data, seed: int) -> Source:
    if bool(data.path) == bool(data.lengths):
        raise BadInput("Set exactly one of data.path and data.lengths.")
    name = data.path or data.lengths or ""
    if data.path and name.startswith(hub.HUB):
        source = _read_hub(name, data, seed)
    elif data.subset or data.split != Data.split:
        raise BadInput(f"data.subset and data.split are for data=hub:ORG/NAME. Of {name}, name the files you want.")
    elif data.path:
        source = _read_files(name, data, seed)
    else:
        lengths = (length for path in locate(name) for length in read_lengths(path))
        source = Source(name, "list of lengths", "synthetic ids", sample(lengths, seed))
    if not source.rows.total:
        raise BadInput(f"The data file {name} is empty.")
    return source


def _read_hub(name: str, data: Data, seed: int) -> Source:
    last = 0

    def records() -> Iterable[tuple[Place, Any]]:
        nonlocal last
        for place, record in hub.read_hub(name, data.subset, data.split):
            last = place.number
            yield place, record

    source = _read_rows(name, "Hub data set", records(), Forms(data.columns), seed)
    if last == hub.MAX_ROWS:
        source.notes.append(f"Only the first {hub.MAX_ROWS:,} rows of {name} were read: longer ones may follow.")
    return source


def _read_files(name: str, data: Data, seed: int) -> Source:
    forms = Forms(data.columns)
    files = {path: identify(path, forms) for path in locate(name)}
    (first, container), *others = files.items()
    for path, other in others:
        if other is not container and (other in STREAMS or container in STREAMS):
            raise BadInput(
                f"{name} mixes {container} ({first.name}) with {other} ({path.name}). "
                f"Choose one kind with a pattern, such as {first.parent / ('*' + first.suffix)}."
            )
    described = " and ".join(dict.fromkeys(files.values())) + (f", {len(files):,} files" if others else "")
    if container not in STREAMS:
        records = (record for path in files for record in read_records(path, files[path], forms))
        return _read_rows(name, described, records, forms, seed)
    if data.columns:
        raise BadInput(f"data.columns is set, but {name} was read as {container}, which has no columns.")
    if container is Container.text:
        return Source(name, described, "running text", sample(read_passages(list(files)), seed))
    shards = [shard for shard in map(open_shard, files) if shard.tokens]
    form = " and ".join(dict.fromkeys(shard.form for shard in shards))
    return Source(name, described, form, Sample(shards, [], len(shards)))


def _read_rows(name: str, container: str, records: Iterable[tuple[Place, Any]], forms: Forms, seed: int) -> Source:
    tally = Tally()
    rows = sample(recognise(records, forms, tally), seed)
    total = rows.total + tally.unanswered
    if tally.unanswered and not rows.total:
        raise BadInput(f"No row of {name} has an answer to learn from: each is empty, null or not an assistant's.")
    notes = []
    if tally.unanswered:
        notes.append(
            f"{tally.unanswered:,} of {total:,} rows were dropped: they have no answer to learn from. "
            f"The first is {tally.first_unanswered}."
        )
    if tally.roles_inferred:
        notes.append(f"{tally.roles_inferred:,} of {total:,} rows lack a role, which was inferred from the turns.")
    return Source(name, container, " and ".join(tally.forms), rows, tally.unanswered, notes)
