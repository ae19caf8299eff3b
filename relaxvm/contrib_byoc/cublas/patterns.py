from __future__ import annotations

from relaxvm.contrib_byoc import products
from relaxvm.partition.backend import Backend, Found

_UNFUSED = {"gelu": "cuBLASLt's GELU is the tanh approximation", "clip": "cuBLASLt does not fuse clip"}


def _check(found: Found) -> str | None:
    if products.RESIDUAL in found:
        return "only a bias is added inside cuBLASLt"
    return _UNFUSED.get(products.activation(found) or "")


BACKEND = Backend(
    device="cuda",
    rules=[products.rule(products.MATMUL, ["float16", "float32"], _check)],
    compile=lambda matches: products.describe(*matches),
)
