//go:build !faults

// Package faults lets tests kill a worker at an exact point, or break one of its rules to show that the
// chaos checker notices. It wraps the worker's broker and store, and only in a build with the tag "faults".
package faults

import "github.com/sandpit-run/sandpit/worker"

// Inject does nothing in this build.
func Inject(*worker.Config) {}
