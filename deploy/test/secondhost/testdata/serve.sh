#!/usr/bin/env bash
# Runs as root in the emulated host, and does what the test asks over a serial port.
# A request is a line with a user and a script. Its answer is a line with the status, stdout and stderr.
# All but the user and the status are in base64.
port=/dev/virtio-ports/test
until [[ -e $port ]]; do sleep 1; done
exec 3<>"$port"
echo ready >&3
while read -r user script <&3; do
	base64 --decode <<<"$script" >/run/script
	# The folder /opt has the programs. They get the environment of a login.
	# shellcheck disable=SC2016 # the login shell expands it
	runuser --login "$user" --command 'PATH=/opt:$PATH bash -euo pipefail /run/script' </dev/null >/run/stdout 2>/run/stderr 3>&-
	echo "$? $(base64 --wrap=0 /run/stdout) $(base64 --wrap=0 /run/stderr)" >&3
done
