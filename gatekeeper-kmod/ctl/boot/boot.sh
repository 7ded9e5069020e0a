#!/bin/sh
# SPDX-License-Identifier: MIT
# Installed by kofferdam-ctl. `boot STAGE` hands over to the bundle of the running kernel.
say() {
	echo "kofferdam: $1" >&2
	echo "<4>kofferdam: $1" >/dev/kmsg
}
read -r release </proc/sys/kernel/osrelease
read -r options </proc/cmdline
ctl=/usr/lib/kofferdam/$release/kofferdam-ctl

# A crash kernel never finishes its boot, and would leave the mark of a failed one.
[ ! -e /proc/vmcore ] || exit 0
case " $options " in *" kofferdam=off "*)
	[ "$1" != late ] || say "not applied, since the kernel was booted with kofferdam=off"
	exit 0
	;;
esac
if [ -e "$ctl" ]; then
	# dracut would strip it, and so change its hash, if it were executable in the image.
	[ -x "$ctl" ] || chmod +x "$ctl"
	exec "$ctl" boot "$1"
fi
[ "$1" = late ] || exit 0
say "not applied, since the installed bundles are for other kernels; run kofferdam retrofit for $release, and install that"
exit 3
