// Package upgrade tests that what an earlier release stored is found whole by this one.
//
// Each folder of testdata holds the rows, streams and token that a release wrote, and never changes. 14233cb was written by sandpit dev
// as built at that commit, from the ids and messages in its jobs.txt. The rows are from pg_dump --data-only --column-inserts.
package upgrade
