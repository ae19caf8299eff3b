"""`relaxvm.quantize`."""

from __future__ import annotations

import random
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import onnx

from relaxvm import files
from relaxvm.errors import Error, QuantizationWarning, reporting_out_of_memory
from relaxvm.frontend.onnx.importer import import_model
from relaxvm.quantizer import datasets
from relaxvm.quantizer.accuracy import Comparison, Progress, accuracy
from relaxvm.quantizer.datasets import Runner, Sample
from relaxvm.quantizer.graph import Graph, Layer, prepared
from relaxvm.quantizer.qdq import Writer, quantized_reads
from relaxvm.quantizer.ranges import METHODS, Histogram, QuantParams
from relaxvm.quantizer.weights_only import quantize_weights

DEFAULT_METHOD = "percentile"
# The calibration data can be read only once, so at most this much of it is kept for checking the result.
_KEPT_SAMPLES = 16
_KEPT_BYTES = 32 << 20


@reporting_out_of_memory("quantizing")
@files.tracking_inputs()
def quantize(
    model: Any,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    *,
    weights: str | None = None,
    method: str = DEFAULT_METHOD,
    keep_float: Sequence[str] = (),
    keep_sensitive: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> onnx.ModelProto:
    """Quantizes a float32 ONNX model (a path, bytes or an `onnx.ModelProto`) to 8 bits, in the standard QDQ form.

    `calibration` yields dicts from the inputs' names to arrays, and is read once. `method` is "minmax", "percentile"
    or "kl". The layers named in `keep_float` stay in float, and so do the `keep_sensitive` others that alone do the
    outputs most harm. `progress(what, samples)` is called after each sample. It warns if the outputs collapse.

    With `weights="int4"` or `"int8"`, only matrices of weights are quantized, in blocks, and it needs no calibration.
    """
    names = [keep_float] if isinstance(keep_float, str) else keep_float
    if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
        raise Error(f"keep_float must be a list of layers' names, not {keep_float!r}")
    report = progress or (lambda *_: None)
    if weights is not None:
        if calibration is not None or method != DEFAULT_METHOD or keep_sensitive:
            raise Error("weights= leaves activations in float, so calibration, method and keep_sensitive do not apply")
        import_model(model, {})  # so that an invalid model is explained in the importer's words
        return quantize_weights(model, weights, names, report)
    if calibration is None:
        raise Error("quantizing needs calibration data, or else weights='int4' or 'int8' for the weights alone")
    if not isinstance(method, str) or method not in METHODS:
        raise Error(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    if isinstance(keep_sensitive, bool) or not isinstance(keep_sensitive, Integral) or keep_sensitive < 0:
        raise Error(f"keep_sensitive must be a number of layers, not {keep_sensitive!r}")
    stream = datasets.iterate(calibration, "calibration")
    import_model(model, {})
    graph = prepared(model)
    layers = _chosen_layers(graph, names)
    histograms, kept = _calibrate(graph, layers, stream, threads, report)
    choose_range = METHODS[method]
    writer = Writer(graph, {name: QuantParams.for_range(*choose_range(item)) for name, item in histograms.items()})
    if keep_sensitive:
        ratios = _snr_by_quantized_layer(writer, layers, kept, threads, report)
        most_sensitive = sorted(range(len(layers)), key=lambda number: ratios[number])[:keep_sensitive]
        layers = [layer for number, layer in enumerate(layers) if number not in most_sensitive]
    quantized = writer.quantized(layers)
    accuracy(graph.with_outputs([]), quantized, kept, threads=threads, progress=progress)
    return quantized


def _chosen_layers(graph: Graph, names: Collection[str]) -> list[Layer]:
    layers = graph.layers()
    if not layers:
        raise Error("there is nothing to quantize: the model has no Conv, Gemm or MatMul with constant float32 weights")
    if unknown := set(names) - {layer.name for layer in layers}:
        some = ", ".join(repr(layer.name) for layer in layers[:3])
        raise Error(f"cannot keep {min(unknown)!r} in float: there is no such layer; they have names like {some}")
    return [layer for layer in layers if layer.name not in names]


def _calibrate(
    graph: Graph, layers: Sequence[Layer], stream: Iterator[Any], threads: int | None, report: Progress
) -> tuple[dict[str, Histogram], list[Sample]]:
    """A histogram of each tensor to be quantized, and a random few of the samples."""
    wanted = {name for _, name in quantized_reads(graph, layers)}
    histograms = {name: Histogram() for node in graph.model.graph.node for name in node.input if name in wanted}
    run = Runner(graph.with_outputs(histograms), threads)
    kept: list[Sample] = []
    rng = random.Random(0)
    extremes: dict[str, set[float]] = {}  # for each input, up to two distinct values: enough to tell if it is constant
    for number, sample in enumerate(datasets.checked(stream, run.inputs, "calibration")):
        tensors = run(sample)
        for name, histogram in histograms.items():
            if not np.isfinite(tensors[name]).all():
                raise Error(f"{sample.label}: the tensor '{name}' holds NaN or infinity")
            histogram.add(tensors[name])
        for name, array in sample.inputs.items():
            values = extremes.get(name, set())
            if array.size:
                values |= {array.min(), array.max()}
            extremes[name] = set(sorted(values)[:2])
        _reservoir_sample(kept, sample, number, rng)
        report("calibrating", number + 1)
    _warn_if_constant(extremes, histograms)
    return histograms, kept


def _reservoir_sample(kept: list[Sample], sample: Sample, number: int, rng: random.Random) -> None:
    size = sum(array.nbytes for array in sample.inputs.values())
    capacity = min(max(_KEPT_BYTES // size, 1), _KEPT_SAMPLES)
    slot = len(kept) if len(kept) < capacity else rng.randrange(number + 1)
    if slot >= capacity:
        return
    # The caller's iterator may reuse its arrays.
    copy = Sample(sample.label, {name: array.copy() for name, array in sample.inputs.items()})
    if slot == len(kept):
        kept.append(copy)
    else:
        kept[slot] = copy


def _warn_if_constant(extremes: Mapping[str, set[float]], histograms: Mapping[str, Histogram]) -> None:
    """It warns only if all the inputs are constant, since one constant input among others may be a mask."""
    all_zero = [name for name, histogram in histograms.items() if histogram.low == histogram.high]
    if all(len(values) <= 1 for values in extremes.values()):
        name, values = next(item for item in extremes.items() if item[1])
        fault = f"the calibration data is constant: input '{name}' is always {min(values)}"
    elif all_zero:
        fault = f"the tensor '{all_zero[0]}' is zero on all the calibration data"
    else:
        return
    warnings.warn(QuantizationWarning(f"{fault}, so the scales will not suit real inputs"), stacklevel=6)


def _snr_by_quantized_layer(
    writer: Writer, layers: Sequence[Layer], samples: Sequence[Sample], threads: int | None, report: Progress
) -> list[float]:
    """The worst output's signal-to-noise ratio when each layer alone is quantized."""
    model, switch = writer.switchable(layers)
    run = Runner(model, threads)
    comparisons = [[Comparison(output.name) for output in model.graph.output] for _ in layers]
    for done, (label, inputs) in enumerate(samples, 1):
        expected = run(Sample(label, {**inputs, switch: np.array(-1, np.int64)}))
        for number, outputs in enumerate(comparisons):
            ours = run(Sample(label, {**inputs, switch: np.array(number, np.int64)}))
            for output in outputs:
                output.add(ours[output.name], expected[output.name])
        report("ranking the layers", done)
    return [min(output.snr for output in outputs) for outputs in comparisons]
