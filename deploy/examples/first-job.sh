#!/usr/bin/env bash
# What `make run` does after the set-up: one job through NATS, a sandbox and Postgres. The argument is the program to use.
set -euo pipefail
sandpit=${1:-sandpit}
hello=$(dirname "${BASH_SOURCE[0]}")/hello.py

"$sandpit" images python >/dev/null
echo "The result, from: $sandpit run --json $hello"
"$sandpit" run --json "$hello"
echo
echo "Its row in the history, from: $sandpit jobs --limit 1"
"$sandpit" jobs --limit 1
