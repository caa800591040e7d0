//go:build !faults

// Package inject lets tests kill a worker at an exact point, or break one of its rules to show that the
// chaos checker notices. It wraps the worker's broker and store, and only in a build with the tag "faults".
package inject

import "github.com/sandpit-run/sandpit/worker"

// Fault does nothing in this build.
func Fault(*worker.Config) {}
