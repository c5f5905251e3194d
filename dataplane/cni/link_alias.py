"""A backup of each attachment's identity, kept in the alias of the veth's end on the node.

It lasts exactly as long as the link, needs no room in the state folder, and is out of the pod's reach.
"""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from dataplane.cni.ipam import Attachment
from dataplane.node.veth import Lease, PortMapping

_MOST_BYTES = 255


class Alias(msgspec.Struct, frozen=True, array_like=True):
    """The facts about an attachment that its links do not show.

    Without `host_ports`, they and the pod's name must be taken from the Pod object.
    """

    interface: str
    namespace: str = ""
    name: str = ""
    uid: str = ""
    host_ports: tuple[tuple[int, int, str, str], ...] | None = None
    network: str = ""
    container_id: str = ""
    first: tuple[tuple[str, str, int], ...] = ()

    def __post_init__(self) -> None:
        self.port_mappings()  # so that a damaged alias is refused when it is read
        self.first_leases()

    def first_leases(self) -> tuple[Lease, ...]:
        return tuple(Lease(*each) for each in self.first)

    def port_mappings(self) -> tuple[PortMapping, ...]:
        fields = PortMapping.__struct_encode_fields__
        listed = [dict(zip(fields, each, strict=True)) for each in self.host_ports or ()]
        return msgspec.convert(listed, tuple[PortMapping, ...])


def alias_of(attachment: Attachment) -> str:
    """Encode as much about an attachment as fits in a link's alias."""
    encoded = map(msgspec.json.encode, _aliases_longest_first(attachment))
    return next(each for each in encoded if len(each) <= _MOST_BYTES).decode()


def parse_alias(text: str) -> Alias | None:
    """Decode an alias. None if it is damaged, or is not ours."""
    try:
        return msgspec.json.decode(text, type=Alias)
    except (msgspec.DecodeError, UnicodeError):
        return None


def _aliases_longest_first(attachment: Attachment) -> Iterator[Alias]:
    ports = tuple(map(msgspec.structs.astuple, attachment.veth.port_mappings))
    whole = Alias(
        attachment.interface,
        attachment.pod_namespace,
        attachment.pod_name,
        attachment.pod_uid,
        None if attachment.follows_pod else ports,
        attachment.network,
        attachment.container_id if attachment.network else "",
        tuple(map(msgspec.structs.astuple, attachment.first_leases)),
    )
    yield whole
    yield (shorter := replace(whole, network="", container_id=""))  # the link's name stands for them
    yield replace(shorter, host_ports=None)
    yield Alias(attachment.interface, first=whole.first)
