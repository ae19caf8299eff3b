"""Architectures from `transformers` with seeded weights, at the dimensions of their small published models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers


class Architecture(NamedTuple):
    model: str
    config: dict[str, Any]
    draw: Callable[..., dict[str, torch.Tensor]]
    sizes: list[tuple[int, ...]]


def _tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -3:] = 0
    return {"input_ids": torch.randint(5, 1000, (batch, length)), "attention_mask": mask}


def _text(model: str, **config: Any) -> Architecture:
    return Architecture(model, config, _tokens, [(1, 128), (2, 40), (4, 17)])


def _vision(model: str, sizes: list[tuple[int, ...]], **config: Any) -> Architecture:
    return Architecture(model, config, lambda n, h, w: {"pixel_values": torch.randn(n, 3, h, w)}, sizes)


def _layers(count: int, width: int, heads: int, inner: int) -> dict[str, int]:
    return {"num_hidden_layers": count, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}


_IMAGES = [(1, 224, 224), (2, 160, 192), (3, 96, 128)]
ARCHITECTURES = {
    "bert": _text("BertModel", **_layers(6, 384, 12, 1536)),
    "distilbert": _text("DistilBertModel"),
    "gpt2": _text("GPT2Model", n_layer=6, use_cache=False),
    "llama": _text("LlamaModel", **_layers(6, 576, 9, 1536), num_key_value_heads=3, use_cache=False),
    "t5": _text("T5EncoderModel"),
    "resnet": _vision("ResNetModel", _IMAGES, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
    "mobilenetv2": _vision("MobileNetV2Model", _IMAGES),
    "convnext": _vision("ConvNextModel", _IMAGES, depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320]),
    "segformer": _vision("SegformerModel", _IMAGES),
    "vit": _vision("ViTModel", [(n, 224, 224) for n in (1, 2, 3)], **_layers(12, 192, 3, 768)),
    "whisper": Architecture(
        "WhisperModel", {}, lambda n: {"input_features": torch.randn(n, 80, 3000)}, [(1,), (2,), (3,)]
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2Model",
        _layers(2, 768, 12, 3072),
        lambda n, length: {"input_values": torch.randn(n, length)},
        [(1, 16000), (2, 12000), (3, 8000)],
    ),
}


def build(name: str) -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    """The model, and its inputs at each size. Of Whisper it is the encoder."""
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    kind = getattr(transformers, architecture.model)
    model = kind(kind.config_class(**architecture.config))
    model = model.encoder if name == "whisper" else model
    inputs = [architecture.draw(*size) for size in architecture.sizes]
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    if norms:  # without real statistics, activations fade to denormals
        for layer in norms:
            layer.momentum = 1.0
        with torch.no_grad():
            model.train()(**inputs[1])
    return model.eval(), inputs
