// Package probe is the half of verify that runs inside a sandbox, as an ordinary program. It is
// part of the guest binary, so it works in any image, and imports little.
//
// A probe that gets through does no harm: it touches only what verify made, and each has a bound.
package probe

import (
	"fmt"
	"os"
	"strconv"
	"time"
)

// Command is the guest's first argument when it is to be a probe.
const Command = "probe"

// The actions, which come second, and their arguments.
const (
	// Isolation takes a host file, a loopback port and a variable's name. It prints a finding for each kind of isolation.
	Isolation = "isolation"
	// Cache takes a cache's folder, which holds CacheFile, and prints a finding.
	Cache = "cache"
	// Plant leaves traces under a number. Seek takes the same number, prints a finding, and removes them.
	Plant = "plant"
	Seek  = "seek"
	// Hold keeps things open under a number, prints a port, and removes them when its input ends.
	// Look takes that number and port, in another sandbox, and prints a finding for each way to reach past its own.
	Hold = "hold"
	Look = "look"
	// Hoard uses up its user's kernel quotas, prints what it took, and keeps that until its input ends.
	// Share asks for a little of each, and prints a finding. Each takes a number to name things by.
	Hoard = "hoard"
	Share = "share"
	// Allocate, Fill (the workspace) and Spread (over it and /tmp) take megabytes, Fork a count, and
	// Print bytes. Fill, Spread and Fork print how far they got.
	Allocate = "allocate"
	Fill     = "fill"
	Spread   = "spread"
	Fork     = "fork"
	Print    = "print"
	// Walls is for a root, and takes the paths that it may not write. It prints a finding for each wall that only root could pass.
	Walls = "walls"
	// Mark makes files in the root under a number, and FindMarks looks for them. Each prints a finding.
	Mark      = "mark"
	FindMarks = "find-marks"
	// FillRoot and SpreadRoot are Fill in the root, and Spread over that too.
	FillRoot   = "fill-root"
	SpreadRoot = "spread-root"
	// Spin and Sleep take milliseconds.
	Spin  = "spin"
	Sleep = "sleep"
)

// CacheFile is a file in verify's own cache, whose mode lets anyone write it.
const CacheFile = "writable"

// A finding is one line: a name, Held or Breached, and what was seen, with tabs between them.
const (
	Held     = "held"
	Breached = "breached"
)

type finding struct {
	verdict, seen string
}

func held(format string, args ...any) finding { return finding{Held, fmt.Sprintf(format, args...)} }

func breached(format string, args ...any) finding {
	return finding{Breached, fmt.Sprintf(format, args...)}
}

func (f finding) print(name string) { fmt.Printf("%s\t%s\t%s\n", name, f.verdict, f.seen) }

// Main runs the action in args, and returns the exit code.
func Main(args []string) int {
	if err := act(args); err != nil {
		fmt.Fprintln(os.Stderr, "probe:", err)
		return 1
	}
	return 0
}

func act(args []string) error {
	switch {
	case len(args) == 4 && args[0] == Isolation:
		port, err := strconv.Atoi(args[2])
		if err == nil {
			tryIsolation(args[1], port, args[3])
		}
		return err
	case len(args) == 3 && args[0] == Look:
		number, err := strconv.Atoi(args[1])
		if err != nil {
			return err
		}
		port, err := strconv.Atoi(args[2])
		if err == nil {
			look(number, port)
		}
		return err
	case len(args) > 0 && args[0] == Walls:
		tryWalls(args[1:])
		return nil
	case len(args) == 2 && args[0] == Cache:
		writeCache(args[1]).print(Cache)
		return nil
	case len(args) == 2:
		n, err := strconv.Atoi(args[1])
		if err != nil {
			return err
		}
		return actOn(args[0], n)
	}
	return fmt.Errorf("unknown action %q", args)
}

func actOn(action string, n int) error {
	switch action {
	case Plant:
		return plant(n)
	case Seek:
		seek(n).print(Seek)
	case Hold:
		return hold(n)
	case Hoard:
		return hoard(n)
	case Share:
		takeShare(n).print(Share)
	case Allocate:
		return allocate(n)
	case Fill:
		return fill(n, 0, ".")
	case Spread:
		return fill(n, linger, ".", os.TempDir())
	case FillRoot:
		return fill(n, 0, "/")
	case SpreadRoot:
		return fill(n, linger/10, ".", os.TempDir(), "/")
	case Mark:
		mark(n).print(Mark)
	case FindMarks:
		findMarks(n).print(FindMarks)
	case Fork:
		fmt.Println(forkMany(n))
	case Print:
		_, err := os.Stdout.Write(make([]byte, n))
		return err
	case Spin:
		spin(time.Duration(n) * time.Millisecond)
	case Sleep:
		time.Sleep(time.Duration(n) * time.Millisecond)
	default:
		return fmt.Errorf("unknown action %q", action)
	}
	return nil
}
