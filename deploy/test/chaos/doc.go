// Package chaos holds the test that sends jobs through three workers and a NATS cluster while it breaks them, and the
// checker that then holds the outcome against Sandpit's promise. `make chaos` runs its long form.
package chaos
