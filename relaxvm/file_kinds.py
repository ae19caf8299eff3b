"""Recognizes the files that people give in place of the one that was asked for."""

from __future__ import annotations

import re

from relaxvm.errors import Error

HEAD_SIZE = 128  # bytes, which are enough to tell

_LFS_POINTER = rb"version https://git-lfs\."
_KINDS = {
    _LFS_POINTER: "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "a web page; download the raw file instead",
    rb"PK\x03\x04.{26}[^\0]*(\.pkl|\.format_version|/data/|/models/)": (
        "a PyTorch file; export the model with torch.onnx.export, or with torch.export.save to a .pt2 file"
    ),
    rb"PK\x03\x04.{26}metadata\.json": "a Keras file; export the model with model.export(path, format='onnx')",
    rb"PK\x03\x04.{26}[^\0]*\.npy": "an .npz file of arrays, which goes with --inputs",
    rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0": "a compressed archive; unpack it first",
    rb"\x80[\x02-\x05][\x8a\x95c}(\]]": "a Python pickle; export the model to ONNX from its own framework",
    rb"\x89HDF\r\n": "an HDF5 file, as Keras writes; export the model with model.export(path, format='onnx')",
    rb".{4}TFL3": "a TensorFlow Lite model; convert it to ONNX with tf2onnx",
    rb".{4}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"\x89RVM\r\n\x1a\n": "a relaxvm executable; open it with relaxvm.load",
    rb"GGUF": "a GGUF file; use an ONNX export of the model",
    rb'.{4}\0{4}\{\s*"': "a safetensors file, which has weights but no graph; use an ONNX export of the model",
    rb"\s*<\s*ir_version": "in ONNX's text syntax; read it with onnx.parser.parse_model",
}


def refuse_known(head: bytes, name: str, wanted: str) -> None:
    """Raises if the file is of a known other kind. Call it only after parsing fails: a valid file may match too."""
    if not head:
        raise Error(f"{name} is not {wanted}: it is empty")
    for pattern, kind in _KINDS.items():
        if re.match(pattern, head[:HEAD_SIZE], re.DOTALL):
            raise Error(f"{name} is not {wanted}: it is {kind}")


def is_lfs_pointer(head: bytes) -> bool:
    return re.match(_LFS_POINTER, head) is not None
