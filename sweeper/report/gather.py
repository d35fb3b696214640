"""Joining each cell with its reference."""

from contextlib import suppress
from functools import cache

from sweeper.judge import distances
from sweeper.judge.evidence import Evidence
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Study
from sweeper.records.results import Distances
from sweeper.records.sketches import Sketches


def gather(folder: Folder, study: Study) -> Evidence:
    """Distances are computed once and kept, so judging again reads no sketches."""
    results = {cell.id: result for cell in study.cells if (result := folder.cell(cell.id).read_result())}
    evidence = Evidence(study, results, {})
    reference = study.find("reference")
    if not reference or not (truth := evidence.result(reference).fingerprints):
        return evidence

    home, read_once = folder.cell(reference.id), cache(Sketches.read)
    for cell_id, result in results.items():
        own, place = result.fingerprints, folder.cell(cell_id)
        if cell_id == reference.id or not own or (own.weights, own.examples) != (truth.weights, truth.examples):
            continue
        between = [own.gradients, truth.gradients]
        kept = files.read_if_there(place.distances, Distances)
        if not kept or kept.between != between:
            kept = distances.measure(Sketches.read(place.sketches), read_once(home.sketches), between)
            kept.later = distances.measure(Sketches.read(place.later_sketches), read_once(home.later_sketches), [])
            for step in (kept, kept.later):
                step.noise = [results[reference.id].noise.get(name, 0) for name in step.names]
            with suppress(OSError):  # someone else's folder can still be read
                files.write(place.distances, kept)
        evidence.distances[cell_id] = kept
    return evidence
