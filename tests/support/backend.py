"""Validation in tests. All of them share one build of the backend, which outlasts the test run."""

import os
from pathlib import Path

from support.program import REPOSITORY, check_targets

LIBRARIES = REPOSITORY / "build" / "backend"
# These find some of the same faults without numbers.
RULES_OF_CHECK = {
    "lost-write",
    "partial-escape",
    "replica-divergence",
    "shard-as-whole",
    "wrong-gradient",
}


def share_backend():
    """Links the private cache of this pytest worker to the shared build."""
    link = Path(os.environ["XDG_CACHE_HOME"], "shardlens", "backend")
    if not link.is_symlink():
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.symlink_to(LIBRARIES)


def validate_targets(folder, targets, *arguments, **options):
    """`check_targets` for `shardlens validate`."""
    share_backend()
    return check_targets(folder, targets, *arguments, command="validate", **options)


def verdict_of(checked):
    return checked.target["validation"]["verdict"]


def assert_passed(checked):
    assert verdict_of(checked) == "passed", (checked.target["validation"], checked.diagnostics)
    assert checked.complete and not checked.diagnostics


def assert_diverges(checked, lines):
    assert verdict_of(checked) == "failed", checked.target["validation"]
    (found,) = [each for each in checked.diagnostics if each["rule"] not in RULES_OF_CHECK]
    assert found["rule"] == "wrong-result" and found["line"] in lines, found
