"""The maps' layouts, read from the C headers so that they are defined once.

`TYPES` holds the structs of bpf/lib/layout.h, `ENUMS` and `CONSTANTS` the rest of it, and `MAPS` what
bpf/lib/maps.h declares. The headers keep to a small part of C, and the compiler confirms each struct's size.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_network
from typing import Any

from dataplane.addresses import Network, decode_address, encode_address
from dataplane.c_sources import SOURCE_FOLDER

_UNREAD_FIELDS = ("pad", "padding", "lock")


@dataclass(frozen=True)
class Layout:
    """How a C type's bytes relate to a Python value. A struct is a dict, an enum a lower-case name."""

    size: int
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    fields: tuple[tuple[str, "Layout"], ...] = ()


def _packed(code: str) -> Layout:
    codec = struct.Struct(code)
    return Layout(codec.size, codec.pack, lambda data: codec.unpack(data)[0])


_INTEGER_CODES = {"u8": "B", "u16": "H", "u32": "I", "u64": "Q", "s64": "q"}
_INTEGERS = {name: _packed(f"={code}") for name, code in _INTEGER_CODES.items()}
_HOST_INTEGERS = {_INTEGERS[name]: code for name, code in _INTEGER_CODES.items()}


def _prefix(fields: Layout) -> Layout:
    """The key of a trie, which ends in an address: `length` and `address` become one `network`."""
    full_length = 8 * (fields.size - 4)

    def encode(value: dict[str, Any]) -> bytes:
        network: Network = value["network"]
        length = full_length - network.max_prefixlen + network.prefixlen
        return fields.encode({**value, "length": length, "address": network.network_address})

    def decode(data: bytes) -> dict[str, Any]:
        value = fields.decode(data)
        address = value.pop("address") or IPv6Address(0)
        length = value.pop("length") - full_length + address.max_prefixlen
        return {**value, "network": ip_network((address, length))}

    return Layout(fields.size, encode, decode)


def _enum(names: list[str]) -> Layout:
    return Layout(1, lambda name: bytes([names.index(name)]), lambda data: names[data[0]])


def _array(item: Layout, count: int) -> Layout:
    starts = range(0, item.size * count, item.size)
    return Layout(
        item.size * count,
        lambda values: b"".join(map(item.encode, values)).ljust(item.size * count, b"\0"),
        lambda data: [item.decode(data[start : start + item.size]) for start in starts],
        tuple((str(index), item) for index in range(count) if item.fields),
    )


def _struct(fields: list[tuple[str, Layout]]) -> Layout:
    """The layout of a struct. Fields that are left out when encoding are zero."""
    spans, size = [], 0
    for name, field in fields:
        if name not in _UNREAD_FIELDS:
            spans.append((name, field.decode, size, size + field.size))
        size += field.size
    encoders = [(name, field.encode, bytes(field.size)) for name, field in fields]
    return Layout(
        size,
        lambda value: b"".join(
            [encode(value[name]) if name in value else zero for name, encode, zero in encoders]
        ),
        lambda data: {name: decode(data[start:end]) for name, decode, start, end in spans},
        tuple(fields),
    )


def parse_enums(text: str) -> dict[str, list[str]]:
    """Lists each enum's members in order, without their shared first word: DROP_NO_ROUTE is `no_route`."""
    bare = re.sub(r"//.*", "", text)
    return {
        name: [member.lower() for member in re.findall(r"[A-Z0-9]+_(\w+)", body)]
        for name, body in re.findall(r"^enum (\w+) \{(.*?)\};", bare, re.MULTILINE | re.DOTALL)
    }


def _parse_types(text: str) -> tuple[dict[str, Layout], dict[str, Layout]]:
    """Returns all types, and the structs once more with the fields of trie keys left as C has them."""
    structs = {}
    types = {
        **_INTEGERS,
        "__be16": _packed("!H"),
        "__be32": _packed("!I"),
        "struct bpf_spin_lock": _packed("=I"),
        "address_t": Layout(16, encode_address, decode_address),
        "mac_t": Layout(6, lambda mac: bytes.fromhex(mac.replace(":", "")), lambda data: data.hex(":")),
    }
    field = re.compile(r"^ +([\w ]+) (\w+)(?:\[(\d+)\])?;(?: +// enum (\w+))?", re.MULTILINE)
    for name, body in re.findall(r"^(struct \w+) \{(.*?)^\};", text, re.MULTILINE | re.DOTALL):
        fields = []
        for type_name, field_name, count, enum in field.findall(body):
            if type_name == "char":
                fields.append((field_name, _packed(f"{count}s")))
                continue
            layout = _enum(ENUMS[enum]) if enum else types[type_name]
            fields.append((field_name, _array(layout, int(count)) if count else layout))
        structs[name] = _struct(fields)
        types[name] = _prefix(structs[name]) if fields[0][0] == "length" else structs[name]
    return types, structs


def find_field(struct_name: str, path: str) -> tuple[int, Layout]:
    """The offset and the layout of a field. A nested one has a path such as `question.query`."""
    offset, layout = 0, _STRUCTS[struct_name]
    for name in path.split("."):
        earlier = layout.fields[: list(dict(layout.fields)).index(name)]
        offset += sum(field.size for _, field in earlier)
        layout = dict(layout.fields)[name]
    return offset, layout


def packer(struct_name: str, *paths: str, header: int = 0) -> struct.Struct:
    """Packs and unpacks these fields of a struct in one call, for code that handles thousands at a time.

    The fields must be named in C's order. Enums and integers in host order are numbers, and all else is raw
    bytes. Other fields are skipped, and so are `header` bytes before the struct.
    """
    codes, end = f"={header}x", 0
    for path in paths:
        offset, field = find_field(struct_name, path)
        codes += f"{offset - end}x" + _HOST_INTEGERS.get(field, "B" if field.size == 1 else f"{field.size}s")
        end = offset + field.size
    return struct.Struct(f"{codes}{_STRUCTS[struct_name].size - end}x")


@dataclass(frozen=True)
class MapSpec:
    """A map as maps.h declares it. `capacity` names the constant that sizes it, or is a number."""

    name: str
    type: str
    key: Layout
    value: Layout
    capacity: str
    pin: str


def _parse_maps(text: str) -> dict[str, MapSpec]:
    declarations = re.findall(r'^(FLOW_)?MAP\((\w+), "(\w+)", ([\w ]+), ([\w ]+), (\w+),', text, re.MULTILINE)
    return {
        name: MapSpec(
            name,
            kind,
            TYPES[key],
            TYPES[value],
            capacity,
            name + (FLOW_PIN_SUFFIX if of_flows else PIN_SUFFIX),
        )
        for of_flows, name, kind, key, value, capacity in declarations
    }


_HEADER = (SOURCE_FOLDER / "lib/layout.h").read_text()

CONSTANTS = {name: int(value) for name, value in re.findall(r"^#define (\w+) (\d+)", _HEADER, re.MULTILINE)}
PIN_SUFFIX = f"_v{CONSTANTS['LAYOUT_VERSION']}"
FLOW_PIN_SUFFIX = f"_v{CONSTANTS['FLOW_LAYOUT_VERSION']}"
MAP_PIN = re.compile(r"[a-z_]+_v\d+|previous_flow[a-z_]+")  # of any release
ENUMS = parse_enums(_HEADER)
TYPES, _STRUCTS = _parse_types(_HEADER)
MAPS = _parse_maps((SOURCE_FOLDER / "lib/maps.h").read_text())
