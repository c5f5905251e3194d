"""Runs a command in the checkout under one of Debian's kernels, in an emulator without a network."""

import compileall
import lzma
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

from control.lab import sandbox
from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import require

TOOLS = (CHECKOUT / ".tools").resolve()  # the guest cannot follow links to the machine

# The emulator's command, and the guest's name for its serial port. The features that are off emulate slowly.
ARCHITECTURES = {
    "amd64": ("qemu-system-x86_64 -cpu max,erms=off,fsrm=off,la57=off", "ttyS0"),
    "arm64": ("qemu-system-aarch64 -machine virt -cpu neoverse-n1", "ttyAMA0"),
}
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")  # what mounting the machine's files takes
GIVE_UP_SECONDS = 2400
_FOR_SPEED = "mitigations=off norandmaps"  # at a new address, a library would be translated anew
_GUEST_MARK = "dataplane.guest=1"  # on the kernel's command line


class GuestResult(NamedTuple):
    """How a command in the guest ended.

    `status` is None if the kernel stopped first. The console has the command's errors and the kernel's.
    """

    status: int | None
    output: str
    console: str


class Guest(NamedTuple):
    """An emulated machine. On amd64 it runs this machine's programs, and otherwise those in .tools/roots.

    One that `counts_instructions` has one core, and its clocks advance by a nanosecond for each instruction.
    """

    kernel: str
    architecture: str = "amd64"
    counts_instructions: bool = False
    modules: tuple[str, ...] = ()  # that the kernel would not load by itself

    @property
    def needs(self):
        scripts = [f"scripts/install-test-kernel {self.kernel} {self.architecture}"]
        scripts += [] if self._is_native else [f"scripts/install-{self.architecture}-root"]
        return f"QEMU and Linux {self.kernel} for {self.architecture}: run {' and '.join(scripts)}"

    def is_available(self) -> bool:
        emulator = ARCHITECTURES[self.architecture][0].split()[0]
        has_programs = platform.machine() == "x86_64" if self._is_native else True
        has_kernel = any(self._kernel_files.glob("lib/modules/*/modules.dep"))
        return has_programs and has_kernel and self._busybox.exists() and bool(shutil.which(emulator))

    def sandboxed(self, *arguments: str) -> list[str]:
        """The command that runs the guest's Python with these arguments, in a lab's sandbox."""
        python = sys.executable if self._is_native else "/usr/bin/python3"
        return [python if word == sys.executable else word for word in sandbox.wrap([python, *arguments])]

    def run(self, command: list[str], directory: Path) -> GuestResult:
        """Boot the guest and run a command. Meanwhile `directory` has its `console` and `results/output`."""
        (image,) = self._kernel_files.glob("boot/vmlinuz-*")
        emulator, serial_port = ARCHITECTURES[self.architecture]
        results, console = directory / "results", directory / "console"
        results.mkdir()
        for package in ("control", "dataplane", "tests/harness"):  # or each of the guest's processes would
            compileall.compile_dir(CHECKOUT / package, quiet=2)
        subprocess.run(
            [
                *emulator.split(),
                *("-accel", "tcg", "-m", "2048"),
                *(("-icount", "shift=0") if self.counts_instructions else ("-smp", str(_cores()))),
                *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
                *("-kernel", image, "-initrd", self._build_initramfs(command, directory)),
                *("-append", f"console={serial_port} quiet panic=-1 {_FOR_SPEED} {_GUEST_MARK}"),
                *("-serial", f"file:{console}"),
                *(
                    "-virtfs",
                    "local,path=/,mount_tag=machine,readonly=on,multidevs=remap,security_model=none",
                ),
                *("-virtfs", f"local,path={results},mount_tag=results,security_model=none"),
            ],
            stdin=subprocess.DEVNULL,
            check=True,
            start_new_session=True,  # the scheduler shares the cores out by session
            timeout=GIVE_UP_SECONDS,
        )
        status, output = _text(results / "status"), _text(results / "output")
        return GuestResult(int(status) if status else None, output, _text(console))

    def run_tests(self, arguments, directory):
        """Run pytest in the guest, and fail unless all of its tests pass."""
        require(self.is_available(), self.needs)
        environment = ("CI=true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1")  # no skips, and a quicker start
        options = ("-p", "xdist.plugin", "-p", "no:cacheprovider", "--tb=short")
        outcome = self.run(
            ["env", *environment, *self.sandboxed("-m", "pytest", *options, *arguments)], directory
        )
        print(outcome.console, outcome.output, sep="\n")
        assert outcome.status == 0

    @property
    def _is_native(self):
        return self.architecture == "amd64"

    @property
    def _kernel_files(self):
        return TOOLS / "kernels" / f"{self.kernel}-{self.architecture}"

    @property
    def _root(self):
        return Path("/") if self._is_native else TOOLS / "roots" / self.architecture

    @property
    def _busybox(self):
        return self._root / "bin" / "busybox"

    def _build_initramfs(self, command, directory):
        root = directory / "initramfs"
        for folder in ("bin", "boot-modules", "lib"):
            (root / folder).mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("init"), root)
        shutil.copy(self._busybox, root / "bin")
        for order, module in enumerate(_boot_modules(self._kernel_files)):
            content = module.read_bytes()
            unpacked = lzma.decompress(content) if module.suffix == ".xz" else content
            (root / "boot-modules" / f"{order:02}.ko").write_bytes(unpacked)
        (root / "lib" / "modules").symlink_to(f"/machine{self._kernel_files}/lib/modules")
        checkout, path = CHECKOUT, os.environ["PATH"]
        if not self._is_native:
            checkout, path = Path("/checkout"), "/usr/sbin:/usr/bin:/sbin:/bin"
        in_checkout = ["/usr/bin/env", f"--chdir={checkout}", f"PATH={path}", "TMPDIR=/dev/shm", *command]
        job = {"root": self._root, "checkout": CHECKOUT, "command": shlex.join(in_checkout)}
        job["modules"] = " ".join(self.modules)
        (root / "job").write_text(
            "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in job.items())
        )

        archive = directory / "initramfs.cpio"
        names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
        pack = ["cpio", "--create", "--quiet", "--format=newc", f"--file={archive}"]
        subprocess.run(pack, input=names, text=True, cwd=root, check=True)
        return archive


