#!/bin/sh
# nats-server in the stand-in image. Debian 12 has release 2.9, which cannot sync on every write and refuses the setting.
set -eu
if [ "$1" = --config ] && packaged-nats-server --version | grep -q 'v2\.9\.'; then
	echo "nats-server 2.9 does not sync on every write: a power cut can lose accepted jobs" >&2
	sed /sync_interval/d "$2" >/tmp/nats.conf
	shift 2
	set -- --config /tmp/nats.conf "$@"
fi
exec packaged-nats-server "$@"
