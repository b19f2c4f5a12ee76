"""What the tests of whole training scripts ask of a checked target."""

from collections import Counter

# Keys of a target that spare it the run under Dynamo.
WITHOUT_DYNAMO = {"rules": {"graph-break": "off", "recompile": "off"}}


def assert_clean(checked):
    """The run reached the script's end, and nothing is called a fault."""
    assert checked.complete, (checked.target, checked.diagnostics)
    faults = [found for found in checked.problems if found["rule"] != "graph-break"]
    assert [(f["rule"], f["file"], f["line"], f["message"]) for f in faults] == [], checked.target


def traffic(checked):
    """Rank 0's collectives, as {"forward tp all_reduce": 4}."""
    counts = Counter()
    for row in checked.collectives:
        counts[f"{row['phase']} {row['axis']} {row['kind']}"] += row["count"]
    return dict(counts)


def calls_in_step(checked):
    """Those of them that belong to the step, as {"forward all_reduce": 4}."""
    calls = Counter()
    for row in checked.collectives:
        if row["phase"] != "setup" and not row["after_loop"]:
            calls[f"{row['phase']} {row['kind']}"] += row["count"]
    return calls
