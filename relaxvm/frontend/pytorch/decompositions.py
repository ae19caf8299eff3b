"""Operators that PyTorch's translation to ONNX lacks, or translates without one of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

_BATCH_NORMS = aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional


def _arguments(node: Any) -> dict[str, Any]:
    schema = getattr(node.target, "_schema", None)
    return dict(zip((item.name for item in schema.arguments), node.args, strict=False)) | node.kwargs if schema else {}


def dropped_argument(node: Any) -> str | None:
    """One that the translation would ignore, or give another meaning."""
    given, name = _arguments(node), str(node.target)
    is_antialiased = "upsample" in name and "_aa" in name
    ignored = {
        "training": "batch_norm" in name and given.get("running_mean") is not None,
        "divisor_override": "avg_pool" in name,
        "label_smoothing": "cross_entropy" in name,
        "reduce": "scatter_reduce" in name and given.get("reduce") == "mean",
        "align_corners": is_antialiased,
        "scale_factors": (is_antialiased or "upsample_nearest" in name) and not _are_whole(given.get("scale_factors")),
        **{key: is_antialiased and not _are_whole([given.get(key)]) for key in ("scales_h", "scales_w")},
    }
    return next((key for key, is_ignored in ignored.items() if is_ignored and given.get(key)), None)


def _are_whole(scales: Any) -> bool:
    return all(scale is None or (isinstance(scale, int | float) and scale % 1 == 0) for scale in scales or ())


def _over_all_axes(operator: Any) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = (), keepdim: bool = False) -> Any:
        return NotImplemented if dim or not x.ndim else operator(x, list(range(x.ndim)), keepdim)

    return reduce


def _adaptive_max_pool(x: Any, sizes: Any) -> Any:
    if list(sizes) == [1, 1]:
        return tuple(part.unsqueeze(-1) for part in x.flatten(-2).max(-1, keepdim=True))
    if any(size % count for size, count in zip(x.shape[-2:], sizes, strict=True)):
        return NotImplemented
    return aten.max_pool2d_with_indices(
        x, [int(size // count) for size, count in zip(x.shape[-2:], sizes, strict=True)]
    )


def _distances(a: Any, b: Any, p: float, *_: Any) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


_MISSING: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _over_all_axes(aten.amax.default),
    aten.amin.default: _over_all_axes(aten.amin.default),
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.sort.stable: lambda x, *, stable, dim=-1, descending=False: x.sort(dim, descending),  # ours always is
    aten._cdist_forward.default: _distances,
    aten.fmax.default: lambda a, b: torch.where((a > b) | b.isnan(), a, b),
    aten.fmin.default: lambda a, b: torch.where((a < b) | b.isnan(), a, b),
    aten.masked_select.default: lambda x, mask: torch.Tensor.__getitem__(*torch.broadcast_tensors(x, mask)),
}


def decomposed(exported: Any, nodes: Iterable[Any]) -> Any:
    """The same program, if it has none of them: another tracing takes seconds."""
    table = {}
    for node in nodes:
        is_reduced_whole = node.target in (aten.amax.default, aten.amin.default) and not _arguments(node).get("dim")
        if is_reduced_whole or (node.target in _MISSING and node.target not in (aten.amax.default, aten.amin.default)):
            table[node.target] = _MISSING[node.target]
        elif dropped_argument(node):
            usual = torch.export.default_decompositions()
            table |= get_decompositions([*_BATCH_NORMS, node.target])
            table |= {node.target: usual[node.target]} if node.target in usual else {}
    return exported.run_decompositions(table) if table else exported
