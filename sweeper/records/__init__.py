"""Typed records, and the folder that holds them: all that the driver and the workers share."""

from .choice import Choice, Condition, Move, Prepared, group_of
from .examples import IGNORED, Example, Item, Steps, fingerprint
from .folder import CellFolder, Folder
from .manifest import FORMAT, REPEAT, Cell, Cluster, Job, Manifest, PrepareRequest, Request, Role, SearchSpace, Study
from .report import CellReport, Diagnosis, Errors, Estimate, Report, SearchStep, Seconds, Winner, WorkloadReport
from .results import FAILED, INTERRUPTED, UNFINISHED, Distances, Fingerprints, Memory, Result, Speed, Status, Update
from .sketches import BUCKETS, Sketches, Vector
