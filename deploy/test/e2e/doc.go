// Package e2e tests the sandpit program as its users run it.
package e2e
