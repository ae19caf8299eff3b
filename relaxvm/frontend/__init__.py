"""The ONNX importer."""

from relaxvm.frontend import control, elementwise, indexing, linear, normalization, quantized, reduction, resize, shapes
from relaxvm.frontend.importer import import_model

__all__ = [
    "control",
    "elementwise",
    "import_model",
    "indexing",
    "linear",
    "normalization",
    "quantized",
    "reduction",
    "resize",
    "shapes",
]
