#!/usr/bin/env bash
# Like the entrypoint of a database image: changes the owner of files, then drops privileges.
set -eu
chown -R daemon /usr/sbin
touch /tmp/started
exec /usr/sbin/chroot --userspec=daemon / sleep infinity
