#!/bin/sh
set -eu
# Each of these would contact a server, or print a notice, that the job did not ask for.
printf '%s\n' audit=false fund=false update-notifier=false >>/usr/share/nodejs/npm/npmrc

echo "stage: checking"
npm --version
tsc --version
