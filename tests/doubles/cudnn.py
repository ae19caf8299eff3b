"""Real cuDNN plans for an H100 that is only described. Executing a plan computes what its own JSON says."""

import ctypes
import json
from ctypes import byref, c_int64, c_void_p

import numpy as np

from relaxvm.contrib_byoc.cudnn.binding import ATTRIBUTES, KINDS, PROTOTYPES, TYPES
from tests.doubles.library import PartlyReal

CONSTANTS = {
    "CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR": 38,
    "CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION": 2702,
    "CUDNN_ATTR_ENGINEHEUR_DEVICEPROP": 204,
    "CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP": 407,
    "CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION": 405,
    "CUDNN_TYPE_CHAR": 24,
    "CUDNN_STATUS_EXECUTION_FAILED": 5000,
}
_DEVICE, _DEVICE_JSON, _HEURISTIC_DEVICE, _PLAN_DEVICE, _PLAN_JSON, _CHAR, _FAILED = CONSTANTS.values()
_NAMES = {number: name for name, (number, _) in ATTRIBUTES.items()}

H100 = {
    **{
        "deviceName": "NVIDIA H100 80GB HBM3",
        "deviceVer": 900,
        "driverVer": 13000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
    },
    **{"multiProcessorCount": 132, "warpSize": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048},
    **{"maxCtasPerSM": 32, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535]},
    **{"regsPerBlock": 65536, "maxRegistersPerSM": 65536, "supportCoopLaunch": 1, "isTccDriver": 0},
    **{"maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448},
    **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "l2CacheSize": 50 << 20},
    **{"totalGlobalMem": 85029158912, "memoryBusWidth": 5120, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000},
}


def _convolve(x, weights, node):
    pads = zip(node.get("pad") or node["pad_lower"], node.get("pad") or node["pad_upper"], strict=True)
    x, (filters, channels, *window) = np.pad(x, [(0, 0), (0, 0), *pads]), weights.shape
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, node["dilation"], strict=True)]
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    patches = patches[:, :, *(slice(None, None, step) for step in node["stride"] + node["dilation"])]
    groups, pixels, taps = x.shape[1] // channels, "dhw"[: len(window)], "trs"[: len(window)]
    patches = patches.reshape(len(x), groups, channels, *patches.shape[2:])
    weights = weights.reshape(groups, filters // groups, channels, *window)
    result = np.einsum(f"ngc{pixels}{taps},gkc{taps}->ngk{pixels}", patches, weights, optimize=True)
    return result.reshape(len(x), filters, *result.shape[3:])


def _compute(node, values):
    x = values[node["X"]].astype(np.float32)
    assert node["mathPrec"] == "CUDNN_DATA_FLOAT"
    if "W" in node:
        assert (node["mode"], node["alpha"], node["beta"]) == ("CUDNN_CROSS_CORRELATION", 1, 0)
        return _convolve(x, values[node["W"]].astype(np.float32), node)
    assert (node["alpha1"], node["alpha2"]) == (1, 1)
    if node["pointwiseMode"] == "CUDNN_POINTWISE_ADD":
        return x + values[node["B"]]
    assert (node["pointwiseMode"], node["lowerClipSlope"]) == ("CUDNN_POINTWISE_RELU_FWD", 0)
    return np.clip(x, node["lowerClip"], np.float64(node["upperClip"]))


class Cudnn(PartlyReal):
    def __init__(self, double, library):
        super().__init__(double, library, PROTOTYPES)
        self.packs, self.executed = {}, []
        self.microseconds = lambda engine: 10  # how long an engine takes, or None if it fails
        self.device, text = c_void_p(), json.dumps(H100).encode()
        assert not self.real.cudnnBackendCreateDescriptor(_DEVICE, byref(self.device))
        assert not self.real.cudnnBackendSetAttribute(self.device, _DEVICE_JSON, _CHAR, len(text) + 1, text)
        assert not self.real.cudnnBackendFinalize(self.device)

    def _set_device(self, descriptor, attribute):
        type = TYPES["BACKEND_DESCRIPTOR"][0]
        return self.real.cudnnBackendSetAttribute(descriptor, attribute, type, 1, byref(self.device))

    def _get(self, plan, attribute, type, buffer):
        assert not self.real.cudnnBackendGetAttribute(plan, attribute, type, len(buffer), byref(c_int64()), buffer)
        return buffer

    def description(self, plan):
        return json.loads(self._get(plan, _PLAN_JSON, _CHAR, ctypes.create_string_buffer(1 << 16)).value)

    def cudnnCreate(self, handle):
        self.double.new(handle, {})

    def cudnnDestroy(self, handle):
        self.double.destroy(handle)

    def cudnnSetStream(self, handle, stream):
        self.double.objects[handle]["stream"] = stream

    def cudnnBackendCreateDescriptor(self, kind, place):
        status = self.real.cudnnBackendCreateDescriptor(kind, place)
        if kind == KINDS["ENGINEHEUR"]:
            self.double.require_no_capture()
            return status or self._set_device(c_void_p.from_address(place), _HEURISTIC_DEVICE)
        return status

    def cudnnBackendSetAttribute(self, descriptor, attribute, type, count, values):
        name = _NAMES[attribute]
        if name.endswith("_HANDLE"):
            assert "stream" in self.double.objects[c_void_p.from_address(values).value]
            return self._set_device(descriptor, _PLAN_DEVICE) if name == "EXECUTION_PLAN_HANDLE" else 0
        if name.startswith("VARIANT_PACK"):  # cuDNN will not read these back
            self.packs.setdefault(descriptor, {})[name] = (c_int64 * count).from_address(values)[:]
        return self.real.cudnnBackendSetAttribute(descriptor, attribute, type, count, values)

    def cudnnBackendExecute(self, handle, plan, pack):
        description, pack = self.description(plan), self.packs[pack]
        addresses = dict(zip(pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True))
        (workspace,) = pack["VARIANT_PACK_WORKSPACE"]
        (size,) = self._get(plan, ATTRIBUTES["EXECUTION_PLAN_WORKSPACE_SIZE"][0], TYPES["INT64"][0], (c_int64 * 1)())
        if (microseconds := self.microseconds(description["engine"])) is None:
            return _FAILED
        self.executed.append(description["engine"])

        def work():
            if size:
                self.double.view(workspace, "uint8", [size], [1]).fill(0xFF)
            self._replay(description["operationGraph"], addresses)

        self.double.enqueue(self.double.objects[handle]["stream"], work, microseconds)

    def _replay(self, graph, addresses):
        values, shapes = {}, {tensor["name"]: tuple(tensor["dim"]) for tensor in graph["tensors"]}
        assert len(shapes) == len(graph["tensors"])
        for tensor in graph["tensors"]:
            dtype = {"CUDNN_DATA_HALF": "float16", "CUDNN_DATA_FLOAT": "float32"}[tensor["dataType"]]
            if not tensor["isVirtual"]:
                address = addresses[int(tensor["name"])]
                assert address % tensor["ptrAlignment"] == 0
                values[tensor["name"]] = self.double.view(address, dtype, tensor["dim"], tensor["stride"])
        assert len(values) == len(addresses)
        output = values.pop(graph["nodes"][-1]["Y"])
        assert not any(np.may_share_memory(output, operand) for operand in values.values())
        is_timing_run = not any(operand.any() for operand in values.values())
        for node in () if is_timing_run else graph["nodes"]:
            values[node["Y"]] = _compute(node, values)
            assert values[node["Y"]].shape == shapes[node["Y"]]
        output[...] = 0 if is_timing_run else values[graph["nodes"][-1]["Y"]]
