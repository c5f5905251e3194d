"""A lab that stays up between commands, and the folder through which they find it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from control.lab import sandbox
from control.lab.host import LabError
from control.lab.process import ProcessIdentity

SHOP_SOCKET = "/run/shop.sock"  # in the lab's own /run
_SHOP_SECONDS = 60


class HostRecord(NamedTuple):
    """What `dpctl lab exec` needs to know of a host, to run a command on it."""

    namespace: str
    addresses: list[str]
    environment: dict[str, str]


class BackgroundLab:
    """A handle on the lab that `dpctl lab up` leaves running, kept as files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.manifests_dir = self.directory / "manifests"
        self._process_file = self.directory / "process.json"
        self._hosts_file = self.directory / "hosts.json"
        self._log_file = self.directory / "lab.log"

    def start(self, agent_flags: Sequence[str]) -> dict[str, HostRecord]:
        """Start the lab in a sandbox of its own, and return its hosts once the cluster carries traffic."""
        self._claim_directory()
        command = sandbox.wrap(
            [sys.executable, "-m", "control.lab.playground", str(self.directory), *agent_flags]
        )
        with self._log_file.open("wb") as log:
            holder = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
            )
        self._process_file.write_bytes(msgspec.json.encode(ProcessIdentity.of(holder.pid)))
        with ExitStack() as on_failure:
            on_failure.callback(self.stop)
            while not self._hosts_file.exists():
                if holder.poll() is not None:
                    raise LabError(f"the lab did not start: {self._log_file.read_text().strip()}")
                time.sleep(0.05)
            on_failure.pop_all()
        return self._hosts()

    def announce(self, hosts: Mapping[str, HostRecord]) -> None:
        """Publish the hosts, which tells `start` that the lab is ready. It is called from inside the lab."""
        draft = self._hosts_file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(hosts))
        draft.replace(self._hosts_file)

    def command_in(self, host_name: str, command: Sequence[str]) -> list[str]:
        """The command line that runs `command` on a host, in the current folder."""
        holder, hosts = self._running_holder(), self._hosts()
        if host_name not in hosts:
            raise LabError(f"the lab has no host {host_name!r}, only {', '.join(hosts)}")
        host = hosts[host_name]
        # This installation's dpctl comes first, even if its venv is not active.
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        namespaces = f"/proc/{holder.pid}/ns"
        return [
            *("nsenter", f"--mount={namespaces}/mnt", f"--pid={namespaces}/pid_for_children"),
            *("nsenter", f"--net={host.namespace}"),
            *("env", f"--chdir={Path.cwd()}", f"PATH={path}"),
            *(f"{name}={value}" for name, value in host.environment.items()),
            *command,
        ]

    @property
    def is_up(self) -> bool:
        return bool((holder := self._holder()) and holder.is_running() and self._hosts_file.exists())

    def state_dirs(self) -> list[Path]:
        """The nodes' state folders, by paths that lead into the lab from outside it."""
        folders = (host.environment.get("DATAPLANE_STATE_DIR") for host in self._hosts().values())
        return [self._inside(folder) for folder in folders if folder]

    @contextmanager
    def running_shop(self) -> Iterator[None]:
        """Have the lab deploy its shop, and make traffic in it during the block."""
        with socket.socket(socket.AF_UNIX) as lab:
            lab.settimeout(_SHOP_SECONDS)
            try:
                lab.connect(str(self._inside(SHOP_SOCKET)))
                answer = lab.recv(1 << 16)
            except OSError as error:
                raise LabError(
                    f"the lab did not start its shop: {error}; does `dpctl lab ui` run already?"
                ) from None
            if answer != b"\n":
                raise LabError(f"the lab did not start its shop: {answer.decode(errors='replace')}")
            yield

    def stop(self) -> bool:
        """End the lab and remove its files. Return False if there was none."""
        holder = self._holder()
        if holder is None:
            return False
        holder.kill()
        shutil.rmtree(self.manifests_dir, ignore_errors=True)
        for file in (self._hosts_file, self._log_file, self._process_file):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # someone has put files of their own there
            self.directory.rmdir()
        return True

    def _claim_directory(self) -> None:
        if self.directory.is_relative_to("/run"):
            raise LabError(f"the lab has a /run of its own, and would not see {self.directory}")
        holder = self._holder()
        if holder and holder.is_running():
            raise LabError("a lab is up already: end it with `dpctl lab down`")
        self.stop()  # what a reboot left behind
        self.directory.mkdir(parents=True, exist_ok=True)
        if any(self.directory.iterdir()):
            raise LabError(f"{self.directory} holds files that are not the lab's: choose another --dir")

    def _inside(self, path: str) -> Path:
        return Path(f"/proc/{self._running_holder().pid}/root{path}")

    def _running_holder(self) -> ProcessIdentity:
        if not (self.is_up and (holder := self._holder())):
            raise LabError("no lab is up: start one with `dpctl lab up`")
        return holder

    def _holder(self) -> ProcessIdentity | None:
        try:
            return msgspec.json.decode(self._process_file.read_bytes(), type=ProcessIdentity)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise LabError(f"{self._process_file} is not the record of a lab: {error}") from None

    def _hosts(self) -> dict[str, HostRecord]:
        return msgspec.json.decode(self._hosts_file.read_bytes(), type=dict[str, HostRecord])
