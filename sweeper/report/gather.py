"""Load a study's results, and each cell's distances from the reference."""

from contextlib import suppress
from functools import cache

from sweeper.judge.distances import measure
from sweeper.judge.results import StudyResults
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Study
from sweeper.records.results import Distances
from sweeper.records.sketches import Sketches


def gather(folder: Folder, study: Study) -> StudyResults:
    """Read a study's results. Distances are cached in distances.json, so judging again reads no sketches."""
    by_cell = {cell.id: result for cell in study.cells if (result := folder.cell(cell.id).read_result())}
    results = StudyResults(study, by_cell, {})
    reference = study.find("reference")
    if not reference or not (truth := results.result(reference).fingerprints):
        return results

    ref_folder, read_once = folder.cell(reference.id), cache(Sketches.read)
    for cell_id, result in by_cell.items():
        own, own_folder = result.fingerprints, folder.cell(cell_id)
        if cell_id == reference.id or not own or (own.weights, own.examples) != (truth.weights, truth.examples):
            continue
        between = [own.gradients, truth.gradients]
        cached = files.read_if_there(own_folder.distances, Distances)
        if not cached or cached.between != between:
            cached = measure(Sketches.read(own_folder.sketches), read_once(ref_folder.sketches), between)
            cached.later = measure(Sketches.read(own_folder.later_sketches), read_once(ref_folder.later_sketches), [])
            for step in (cached, cached.later):
                step.noise = [by_cell[reference.id].noise.get(name, 0) for name in step.names]
            with suppress(OSError):  # a read-only folder can still be judged
                files.write(own_folder.distances, cached)
        results.distances[cell_id] = cached
    return results
