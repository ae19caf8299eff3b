from __future__ import annotations

from relaxvm.contrib_byoc import products
from relaxvm.partition.backend import Backend, Found


def _check(found: Found) -> str | None:
    if products.CONV in found and found.result.rank > 5:
        return "oneDNN convolves over at most three axes"
    if products.activation(found) == "clip" and not products.bounds(found)[0] <= products.bounds(found)[1]:
        return "its bounds are not in order"
    return None


BACKEND = Backend(
    device="cpu",
    rules=[products.rule(product, ["float32"], _check) for product in (products.CONV, products.MATMUL)],
    compile=lambda matches: products.describe(*matches),
)
