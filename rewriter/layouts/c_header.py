"""Generate layouts.h, which gives the monitor the tables' layouts. Run this to print it."""

from __future__ import annotations

from collections.abc import Iterator

from kofferdam.rewriter.layouts import code, common, copy, policy, sgt
from kofferdam.rewriter.layouts.layout import Layout
from kofferdam.sgt.rules import Response

CONSTANTS = {
    "SGT_MAGIC": sgt.MAGIC,
    "IN_INIT": sgt.IN_INIT,
    "NO_SITE": sgt.NO_SITE,
    "COUNT_BITS": sgt.COUNT_BITS,
    **{f"STEP_{step.name}": step for step in sgt.Step},
    "POLICY_MAGIC": policy.MAGIC,
    "POLICY_FORMAT": policy.FORMAT,
    "ANY_CACHE": policy.ANY_CACHE,
    **{f"TEST_{kind.name}": kind for kind in policy.TestKind},
    **{f"SPANS_{kind}": number for number, kind in enumerate(code.SPAN_KINDS)},
    "BY_BREAKPOINT": copy.BY_BREAKPOINT,
    "LINK_BITS": copy.LINK_BITS,
    **{f"ANCHOR_{kind.name}": kind for kind in copy.AnchorKind},
    **{f"LINK_{kind.name}": kind for kind in copy.LinkKind},
}
# abi.h defines these, because kofferdam-ctl is built without generated headers.
IN_ABI_H = common.SIZES | {response.name: response for response in Response}


def _lines() -> Iterator[str]:
    yield from ("#pragma once", '#include "abi.h"', '#include "kernel.h"')
    for name, value in CONSTANTS.items():
        yield f"#define KD_{name} {value:#x}"
    for name, value in IN_ABI_H.items():
        yield f'_Static_assert(KD_{name} == {value:d}, "abi.h and Python disagree");'
    values = (
        value for module in (common, sgt, policy, code, copy) for value in vars(module).values()
    )
    for layout in dict.fromkeys(value for value in values if isinstance(value, Layout)):
        yield from layout.declaration()
    for table, arrays in (("SGT", sgt.ARRAYS), ("POLICY", policy.ARRAYS)):
        rows = "".join(f" \\\n\tX({row}, {name})" for name, row in arrays.items())
        yield f"#define KD_{table}_ARRAYS(X){rows}"
        yield f"#define KD_{table}_ARRAY_COUNT {len(arrays)}"


def layouts_header() -> str:
    return "".join(f"{line}\n" for line in _lines())


if __name__ == "__main__":
    print(layouts_header(), end="")
