//go:build faults

package faults

const enabled = true
