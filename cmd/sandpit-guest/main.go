//go:build linux

// Sandpit-guest is the first process of every sandbox. A worker starts it, and talks to it on its
// standard input and output. It is also the spawner of cells. Build it with CGO_ENABLED=0, so that it runs in any image.
package main

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/cell/spawner"
	"github.com/sandpit-run/sandpit/runtimes/guest/agent"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

func main() {
	if len(os.Args) > 1 && os.Args[1] == probe.Command {
		os.Exit(probe.Main(os.Args[2:]))
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "sandpit-guest:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if vminit.IsInit() {
		stream, err := vminit.Enter()
		if err != nil {
			return err
		}
		return agent.Serve(stream)
	}
	if len(args) == 2 && args[0] == cell.SpawnerArg {
		return spawner.Run(args[1])
	}
	if len(args) == 2 && args[0] == cell.LayerArg {
		return spawner.WorkOnLayer(args[1])
	}
	serve := agent.Serve
	if slices.Equal(args, []string{cell.TunnelArg}) {
		serve = spawner.Tunnel
	} else if !slices.Equal(args, []string{wire.ServeArg}) {
		return errors.New("workers start this program inside sandboxes; keep it beside sandpit, and run that")
	}
	stream, err := agent.Stdio()
	if err != nil {
		return err
	}
	return serve(stream)
}
