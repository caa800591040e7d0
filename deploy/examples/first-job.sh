#!/usr/bin/env bash
# What `make run` does after the set-up: one job through NATS, a sandbox and Postgres. The argument is the program to use.
set -euo pipefail
sandpit=${1:-sandpit}
examples=$(realpath --relative-base=. "$(dirname "${BASH_SOURCE[0]}")")
id=first-job-$(date +%s)-$$

"$sandpit" images python >/dev/null
"$sandpit" run --id "$id" "$examples/hello.py" </dev/null
row=$("$sandpit" jobs --id "$id" | tail -n 1)
read -r _ _ _ _ status _ runtime _ ms _ <<<"$row"

echo
echo "That was $examples/hello.py: it $status in $ms ms, in a fresh $runtime sandbox, and its result is in Postgres."
echo
echo "Try next:"
suggest() { printf '  %s %-34s # %s\n' "$sandpit" "$1" "$2"; }
suggest "run -c 'print(6 * 7)'" "run code, a file or a project folder"
suggest "batch $examples/jobs.jsonl" "run many jobs"
suggest "jobs" "list what has run"
suggest "dev" "serve the HTTP API and the dashboard"
