#!/bin/bash
# SPDX-License-Identifier: MIT
# Installed by kofferdam-ctl. Puts the kernel's bundle into an image that dracut makes.
check() {
	[[ -d $dracutsysrootdir/usr/lib/kofferdam/$kernel ]]
}

installkernel() {
	hostonly='' instmods efivarfs
}

install() {
	inst_multiple chmod
	inst_script /usr/lib/kofferdam/boot
	cp -pR "$dracutsysrootdir/usr/lib/kofferdam/$kernel" "$initdir/usr/lib/kofferdam"
	chmod -x "$initdir/usr/lib/kofferdam/$kernel/kofferdam-ctl"
	inst_hook pre-udev 01 "$moddir/kofferdam.sh"
}
