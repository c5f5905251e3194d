"""Runs a command of this machine under Debian 12's kernel, in an emulator without a network."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
KERNEL = (CHECKOUT / ".tools" / "kernel").resolve()  # the guest cannot follow links to the machine

# What mounting the machine's root takes, in the order of loading.
BOOT_MODULES = (
    *("virtio_ring", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio", "virtio_pci"),
    *("9pnet", "9pnet_virtio", "netfs", "fscache", "9p"),
)
GIVE_UP_SECONDS = 1800


def is_available():
    programs = ("qemu-system-x86_64", "busybox", "cpio")
    has_kernel = any(KERNEL.glob("lib/modules/*/modules.dep"))
    return platform.machine() == "x86_64" and has_kernel and all(map(shutil.which, programs))


def run_in_vm(command, directory):
    """The command's standard output, and the console, which has its errors and the kernel's."""
    (image,) = KERNEL.glob("boot/vmlinuz-*")
    output, console = directory / "output", directory / "console"
    share = "local,path=/,mount_tag=machine,readonly=on,multidevs=remap,security_model=none"
    subprocess.run(
        [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "2048"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", image, "-initrd", _build_initramfs(command, directory)),
            *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
            *("-serial", f"file:{console}", "-serial", f"file:{output}"),
            *("-virtfs", share),
        ],
        stdin=subprocess.DEVNULL,
        check=True,
        start_new_session=True,  # the scheduler shares the cores out by session
        timeout=GIVE_UP_SECONDS,
    )
    return output.read_text(), console.read_text(errors="replace")


def _build_initramfs(command, directory):
    root = directory / "initramfs"
    for folder in ("bin", "boot-modules", "lib"):
        (root / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("init"), root)
    shutil.copy(shutil.which("busybox"), root / "bin")
    modules = {path.stem: path for path in KERNEL.rglob("*.ko")}
    for order, name in enumerate(BOOT_MODULES):
        shutil.copy(modules[name], root / "boot-modules" / f"{order:02}-{name}.ko")
    (root / "lib" / "modules").symlink_to(f"/machine{KERNEL}/lib/modules")
    in_checkout = ["env", f"--chdir={CHECKOUT}", f"PATH={os.environ['PATH']}", "TMPDIR=/dev/shm", *command]
    (root / "command").write_text(f"{shlex.join(in_checkout)} >/dev/ttyS1")

    archive = directory / "initramfs.cpio"
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    pack = ["cpio", "--create", "--quiet", "--format=newc", f"--file={archive}"]
    subprocess.run(pack, input=names, text=True, cwd=root, check=True)
    return archive
