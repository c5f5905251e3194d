"""Writing to a lab's API server over one connection, since a handshake costs more than a write."""

import json
import ssl
import time
from base64 import b64encode
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPSConnection
from itertools import islice
from urllib.parse import urlsplit
from uuid import uuid4

from control.lab.host import LabError
from control.lab.objects import Manifest
from tests.harness.lab.api_lab import ApiLab

_CONNECTIONS = 7
_PUTS_IN_A_TRANSACTION = 128  # etcd's limit
_ETCD_FOLDERS = {"Service": "services/specs", "EndpointSlice": "endpointslices"}
_COLLECTIONS = {
    "Namespace": "/api/v1/namespaces",
    "Pod": "/api/v1/namespaces/{namespace}/pods",
    "Service": "/api/v1/namespaces/{namespace}/services",
    "EndpointSlice": "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices",
    "NetworkPolicy": "/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies",
}


class ApiWriter:
    """One open connection to the API server, for creating and replacing objects."""

    def __init__(self, lab: ApiLab) -> None:
        plane = lab.control_plane
        self._headers = {"Authorization": f"Bearer {plane.token}", "Content-Type": "application/json"}
        trust = ssl.create_default_context(cafile=plane.certificate)
        self._connection = HTTPSConnection(str(plane.address), plane.port, context=trust)
        with lab.outside.entered():
            self._connection.connect()
        self._connection.auto_open = False  # it would be in another namespace

    def create(self, item: Manifest) -> None:
        self._send("POST", _collection_of(item), item)
        self.finish()
        if "status" in item:
            self._send("PUT", f"{_path_of(item)}/status", item)
            self.finish()

    def begin_replacing(self, item: Manifest) -> None:
        """Send a replacement without waiting. Watchers may hear of it before `finish` has the answer."""
        self._send("PUT", _path_of(item), item)

    def finish(self) -> None:
        response = self._connection.getresponse()
        if (body := response.read()) and response.status >= HTTPStatus.BAD_REQUEST:
            raise LabError(f"the API server refused a write: {body.decode()}")

    def close(self) -> None:
        self._connection.close()

    def _send(self, method: str, path: str, item: Manifest) -> None:
        self._connection.request(method, path, json.dumps(item).encode(), self._headers)


def create_all(lab: ApiLab, manifests: Iterable[Manifest]) -> None:
    """Create objects over several connections, since etcd then commits them together. Namespaces go first."""

    def create(share: list[Manifest]) -> None:
        with closing(ApiWriter(lab)) as writer:
            for each in share:
                writer.create(each)

    items = list(manifests)
    create([each for each in items if each["kind"] == "Namespace"])
    rest = [each for each in items if each["kind"] != "Namespace"]
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(create, (rest[first::_CONNECTIONS] for first in range(_CONNECTIONS))))


def _collection_of(item: Manifest) -> str:
    return _COLLECTIONS[item["kind"]].format(**item["metadata"])


def _path_of(item: Manifest) -> str:
    return f"{_collection_of(item)}/{item['metadata']['name']}"


def store_all(lab: ApiLab, manifests: Iterable[Manifest]) -> None:
    """Put Services and slices straight into etcd, from which the API server serves them as its own.

    Through the server, allocating 50,000 ClusterIPs takes longer than all that is then measured.
    """
    puts = ({"requestPut": _etcd_entry(each)} for each in manifests)
    with lab.outside.entered(), closing(HTTPConnection(urlsplit(lab.control_plane.etcd_url).netloc)) as etcd:
        while batch := list(islice(puts, _PUTS_IN_A_TRANSACTION)):
            etcd.request("POST", "/v3/kv/txn", json.dumps({"success": batch}))
            if (body := (response := etcd.getresponse()).read()) and response.status != HTTPStatus.OK:
                raise LabError(f"etcd refused a write: {body.decode()}")


def _etcd_entry(item: Manifest) -> dict[str, str]:
    metadata = {**item["metadata"], "uid": str(uuid4()), "creationTimestamp": time.strftime("%FT%TZ")}
    key = f"/registry/{_ETCD_FOLDERS[item['kind']]}/{metadata['namespace']}/{metadata['name']}"
    entry = {"key": key, "value": json.dumps({**item, "metadata": metadata})}
    return {field: b64encode(text.encode()).decode() for field, text in entry.items()}
