"""Turn counts into a modelled overhead, and say where that comes from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kofferdam.rewriter.abi import GATEKEEPER
from kofferdam.validation.bench.counting import Counts, Function

# Prices in cycles. Those of a PKRS write and an address-space switch are the BULKHEAD paper's.
PRICES = {"instructions": 1, "pkrs_writes": 185, "address_space_switches": 300, "faults": 1000}
ASSUMPTIONS = (
    "This is a model, and no measurement of time: counts from an emulator, at fixed prices.",
    "An instruction costs 1 cycle, a PKRS write 185, an address-space switch 300, a fault 1,000.",
    "Caches, TLBs, branch prediction and devices cost nothing, and an interrupt only its code.",
    "A repeated string instruction counts once for each element.",
    "There is one CPU. User space counts too, and so do both ends of a connection.",
)
GATE = "__kofferdam_"
ENTRY_GATE = "__kofferdam_entry_"
ROWS_SHOWN = 10


def cycles(totals: Mapping[str, float]) -> float:
    return sum(price * totals[name] for name, price in PRICES.items())


def per_operation(counts: Counts, operations: int) -> dict[str, float]:
    totals = {name: round(counts.totals[name] / operations, 2) for name in PRICES}
    return totals | {"cycles": round(cycles(totals), 1)}


def _cause(function: Function) -> str:
    if function.owner == GATEKEEPER:
        return "monitor"
    return "gates" if function.name.startswith(GATE) else "other_code"


def _largest(amounts: Counter[Function], operations: int, key: str) -> Iterator[dict[str, Any]]:
    for function, amount in amounts.most_common(ROWS_SHOWN):
        if (value := round(amount / operations, 1)) > 0:
            yield {"module": function.owner, "function": function.name, key: value}


def profile(stock: Counts, retrofit: Counts, operations: int) -> dict[str, Any]:
    """Break down one operation's added cycles. The causes sum to all that the retrofit adds."""
    added = retrofit.instructions.copy()
    added.subtract(stock.instructions)
    causes = dict.fromkeys(("gates", "monitor", "other_code"), 0)
    for function, instructions in added.items():
        causes[_cause(function)] += instructions
    for name in list(PRICES)[1:]:
        causes[name] = PRICES[name] * (retrofit.totals[name] - stock.totals[name])
    entries = Counter(
        {
            Function(gate.owner, gate.name.removeprefix(ENTRY_GATE)): calls
            for gate, calls in retrofit.calls.items()
            if gate.name.startswith(ENTRY_GATE)
        }
    )
    return {
        "added_cycles": {name: round(value / operations, 1) for name, value in causes.items()},
        "functions": list(_largest(added, operations, "added_instructions")),
        "entries": list(_largest(entries, operations, "calls")),
    }


def own_instructions(row: Mapping[str, Any]) -> float:
    """The instructions of the gates and the monitor, which vary less than the total added."""
    return float(sum(row["profile"]["added_cycles"][cause] for cause in ("gates", "monitor")))


def modules_run(counts: Counts, operations: int, isolated: Collection[str]) -> list[str]:
    """The isolated modules that an operation spends at least an instruction in."""
    spent: Counter[str] = Counter()
    for function, instructions in counts.instructions.items():
        spent[function.owner] += instructions
    return sorted(name for name in isolated if spent[name] >= operations)
