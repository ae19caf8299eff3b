"""The ONNX importer. Each family of operators registers itself as it is imported."""

from relaxvm.frontend import (  # noqa: F401
    algebra,
    blocks,
    casts,
    control,
    elementwise,
    features,
    indexing,
    linear,
    normalization,
    optimizers,
    pooling,
    quantized,
    random,
    recurrent,
    reduction,
    resize,
    sampling,
    scatters,
    selection,
    sequences,
    shapes,
    signals,
)
from relaxvm.frontend.importer import import_model

__all__ = ["import_model"]
