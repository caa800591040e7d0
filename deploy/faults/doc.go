// Package faults holds the tests that kill, freeze, drain and cut off real sandpit processes, one fault at a time.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package faults
