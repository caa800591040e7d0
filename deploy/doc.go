// Package deploy holds the tests of the ways to install Sandpit: the set-up script, the archive, go install, Compose
// and the systemd units.
//
// Internal to Sandpit: only jobs and jobs/queue are offered to users.
package deploy
