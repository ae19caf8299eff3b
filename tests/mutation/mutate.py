"""Seeded damage to bytes, to JSON and to ONNX models."""

import copy
import json
import struct
import zlib

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from relaxvm.frontend.onnx import importer  # noqa: F401 (registers converters)
from relaxvm.frontend.onnx.model_file import all_nodes
from relaxvm.frontend.onnx.order import graphs_of
from relaxvm.frontend.registry import OPERATORS

INTEGERS = [-(2**63), -(2**31), -100, -3, -2, -1, 0, 1, 2, 3, 4, 7, 100, 2**31, 2**40, 2**63 - 1]
_JSON_VALUES = [*INTEGERS, 10**400, 0.5, 1e308, float("nan"), True, None, "", "x", "\ud800", [], [[]], {}, {"a": 1}]


def bytes_of(draw, data):
    at, kind = draw.randrange(len(data)), draw.randrange(5)
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data[:at] + data[at + draw.randint(1, 8) :]
    if kind == 2:
        return data[:at] + draw.randbytes(draw.randint(1, 8)) + data[at:]
    return data[:at] + bytes([data[at] ^ (1 << draw.randrange(8))]) + data[at + 1 :]


def json_of(draw, document):
    """Replaces, removes or repeats one value, in place."""
    pending, places = [document], []
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] * isinstance(parent[key], dict | list)
    (parent, key), (other, other_key), kind = draw.choice(places), draw.choice(places), draw.randrange(4)
    if kind == 0:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(other[other_key]) if kind == 1 else draw.choice(_JSON_VALUES)
    return document


def with_manifest(whole, change):
    """An executable of today's format whose manifest is changed, and whose header agrees with that."""
    (size,) = struct.unpack_from("<Q", whole, 16)
    text = change(whole[32 : 32 + size])
    text += b" " * (-(32 + len(text)) % 64)
    checksum = zlib.crc32(whole[8:12] + text + whole[32 + size :])
    return whole[:12] + struct.pack("<IQ", checksum, len(text)) + whole[24:32] + text + whole[32 + size :]


def manifest_of(draw, whole):
    return with_manifest(whole, lambda text: json.dumps(json_of(draw, json.loads(text))).encode())


def model_of(draw, model):
    """The bytes of a model with one of its parts changed."""
    model = copy.deepcopy(model)
    nodes = list(all_nodes(model.graph.node))
    graphs = [model.graph, *(graph for node in nodes for graph in graphs_of(node))]
    node, names = draw.choice(nodes), [name for node in nodes for name in (*node.input, *node.output)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [item.t for node in nodes for item in node.attribute if item.HasField("t")]
    declared = draw.choice([info for graph in graphs for info in (*graph.input, *graph.output)]).type.tensor_type
    match draw.randrange(10):
        case 0:
            node.op_type = draw.choice(sorted(OPERATORS))
        case 1:
            _change_list(draw, draw.choice([node.input, node.input, node.output]), ["", *names])
        case 2:
            model.opset_import[0].version = draw.randint(5, 27)
        case 3 if declared.shape.dim:
            draw.choice(declared.shape.dim).dim_value = draw.choice(INTEGERS)
        case 4:
            declared.elem_type = draw.randrange(28)
        case 5 | 6 if tensors:
            _change_tensor(draw, draw.choice(tensors))
        case _:
            _change_attribute(draw, node, model.opset_import[0].version)
    return model.SerializeToString()


def _change_list(draw, items, choices):
    kind = draw.randrange(4) if items else 0
    if kind == 0:
        items.append(draw.choice(choices))
    elif kind == 1:
        del items[draw.randrange(len(items))]
    else:
        items[draw.randrange(len(items))] = draw.choice(choices)


def _change_tensor(draw, tensor):
    array, kind = numpy_helper.to_array(tensor).copy(), draw.randrange(5)
    if kind == 0:
        return _change_list(draw, tensor.dims, INTEGERS)
    if kind == 1:
        array = draw.choice([array.ravel(), array[None], array.ravel()[:1], array.ravel()[:0], array.T])
    elif kind == 2:
        array = array.astype(draw.choice(["float32", "float64", "int64", "int32", "uint8", "bool"]))
    elif array.size:
        array.flat[draw.randrange(array.size)] = np.int64(draw.choice(INTEGERS)).astype(array.dtype)
    return tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _change_attribute(draw, node, opset):
    known = onnx.defs.get_schema(node.op_type, opset).attributes if onnx.defs.has(node.op_type, opset) else {}
    name = draw.choice(sorted(known) or ["axis"])
    attribute = next((item for item in node.attribute if item.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=int(known[name].type) if known else AttributeProto.INT)
    if attribute.type == AttributeProto.INT:
        attribute.i = draw.choice(INTEGERS)
    elif attribute.type == AttributeProto.INTS:
        _change_list(draw, attribute.ints, INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = draw.choice([-1, 0, 0.5, 1e30, float("inf"), float("nan")])
    else:
        node.attribute.remove(attribute)
