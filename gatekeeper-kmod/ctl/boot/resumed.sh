#!/bin/sh
# SPDX-License-Identifier: MIT
# Installed by kofferdam-ctl. A boot that resumes from hibernation ends here, and has succeeded.
[ "$1" != post ] || exec /usr/lib/kofferdam/boot done
