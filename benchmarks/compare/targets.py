"""jaxdata's ratios, worked out from the turns in the results."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.compare.workloads import BASELINE, FASTEST_PEER, WORKLOADS, Target

Row = dict[str, Any]


def median(row: Row, key: str = "rate") -> float:
    return statistics.median(row["turns"][key])


def measured(result: dict[str, Any], *roles: str) -> dict[str, Row]:
    """The rows of a workload that did not fail, with one of these roles if any are given."""
    rows = result["loaders"].items()
    return {k: row for k, row in rows if "error" not in row and (row["role"] in roles or not roles)}


def fastest_peer(result: dict[str, Any]) -> str | None:
    peers = measured(result, "peer")
    return max(peers, key=lambda name: median(peers[name]), default=None)


def ratios(row: Row, other: Row) -> list[float]:
    """One for each round."""
    return [a / b for a, b in zip(row["turns"]["rate"], other["turns"]["rate"], strict=True)]


def _rate(rows: dict[str, Row], name: str, target: Target) -> dict[str, Any]:
    each = ratios(rows[name], rows[target.against])
    ratio = statistics.median(each)
    return {
        **{"measure": "rate", "against": target.against, "ratio": ratio},
        **{"lowest": min(each), "highest": max(each)},
        **{"target": target.times, "beyond": target.beyond, "met": ratio >= target.times},
    }


def verdicts(workloads: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One for each target, each JAX and each baseline, where both sides were measured."""
    for workload, result in workloads.items():
        rows = measured(result)
        for old in measured(result, "baseline"):
            if (name := old.replace(BASELINE, "jaxdata")) in rows:
                yield {"workload": workload, "loader": name} | _rate(rows, name, Target(old, 1))
        for name, row in measured(result, "ours").items():
            entry = {"workload": workload, "loader": name}
            for target in WORKLOADS[workload].targets:
                other = fastest_peer(result) if target.against == FASTEST_PEER else target.against
                if other in rows:
                    yield entry | _rate(rows, name, dataclasses.replace(target, against=other))
            forms = [k for k in measured(result, "peer") if k.startswith("tf.data")]
            if forms and result["consumer"] == "idle":
                other = min(forms, key=lambda k: rows[k]["peak_mb"])
                ratio = row["peak_mb"] / rows[other]["peak_mb"]
                yield entry | {
                    "measure": "memory",
                    "against": other,
                    "ratio": ratio,
                    "met": ratio < 1,
                }
