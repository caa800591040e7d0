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
install -m 755 tsc.cjs /usr/local/bin/sandpit-tsc
# Debian's TypeScript is older than its Node.
types=/usr/share/nodejs/typescript/lib
cat node20.d.ts >>"$types/lib.esnext.d.ts"
mkdir -p /usr/local/lib
sed -n '/^declare namespace WebAssembly {/,/^}/p' "$types/lib.dom.d.ts" | cat web.d.ts - >/usr/local/lib/web.d.ts

echo "stage: checking"
/usr/local/bin/node -e 'process.stdout.write("")'
npm --version
tsc --version
