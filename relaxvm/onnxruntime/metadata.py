"""What a model declares about itself, in ONNX Runtime's notation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Interface(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    unranked: list[str]  # the inputs that do not say their ranks
