// Command sandpit runs untrusted code in sandboxes. It is the worker, the gateway and their client.
//
// This package holds settings and wiring: a file for each subcommand.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	// With this a closed pipe is an error of the write, so that a command can still clean up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	os.Exit(Run(interruptible(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// interruption is why the context ended, if a signal ended it.
type interruption struct{ signal syscall.Signal }

func (i interruption) Error() string { return "stopped by a signal: " + i.signal.String() }
func (i interruption) exitCode() int { return exitSignalled + int(i.signal) }

// interruptible ends at the first signal. The second ends the process.
func interruptible() context.Context {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(signals, syscall.SIGHUP)
	}
	ctx, stop := context.WithCancelCause(context.Background())
	go func() {
		stop(interruption{(<-signals).(syscall.Signal)})
		os.Exit(interruption{(<-signals).(syscall.Signal)}.exitCode())
	}()
	return ctx
}
