"""Debian's ufw and firewalld on a lab node, from their unpacked packages."""

import shutil
import subprocess
from contextlib import contextmanager

from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE
from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import require

PACKAGES = CHECKOUT / ".tools/firewalls"
BUS = """<busconfig><listen>unix:path={}</listen><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"""


class Shell:
    """Runs commands on a node as if the packages were installed. What they write goes to `folder`."""

    def __init__(self, node, folder, *packages):
        require((PACKAGES / "ufw").is_dir(), "ufw and firewalld: run scripts/install-firewalls")
        self.node, self.root = node, folder
        for package in packages:
            shutil.copytree(PACKAGES / package, folder, symlinks=True, dirs_exist_ok=True)
        for program in ("modprobe", "rmmod"):  # the machine's kernel is not theirs to change
            (folder / "usr/sbin" / program).symlink_to("/bin/true")
        mounts = [f"mount -t overlay -o lowerdir={folder}/{top}:/{top} none /{top}" for top in ("usr", "etc")]
        own = f"/etc/{packages[0]}"
        bus = f"export DBUS_SYSTEM_BUS_ADDRESS=unix:path={folder}/bus"
        self._preamble = " && ".join([*mounts, f"mount --bind {folder}{own} {own}", bus])

    def command(self, line):
        return ["unshare", "--mount", "sh", "-c", f"{self._preamble} || exit\n{line}"]

    def __call__(self, line, check=True):
        return self.node.run(*self.command(line), check=check)

    @contextmanager
    def daemon(self, line):
        with self.node.entered():
            process = subprocess.Popen(self.command(f"exec {line}"))
        try:
            yield
        finally:
            process.terminate()
            process.wait()


@contextmanager
def ufw(node, folder):
    shell = Shell(node, folder, "ufw")
    shutil.move(folder / "lib/ufw", folder / "usr/lib/ufw")
    for file in (*folder.glob("usr/share/ufw/iptables/*.rules"), folder / "usr/share/ufw/ufw.conf"):
        shutil.copy(file, folder / "etc/ufw")
    shell("ufw --force enable")
    yield shell
    node.run("sh", "-c", "nft delete table ip filter && nft delete table ip6 filter")


@contextmanager
def firewalld(node, folder):
    shell = Shell(node, folder, "firewalld", "python3-firewall", "python3-nftables")
    (folder / "bus.conf").write_text(BUS.format(folder / "bus"))
    with shell.daemon(f"dbus-daemon --nofork --config-file={folder}/bus.conf"):
        eventually((folder / "bus").exists, PATIENCE)
        with shell.daemon("firewalld --nofork --nopid --log-target=console"):
            eventually(lambda: shell("firewall-cmd --state", check=False) == "running\n", PATIENCE)
            yield shell
