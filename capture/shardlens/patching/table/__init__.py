"""Every patch that the worker makes, by the feature that needs it. A file for each folder.

`shardlens doctor` and `tests/capture/patching` resolve the whole table.
"""

from __future__ import annotations

from shardlens.patching.features import Target
from shardlens.patching.table import (
    cluster,
    cuda,
    guard,
    jobs,
    libraries,
    record,
    script,
    validate,
    worker,
)

FEATURES = [
    feature
    for part in (guard, cuda, cluster, script, libraries, record, jobs, validate, worker)
    for feature in part.FEATURES
]

TARGETS: dict[str, list[Target]] = {}
"""By name. Several features may need one target."""
for _feature in FEATURES:
    for _target in _feature.each_target():
        TARGETS.setdefault(_target.name, []).append(_target)
