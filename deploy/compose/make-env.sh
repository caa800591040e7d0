#!/usr/bin/env bash
# Adds random passwords to the .env that docker-compose.yml reads, or to the file named. Settings already there stay.
set -euo pipefail
file=${1:-$(dirname "${BASH_SOURCE[0]}")/../../.env}
umask 077
touch "$file"
chmod go= "$file"
[[ -z $(tail -c 1 "$file") ]] || echo >>"$file"

# add NAME BYTES
add() { grep -q "^$1=." "$file" || echo "$1=$(od -An -N"$2" -tx1 /dev/urandom | tr -d ' \n')" >>"$file"; }
add SANDPIT_NATS_PASSWORD 16
add SANDPIT_POSTGRES_PASSWORD 16
# It encrypts the secrets in Postgres, so keep it out of the database's backups.
add SANDPIT_SECRETS_KEY 32
# With its deployment given, the janitor can start and sweep while Postgres is down.
add SANDPIT_DEPLOYMENT 6
