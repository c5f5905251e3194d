"""A real Kubernetes control plane: etcd, the API server and the controller manager."""

import json
import secrets
import socket
import ssl
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

from control.lab import sandbox
from dataplane.addresses import SOCKET_FAMILY, parse_address, with_port
from dataplane.errors import DataplaneError
from dataplane.kernel import netns
from tests.harness.lab import binaries

Json = dict[str, Any]

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "openssl")
SERVICE_CIDRS = {4: "10.96.0.0/16", 6: "fd00:10:96::/112"}
POD_CIDRS = {4: "10.244.0.0/16", 6: "fd00:10:244::/56"}

# Not the node lifecycle controller: without kubelets it would evict every pod.
_CONTROLLERS = "nodeipam,endpointslice,endpointslicemirroring,serviceaccount,garbagecollector,namespace"
_WORKLOAD_CONTROLLERS = "daemonset,deployment,replicaset,nodelifecycle,root-ca-cert-publisher"
_START_SECONDS = 600  # enough under emulation


class ControlPlane:
    """A control plane that runs during its `with` block. Logs go to `directory`/<program>.log.

    It is dual stack, and the family of `address` is the primary one, as the API server demands.
    With `kubelets` it also schedules and runs workloads.
    """

    def __init__(
        self,
        directory: Path,
        address: str = "127.0.0.1",
        namespace: Path | None = None,
        *,
        kubelets: bool = False,
    ) -> None:
        self._has_kubelets = kubelets
        self.kubeconfig = directory / "kubeconfig"
        self.certificate = directory / "server.crt"
        self.token = secrets.token_hex(16)
        self.address = parse_address(address)
        self.port = 0
        self._directory = directory
        self._key = directory / "server.key"
        self._namespace = namespace or Path("/proc/thread-self/ns/net")
        self.etcd_url = ""
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._resources: dict[tuple[str, str], Json] = {}
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        return f"https://{with_port(self.address, self.port)}"

    def __enter__(self) -> "ControlPlane":
        if not sandbox.is_inside():
            raise DataplaneError("a control plane starts only inside the lab's sandbox")
        with ExitStack() as cleanup:
            # By descriptor, it stays the same namespace whichever thread asks later.
            handle = cleanup.enter_context(self._namespace.open("rb"))
            self._namespace = Path(f"/proc/self/fd/{handle.fileno()}")
            cleanup.callback(self._stop_all)
            self._directory.mkdir(parents=True, exist_ok=True)
            self.port = self._free_port(str(self.address), 6443)
            self._write_credentials()
            self._start_etcd()
            self.start_api_server()
            self._start_controller_manager()
            if self._has_kubelets:
                self._spawn(
                    "kube-scheduler",
                    f"--kubeconfig={self.kubeconfig}",
                    "--leader-elect=false",
                    "--secure-port=0",
                )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def apply(self, *objects: Json) -> None:
        """Create or update each object, its status too, and its Namespace if that is missing."""
        for item in objects:
            path = self._path_of(item)
            namespace = item["metadata"].get("namespace")
            if namespace and not self._exists(f"/api/v1/namespaces/{namespace}"):
                self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
            self.request("PATCH", f"{path}?fieldManager=lab&force=true", item)
            if "status" in item:
                self.request("PATCH", f"{path}/status?fieldManager=lab&force=true", item)

    def delete(self, *objects: Json) -> None:
        """Delete those that exist, at once: no kubelet would end a grace period."""
        for item in objects:
            with suppress(_NotFoundError):
                self.request("DELETE", f"{self._path_of(item)}?gracePeriodSeconds=0")

    def get(self, item: Json) -> Json:
        """The object as the server holds it now, with the addresses that it assigned."""
        return self.request("GET", self._path_of(item))

    def request(self, method: str, path: str, body: Json | None = None) -> Json:
        """One request as the administrator. PATCH is a server-side apply."""
        status, answer = self._exchange(method, path, body)
        if status >= HTTPStatus.BAD_REQUEST:
            error = _NotFoundError if status == HTTPStatus.NOT_FOUND else DataplaneError
            raise error(f"{method} {path}: {status} {answer.decode(errors='replace').strip()}")
        return dict(json.loads(answer))

    def start_api_server(self) -> None:
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self._directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            f"--service-cluster-ip-range={self._primary_first(SERVICE_CIDRS)}",
            # A loopback address may not be an endpoint of the `kubernetes` Service.
            f"--endpoint-reconciler-type={'none' if self.address.is_loopback else 'lease'}",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            # It would refuse a Pod until a controller has caught up with the Pod's new Namespace.
            *(() if self._has_kubelets else ["--disable-admission-plugins=ServiceAccount"]),
        )
        self._wait_for(
            "kube-apiserver",
            lambda: (
                self._exists("/readyz") and self._exists("/api/v1/namespaces/default/services/kubernetes")
            ),
        )

    def stop_api_server(self) -> None:
        """End it as a crash would. What it stored stays in etcd."""
        self._stop("kube-apiserver")

    def _start_etcd(self) -> None:
        client_port = self._free_port("127.0.0.1", 2379)
        peer_url = f"http://127.0.0.1:{self._free_port('127.0.0.1', client_port + 1)}"
        self.etcd_url = f"http://127.0.0.1:{client_port}"
        self._spawn(
            "etcd",
            f"--data-dir={self._directory / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--heartbeat-interval=20",  # with the next, a lone member elects itself sooner
            "--election-timeout=200",
            "--unsafe-no-fsync",
        )

        def listens() -> bool:
            with netns.entered(self._namespace), socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", client_port)) == 0

        self._wait_for("etcd", listens)

    def _start_controller_manager(self) -> None:
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={_CONTROLLERS}" + (f",{_WORKLOAD_CONTROLLERS}" if self._has_kubelets else ""),
            f"--root-ca-file={self.certificate}",
            "--leader-elect=false",  # so that it outlives a stopped API server
            "--secure-port=0",
            "--allocate-node-cidrs",
            f"--cluster-cidr={self._primary_first(POD_CIDRS)}",
            f"--service-cluster-ip-range={self._primary_first(SERVICE_CIDRS)}",
            "--node-cidr-mask-size-ipv4=24",
            "--node-cidr-mask-size-ipv6=64",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        )
        self._wait_for(
            "kube-controller-manager",
            lambda: self._exists("/api/v1/namespaces/default/serviceaccounts/default"),
        )

    def _write_credentials(self) -> None:
        """One self-signed certificate, whose key also signs ServiceAccount tokens, and one token."""
        cluster_ips = "IP:10.96.0.1,IP:fd00:10:96::1"
        command = [
            str(binaries.require("openssl")),
            "req",
            "-x509",
            "-nodes",
            "-subj",
            "/CN=lab",
            "-newkey",
            "rsa:2048",
        ]
        command += ["-addext", f"subjectAltName=IP:{self.address},IP:127.0.0.1,{cluster_ips}"]
        command += ["-keyout", str(self._key), "-out", str(self.certificate)]
        subprocess.run(command, check=True, capture_output=True)
        (self._directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.certificate.resolve())}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig, indent=2))

    def _primary_first(self, cidrs: dict[int, str]) -> str:
        return ",".join(cidrs[family] for family in ((4, 6) if self.address.version == 4 else (6, 4)))

    def _free_port(self, address: str, first: int) -> int:
        """Pick a port outside the ephemeral range, so that no client takes it while the server is stopped."""
        family = SOCKET_FAMILY[parse_address(address).version]
        for port in range(first, first + 100):
            with suppress(OSError), netns.entered(self._namespace), socket.socket(family) as probe:
                probe.bind((address, port))
                return port
        raise DataplaneError(
            f"cannot listen on {address}: is it an address of the control plane's namespace?"
        )

    def _spawn(self, name: str, *arguments: str) -> None:
        if name in self._processes:
            raise DataplaneError(f"{name} is running already")
        with (self._directory / f"{name}.log").open("ab") as log, netns.entered(self._namespace):
            self._processes[name] = subprocess.Popen(
                [binaries.require(name), *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _stop(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def _stop_all(self) -> None:
        for name in reversed(list(self._processes)):
            self._stop(name)

    def _wait_for(self, name: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._processes[name].poll() is None and time.monotonic() < deadline:
            with suppress(OSError, HTTPException):
                if is_ready():
                    return
            time.sleep(0.1)
        last_lines = (self._directory / f"{name}.log").read_text(errors="replace").splitlines()[-5:]
        raise DataplaneError("\n".join([f"{name} did not start; its log ends with:", *last_lines]))

    def _exists(self, path: str) -> bool:
        return self._exchange("GET", path, None)[0] == HTTPStatus.OK

    def _exchange(self, method: str, path: str, body: Json | None) -> tuple[int, bytes]:
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/apply-patch+yaml" if method == "PATCH" else "application/json",
        }
        trust = ssl.create_default_context(cafile=self.certificate)
        with closing(HTTPSConnection(str(self.address), self.port, timeout=30, context=trust)) as connection:
            with netns.entered(self._namespace):
                connection.connect()
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def _path_of(self, item: Json) -> str:
        version, kind, metadata = item["apiVersion"], item["kind"], item["metadata"]
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        if (version, kind) not in self._resources:
            served = self.request("GET", group)["resources"]
            self._resources |= {(version, each["kind"]): each for each in served if "/" not in each["name"]}
        if (resource := self._resources.get((version, kind))) is None:
            raise DataplaneError(f"the API server has no kind {kind} in {version}")
        scope = f"/namespaces/{metadata.get('namespace') or 'default'}" if resource["namespaced"] else ""
        return f"{group}{scope}/{resource['name']}/{metadata['name']}"


class _NotFoundError(DataplaneError):
    pass
