// Package upgrade tests that what an earlier release stored is found whole by this one.
package upgrade
