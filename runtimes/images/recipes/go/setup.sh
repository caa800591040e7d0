#!/bin/sh
set -eu
# go finds its root through /proc, which a worker in a container cannot mount here.
GOROOT=$(readlink -f /usr/lib/go)
export GOROOT GOCACHE=/var/cache/go-build GOTOOLCHAIN=local GOGC=400
mkdir -p /usr/local/libexec

echo "stage: compiling the standard library"
go build std
go build -o /usr/local/libexec/layered-cache layered_cache.go

# go test vets all that a test imports, so that is done here for the usual imports.
mkdir /tmp/sample
cd /tmp/sample
go mod init sample
{
	echo 'package sample; import ("testing"'
	printf '_ "%s"\n' bufio container/heap container/list context encoding/json log maps math/big math/rand regexp slices sort
	echo '); func TestSample(*testing.T) {}'
} >sample_test.go
go test
echo "stage: compiling for the race detector"
go test -race -exec true
chmod -R a+rX "$GOCACHE"
