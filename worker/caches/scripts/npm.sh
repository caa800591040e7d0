#!/bin/sh
# Fills $CACHE with npm's own cache of what the files in $PROJECT need.
set -eu
mv "$PROJECT" /tmp/project
cd /tmp/project
export NPM_CONFIG_CACHE="$CACHE" NPM_CONFIG_LOGS_DIR=/tmp/npm-logs NPM_CONFIG_IGNORE_SCRIPTS=true NPM_CONFIG_FETCH_RETRIES=1 \
	NPM_CONFIG_AUDIT=false NPM_CONFIG_FUND=false NPM_CONFIG_UPDATE_NOTIFIER=false

lock=
for name in package-lock.json npm-shrinkwrap.json; do
	if [ -f "$name" ]; then lock=$name; fi
done

if [ -z "$lock" ]; then
	npm install
else
	# A lock file repeats the manifests of the project and its workspaces, so those need not be given.
	node - "$lock" <<'END'
const fs = require("fs");
const lock = JSON.parse(fs.readFileSync(process.argv[2], "utf8"));
for (const [dir, manifest] of Object.entries(lock.packages ?? {})) {
  const file = `${dir || "."}/package.json`;
  if (!dir.split("/").includes("node_modules") && !fs.existsSync(file)) {
    fs.mkdirSync(dir || ".", { recursive: true });
    fs.writeFileSync(file, JSON.stringify(manifest));
  }
}
END
	npm ci
fi
if [ -d "$CACHE/_cacache/index-v5" ]; then
	rm -rf "$CACHE/_cacache/tmp" "$CACHE/_logs" "$CACHE/_update-notifier-last-checked"
	mv "$SCRIPTS/npm-preload.cjs" "$CACHE"
fi
