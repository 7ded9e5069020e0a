#!/bin/sh
# SPDX-License-Identifier: MIT
# Installed by kofferdam-ctl. Puts the kernel's bundle into an image that initramfs-tools makes.
set -e
[ "${1-}" != prereqs ] || exit 0
. /usr/share/initramfs-tools/hook-functions
mkdir -p "$DESTDIR/usr/lib/kofferdam"
cp -p /usr/lib/kofferdam/boot "$DESTDIR/usr/lib/kofferdam"
if [ -d "/usr/lib/kofferdam/$version" ]; then
	cp -pR "/usr/lib/kofferdam/$version" "$DESTDIR/usr/lib/kofferdam"
	manual_add_modules efivarfs
fi
