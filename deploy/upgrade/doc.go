// Package upgrade tests that what an earlier release stored is found whole by this one.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package upgrade
