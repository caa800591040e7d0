// Package e2e tests the sandpit program as its users run it.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package e2e
