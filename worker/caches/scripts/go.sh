#!/bin/sh
# Fills $CACHE with a module proxy's files for what go.mod and go.sum in $PROJECT name.
set -eu
mv "$PROJECT" /tmp/project
cd /tmp/project
export GOMODCACHE=/tmp/modules GOCACHE=/tmp/build GOCACHEPROG='' GOFLAGS='-mod=mod -modcacherw' GOTOOLCHAIN=local

# go.sum names all that a build, a test or `go mod tidy` reads, and does not need the folders that go.mod may point to.
if [ -s go.sum ]; then
	mkdir /tmp/sums
	cp go.sum /tmp/sums
	(
		cd /tmp/sums
		echo 'module sandpit.invalid/cache' >go.mod
		awk 'NF && $2 !~ /\/go.mod$/ { print $1 "@" $2 }' go.sum >/tmp/whole
		awk 'sub(/\/go.mod$/, "", $2) { print $1 "@" $2 }' go.sum >/tmp/described
		xargs -r go mod download </tmp/whole
		xargs -r go list -m </tmp/described
	)
fi
if [ -f go.mod ] && ! { [ -s go.sum ] && grep -q '=> *[./]' go.mod; }; then
	go mod download
	go mod graph >/dev/null
fi

if [ -d "$GOMODCACHE/cache/download" ]; then
	mv "$GOMODCACHE/cache/download" "$CACHE"
	rm -rf "$CACHE/sumdb"
	find "$CACHE" -type f \( -name '*.lock' -o -name '*.ziphash' \) -delete
fi
