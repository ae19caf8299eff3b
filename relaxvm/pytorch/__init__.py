"""`torch.compile(model, backend="relaxvm")`, which finds `backend` through an entry point."""

from relaxvm.frontend.pytorch.program import require_pytorch as _require_pytorch

_require_pytorch()

from relaxvm.pytorch.graphs import backend, profile  # noqa: E402

__all__ = ["backend", "profile"]
