//go:build !faults

package faults

const enabled = false
