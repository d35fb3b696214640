"""Short names for cells."""

from sweeper.records.manifest import Cell, Study


def labels(study: Study) -> dict[str, str]:
    """Each cell is named by those of its settings in which the study's cells differ."""
    timed = [cell.choice.overrides for cell in study.cells if cell.competes]
    shared = set.intersection(*map(set, timed)) if timed else set()

    def label(cell: Cell) -> str:
        if cell.roles in (["reference"], ["yardstick"], ["rematch"]):
            return cell.roles[0]
        if "control" in cell.roles:
            return f"control: {cell.choice.name}"
        words = " ".join(word for word in cell.choice.overrides if word not in shared)
        words = words or f"precision={cell.choice.options['precision']}"
        if not cell.competes:
            return f"{cell.roles[0]}: {words}"
        return f"{cell.choice.name}: {words}" if cell.choice.name else words

    return {cell.id: label(cell) for cell in study.cells}


def labels_across(studies: list[Study]) -> dict[str, str]:
    """With the settings in which a cell's workload differs from the others in front."""
    shared = set.intersection(*(set(study.request.overrides) for study in studies))
    names: dict[str, str] = {}
    for study in studies:
        own = " ".join(word for word in study.request.overrides if word not in shared)
        names |= {cell_id: f"{own}: {label}" if own else label for cell_id, label in labels(study).items()}
    return names
