"""jaxdata's ratios, worked out from the turns in the results."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.compare.workloads import FASTEST_PEER, WORKLOADS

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


def verdicts(workloads: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One for each target and each JAX, where both sides were measured."""
    for workload, result in workloads.items():
        rows = measured(result)
        for name, row in measured(result, "ours").items():
            entry = {"workload": workload, "loader": name}
            for target in WORKLOADS[workload].targets:
                other = fastest_peer(result) if target.against == FASTEST_PEER else target.against
                if other in rows:
                    each = ratios(row, rows[other])
                    ratio = statistics.median(each)
                    yield entry | {
                        **{"measure": "rate", "against": other, "ratio": ratio},
                        **{"lowest": min(each), "highest": max(each)},
                        **{"target": target.times, "beyond": target.beyond},
                        "met": ratio >= target.times,
                    }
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
