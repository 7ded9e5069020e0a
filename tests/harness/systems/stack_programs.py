"""The programs that the scenarios run. They are Debian 12's, whatever the host is.

A newer mkfs would make file systems that 6.1 cannot mount, and installing these packages would
start servers on the host.
"""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from kofferdam.support import cache, host
from kofferdam.validation.guests import debian
from kofferdam.validation.guests.initramfs import Initramfs
from kofferdam.validation.guests.programs import LIBRARIES, LOADER, SUITE

# By package. Those that every guest has are here too, since these libraries replace the host's.
PROGRAMS = {
    "busybox-static": "busybox",
    "dash": "dash",
    "kmod": "kmod",
    "attr": "getfattr setfattr",
    "btrfs-progs": "btrfs mkfs.btrfs",
    "conntrack": "conntrack",
    "cryptsetup-bin": "cryptsetup integritysetup veritysetup",
    "dmsetup": "dmsetup",
    "dosfstools": "fsck.vfat mkfs.vfat",
    "e2fsprogs": "e2fsck mkfs.ext4 resize2fs",
    "erofs-utils": "mkfs.erofs",
    "exfatprogs": "fsck.exfat mkfs.exfat",
    "f2fs-tools": "fsck.f2fs mkfs.f2fs",
    "fuse2fs": "fuse2fs",
    "iproute2": "ip ss tc",
    "ipset": "ipset",
    "iptables": "iptables-legacy-restore iptables-nft",
    "ipvsadm": "ipvsadm",
    "lvm2": "lvm",
    "mdadm": "mdadm",
    "nbd-client": "nbd-client",
    "nbd-server": "nbd-server",
    "netbase": "",
    "nfs-common": "mount.nfs",
    "nfs-kernel-server": "exportfs rpc.mountd rpc.nfsd",
    "nftables": "nft",
    "rpcbind": "rpcbind",
    "squashfs-tools": "mksquashfs",
    "thin-provisioning-tools": "cache_check thin_check",
    "util-linux": "fallocate flock",
    "wireguard-tools": "wg",
    "xfsprogs": "mkfs.xfs xfs_io xfs_repair",
}
PLACES = {"busybox": "bin/busybox", "dash": "bin/sh"}
# What the programs open by name.
FILES = (
    *("etc/mke2fs.conf", "etc/netconfig", "etc/protocols", "etc/rpc", "etc/services"),
    *("lib/x86_64-linux-gnu/libgcc_s.so.1", "usr/lib/x86_64-linux-gnu/xtables"),
)


def _gather(folder: Path) -> None:
    def put(source: Path, name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / name)

    with host.scratch() as root:
        archive = debian.Archive.open(SUITE)
        archive.unpack(archive.closure(PROGRAMS, lambda n: n.startswith(("lib", "zlib"))), root)
        for link in root.rglob("*"):
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(root / target.relative_to("/"))
        loader = root / LIBRARIES[0] / LOADER
        libraries = os.pathsep.join(str(root / name) for name in LIBRARIES)
        folders = [root / name for name in ("bin", "sbin", "usr/bin", "usr/sbin")]
        put(loader, f"lib64/{LOADER}")
        for name in " ".join(PROGRAMS.values()).split():
            path = next(each / name for each in folders if (each / name).exists())
            put(path, PLACES.get(name, f"usr/bin/{name}"))
            if name != "busybox":
                listing = host.run(str(loader), "--library-path", libraries, "--list", path)
                for library in map(Path, re.findall(r"=> (/.+) \(0x", listing)):
                    put(library, f"{LIBRARIES[0]}/{library.name}")
        for name in FILES:
            put(root / name, name)


def add_to(root: Initramfs) -> None:
    folder = host.cached(f"programs/stacks-{cache.digest(PROGRAMS, FILES)[:16]}", _gather)
    for path in folder.iterdir():
        root.copy(path, path.name)
