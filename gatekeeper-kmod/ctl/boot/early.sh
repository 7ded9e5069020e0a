#!/bin/sh
# SPDX-License-Identifier: MIT
# Installed by kofferdam-ctl, and run in the initramfs before udev. dracut sources it, so no exit.
if [ "${1-}" != prereqs ]; then
	modprobe -q efivarfs || true
	/usr/lib/kofferdam/boot early || true
fi
