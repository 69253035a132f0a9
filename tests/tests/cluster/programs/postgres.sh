#!/bin/bash
set -eu
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
export PGDATA=/data/cluster
[ -d "$PGDATA" ] || initdb --no-sync --auth=trust
exec postgres
