// Package faults holds the tests that kill, freeze, drain and cut off real sandpit processes, one fault at a time.
package faults
