#!/bin/sh
set -eu
# Each of these would contact a server, or print a notice, that the job did not ask for.
printf '%s\n' audit=false fund=false update-notifier=false >>/usr/share/nodejs/npm/npmrc

# npx looks in the project, then under npm's prefix, which is in the workspace. tsc is under /usr.
cat >/usr/local/bin/npx <<'END'
#!/bin/sh
if [ "${1-}" = tsc ]; then export NPM_CONFIG_PREFIX=/usr; fi
exec /usr/bin/npx "$@"
END
chmod +x /usr/local/bin/npx

install -m 755 node.cjs /usr/local/bin/node

echo "stage: checking"
/usr/local/bin/node -e 'process.stdout.write("")'
npm --version
tsc --version
