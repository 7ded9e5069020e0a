#!/bin/sh
# Run the program of this file's name from lib/, on the libraries there and none of the system's.
lib=${0%/*}/lib
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/${0##*/}" "$@"
