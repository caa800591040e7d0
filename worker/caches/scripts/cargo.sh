#!/bin/sh
# Fills $CACHE with the crates that the files in $PROJECT need, and a cargo home that points to them.
set -eu
mv "$PROJECT" /tmp/project
cd /tmp/project
export CARGO_HOME=/tmp/cargo CARGO_NET_RETRY=1 CARGO_TERM_PROGRESS_WHEN=never
mkdir -p "$CARGO_HOME" "$CACHE/home" src
touch src/lib.rs

if [ -n "$REGISTRY" ]; then
	printf '[source.crates-io]\nreplace-with = "given"\n[source.given]\nregistry = "sparse+%s/"\n' "${REGISTRY%/}" >"$CARGO_HOME/config.toml"
fi

# A manifest made from the lock file needs none of the project's members, targets or path dependencies.
if [ -f Cargo.lock ] && ! { [ -f Cargo.toml ] && grep -q '^source = "git+' Cargo.lock; }; then
	if grep -q '^source = "git+' Cargo.lock; then
		echo "Cargo.lock has git dependencies, so Cargo.toml must lie beside it" >&2
		exit 1
	fi
	awk -F'"' '
		BEGIN { print "[package]\nname = \"sandpit-cache\"\nversion = \"0.0.0\"\nedition = \"2021\"\n[dependencies]" }
		/^name = / { name = $2 }
		/^version = / { version = $2; sub(/\+.*/, "", version) }
		/^source = / { printf "crate%d = { package = \"%s\", version = \"=%s\", default-features = false }\n", ++n, name, version }
	' Cargo.lock >Cargo.toml
fi

cargo vendor --respect-source-config --versioned-dirs vendor >/tmp/config.toml
if [ -d vendor ]; then
	mv vendor "$CACHE/vendor"
	mv /tmp/config.toml "$CACHE/home/config.toml"
fi
