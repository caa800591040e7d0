// Package deploy holds the tests of the ways to install Sandpit: the set-up script, the archive, go install, Compose
// and the systemd units.
package deploy
