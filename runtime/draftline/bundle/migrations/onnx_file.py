"""Reads the little of ONNX's protobuf that a kernel graph uses, so that the runtime needs no onnx.

The numbers are those of the fields in onnx.proto.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5
_TYPES = {1: "<f4", 2: "u1", 6: "<i4", 7: "<i8"}

_Message = dict[int, list[Any]]


@dataclass(frozen=True)
class OnnxNode:
    operator: str
    """As in "Add", or "draftline::Linear"."""
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class OnnxTensor:
    shape: tuple[int, ...]
    dtype: str
    content: bytes
    offset: int | None
    """In the weights file, for a tensor that has no content here."""


@dataclass(frozen=True)
class OnnxGraph:
    nodes: list[OnnxNode]
    tensors: dict[str, OnnxTensor]
    metadata: dict[str, str]


def read_graph(path: Path) -> OnnxGraph:
    """A damaged file raises LookupError or ValueError."""
    model = _parse(path.read_bytes())
    graph = _parse(model[7][0])
    nodes = [_node(_parse(node)) for node in graph[1]]
    return OnnxGraph(nodes, _tensors(graph), _pairs(model[14]))


def read_tensors(path: Path) -> dict[str, OnnxTensor]:
    """Of any graph. A type that kernel graphs don't use is left empty."""
    return _tensors(_parse(_parse(path.read_bytes())[7][0]))


def _tensors(graph: _Message) -> dict[str, OnnxTensor]:
    return {tensor[8][0].decode(): _tensor(tensor) for tensor in map(_parse, graph[5])}


def _node(node: _Message) -> OnnxNode:
    operator = b"::".join(filter(None, [*node[7], *node[4]])).decode()
    attributes = {
        attribute[1][0].decode(): (attribute[2] + attribute[3])[0]
        for attribute in map(_parse, node[5])
    }
    return OnnxNode(operator, [name.decode() for name in node[1]], node[2][0].decode(), attributes)


def _tensor(tensor: _Message) -> OnnxTensor:
    place = _pairs(tensor[13])
    offset = int(place.get("offset", 0)) if place else None
    return OnnxTensor(tuple(tensor[1]), _TYPES.get(tensor[2][0], ""), b"".join(tensor[9]), offset)


def _pairs(entries: list[bytes]) -> dict[str, str]:
    return {pair[1][0].decode(): b"".join(pair[2]).decode() for pair in map(_parse, entries)}


def _parse(content: bytes) -> _Message:
    """Each field's values, by its number: integers, floats, or bytes."""
    fields: _Message = defaultdict(list)
    at = 0
    while at < len(content):
        key, at = _varint(content, at)
        values, kind = fields[key >> 3], key & 7
        if kind == _FIXED32 and at + 4 <= len(content):
            values += struct.unpack_from("<f", content, at)
            at += 4
        elif kind == _VARINT:
            number, at = _varint(content, at)
            values.append(number - (number >> 63 << 64))
        elif kind == _DELIMITED:
            length, at = _varint(content, at)
            values.append(content[at : at + length])
            at += length
        else:
            raise ValueError(f"a field has the wire type {kind}")
    return fields


def _varint(content: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number |= (content[at] & 0x7F) << shift
        at += 1
        if content[at - 1] < 0x80:
            return number, at
    raise ValueError("a number has no end")
