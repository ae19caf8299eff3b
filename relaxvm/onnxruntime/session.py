"""InferenceSession: a model, compiled through the cache, and a VM."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from relaxvm import files, pipeline
from relaxvm.cache import cached_value, chosen_folder
from relaxvm.errors import Error
from relaxvm.frontend.onnx.fingerprint import graph_fingerprint
from relaxvm.onnxruntime import providers as placing
from relaxvm.onnxruntime.metadata import Interface, ModelMetadata, NodeArg
from relaxvm.onnxruntime.options import RunOptions, SessionOptions, pinned_sizes, refuse
from relaxvm.onnxruntime.profiling import Profile
from relaxvm.vm.machine import VirtualMachine


class InferenceSession:
    """`cache` is a folder, True for the usual one, or False for none."""

    @files.tracking_inputs()
    def __init__(
        self,
        path_or_bytes: files.PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: placing.Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        cache: files.PathLike | bool | None = True,
        disabled_optimizers: Sequence[str] = (),
        enable_fallback: bool = True,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise Error(f"sess_options must be relaxvm.onnxruntime's SessionOptions, not {type(sess_options)}")
        self._options = options = copy.deepcopy(sess_options or SessionOptions())
        if options.optimized_model_filepath:
            refuse("optimized_model_filepath", "leave it out, since compiled models are cached")
        folder = chosen_folder(cache)
        self._inputs, self._outputs, self._metadata, self._unranked = _interface_of(path_or_bytes, folder)
        self._positions = {output.name: position for position, output in enumerate(self._outputs)}
        self._compile = partial(pipeline.compile, path_or_bytes, cache=folder)
        self._lock = threading.Lock()
        self.set_providers(providers, provider_options)
        self._profile = (
            Profile(options.profile_file_prefix, self.get_providers()[0]) if options.enable_profiling else None
        )

    def set_providers(
        self, providers: placing.Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self._placement = placing.place(providers, provider_options)
        self._machines: dict[tuple[int, ...], VirtualMachine] = {}
        if not self._unranked:
            self._machine(())

    def _machine(self, ranks: tuple[int, ...]) -> VirtualMachine:
        """A model whose inputs do not all say their ranks is compiled for each that it is given."""
        with self._lock:
            if ranks not in self._machines:
                threads, sizes = self._options.intra_op_num_threads or None, pinned_sizes(self._options)
                shapes: dict[str, Any] = {
                    arg.name: [
                        sizes.get(str(size), f"{arg.name}_{axis}" if size is None else size)
                        for axis, size in enumerate(arg.shape)
                    ]
                    for arg in self._inputs
                    if not sizes.keys().isdisjoint(arg.shape)
                }
                for name, rank in zip(self._unranked, ranks, strict=True):
                    shapes[name] = [f"{name}_{axis}" for axis in range(rank)]
                executable = self._compile(self._placement.target, shapes=shapes, threads=threads)
                self._machines[ranks] = VirtualMachine(executable, self._placement.device, threads=threads)
            return self._machines[ranks]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise Error("the run's options say to terminate it")
        if isinstance(output_names, str) or not all(name in self._positions for name in output_names or ()):
            raise Error(f"output_names must be a list of some of {list(self._positions)}, not {output_names!r}")
        if missing := [name for name in self._unranked if name not in input_feed]:
            raise Error(f"input '{missing[0]}' is missing")
        ranks = tuple(np.ndim(input_feed[name]) for name in self._unranked)
        vm = self._machines.get(ranks) or self._machine(ranks)
        outputs = vm.run(input_feed)
        if profile := self._profile:
            profile.add(vm.profile("main", *(input_feed[arg.name] for arg in self._inputs), repeat=1, warmup=0))
        return [outputs[self._positions[name]] for name in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none, since initializers are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        return list(self._placement.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._placement.providers}

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_ns if self._profile else 0

    def end_profiling(self) -> str:
        """Writes the profile, and returns its file's name."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""

    def disable_fallback(self) -> None:
        """A run never falls back to another provider."""

    def io_binding(self) -> NoReturn:
        refuse("io_binding", "use run, or relaxvm.VirtualMachine with out=")


def _interface_of(source: files.PathLike | bytes, cache: files.PathLike | None) -> Interface:
    """It is cached too, since importing onnx takes longer than all the rest of a start."""

    def read() -> Interface:
        from relaxvm.onnxruntime.declarations import read_interface

        return read_interface(source)

    return read() if cache is None else cached_value(cache, partial(graph_fingerprint, source), read)
