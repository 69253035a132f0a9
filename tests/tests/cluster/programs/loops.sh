#!/bin/bash
# Runs a listed and an unlisted program, each in a tight loop. The files in /tmp/loops are counters,
# with one byte per event: `allowed` and `denied` for the listed program, and `attempted` for the
# unlisted one. The unlisted program creates the file `escaped` if it ever runs.
mkdir /tmp/loops
cd /tmp/loops || exit
for name in allowed denied attempted; do : >"$name"; done
while :; do
    if /usr/bin/true; then printf . >>allowed; else printf . >>denied; fi
done &
while :; do
    /usr/bin/touch escaped
    printf . >>attempted
done 2>/dev/null
