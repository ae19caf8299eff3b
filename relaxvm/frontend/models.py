"""Picks the importer for a model, and identifies the model for the cache. onnx and PyTorch are slow to import."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from relaxvm import plugins
from relaxvm.frontend.pytorch.program import as_program, require_pytorch
from relaxvm.frontend.registry import USER_OPERATORS
from relaxvm.ir.module import Module


def import_any(model: Any, *options: Any) -> Module:
    """The options are those of the ONNX importer."""
    from relaxvm.frontend.onnx.importer import import_model

    if (program := as_program(model)) is None:
        return import_model(model, *options)
    require_pytorch()
    from relaxvm.frontend.pytorch.importer import import_program

    return import_program(program, lambda translated: import_model(translated, *options))


def identity_of(model: Any, imported: Callable[[], Module]) -> object:
    """Where the model alone does not decide what is imported, that is hashed instead."""
    from relaxvm.frontend.onnx.fingerprint import fingerprint

    plugins.load_operators()
    if (program := as_program(model)) is None:
        return fingerprint(model) or _hash(imported())
    return (not USER_OPERATORS and program.fingerprint()) or _hash(imported())


def _hash(module: Module) -> str:
    main = module.functions["main"]
    described = (
        str(module),
        main.result_names,
        main.result_labels,
        [node.attrs.get("spec") for node in main.body.walk()],
    )
    digest = hashlib.sha256(repr(described).encode(errors="backslashreplace"))
    for constant in main.body.captures():
        digest.update(np.asarray(constant.data).tobytes())
    return digest.hexdigest()