def is_guest() -> bool:
    return _GUEST_MARK in Path("/proc/cmdline").read_text().split()


def _cores():
    """One for a guest that shares the machine. With two, each would spin while the other is not running."""
    return 1 if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) > 1 else 2


def _boot_modules(kernel_files):
    """The boot modules that are not built in, each after those that it depends on."""
    (index,) = kernel_files.glob("lib/modules/*/modules.dep")
    needs = {line.partition(":")[0]: line.split()[1:] for line in index.read_text().splitlines()}

    def with_needs(module):
        for needed in needs[module]:
            yield from with_needs(needed)
        yield index.parent / module

    wanted = (module for module in needs if Path(module).name.partition(".")[0] in BOOT_MODULES)
    return dict.fromkeys(each for module in wanted for each in with_needs(module))


def _text(file):
    return file.read_text(errors="replace") if file.exists() else ""


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--kernel", default="6.12", show_default=True)
@click.option("--architecture", type=click.Choice(ARCHITECTURES), default="amd64", show_default=True)
@click.argument("command", nargs=-1, required=True)
def main(kernel, architecture, command):
    """Run COMMAND as a guest's root, and print its output and the console when it has ended."""
    guest = Guest(kernel, architecture)
    if not guest.is_available():
        raise click.ClickException(f"this needs {guest.needs}")
    with tempfile.TemporaryDirectory(prefix="guest-") as directory:
        click.echo(f"Meanwhile: tail -F {directory}/console {directory}/results/output", err=True)
        outcome = guest.run(command, Path(directory))
    click.echo(outcome.console, err=True, nl=False)
    click.echo(outcome.output, nl=False)
    sys.exit(1 if outcome.status is None else outcome.status)


if __name__ == "__main__":
    main()
