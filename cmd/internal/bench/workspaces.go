package bench

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandpit-run/sandpit/jobs"
)

// A folder of a measured workspace has 100 files of 30 KB that do not compress.
const (
	folderFiles = 100
	folderMB    = 3
	fillFolders = `for folder in $(seq %d); do mkdir $folder; head -c 3M /dev/urandom | split -b 31458 - $folder/; done`
)

// workspaces compares jobs that continue from a large kept workspace with those that continue from an empty one.
func workspaces(ctx context.Context, s *stack) error {
	worker, err := s.service(ctx, "worker", "SANDPIT_WARM=bash")
	if err != nil {
		return err
	}
	var peaks []float64
	for _, size := range []struct {
		folders int
		bound   float64
	}{{s.count(50), 3}, {s.count(500), 10}} {
		if err := s.continueFrom(ctx, size.folders, size.bound); err != nil {
			return err
		}
		peaks = append(peaks, worker.peakMB())
		s.record(fmt.Sprintf("worker's peak after %d MB", size.folders*folderMB), worker.peakMB(), "MB")
	}
	s.record("worker's peak, the larger / the smaller", peaks[1]/peaks[0], "x", atMost(1.5))
	return nil
}

func (s *stack) continueFrom(ctx context.Context, folders int, bound float64) error {
	name := fmt.Sprintf("%d MB in %d files", folders*folderMB, folders*folderFiles)
	began := time.Now()
	large, err := s.newChain(ctx, folders)
	if err != nil {
		return err
	}
	s.record(name+": made and kept", time.Since(began).Seconds(), "s")
	empty, err := s.newChain(ctx, 0)
	if err != nil {
		return err
	}
	// This one waits for the host to unpack the layer.
	first, err := large.next(ctx, "ls")
	if err != nil {
		return err
	}
	s.record(name+": the first ls", first, "ms")
	for _, command := range []struct{ name, line string }{{"ls", "ls"}, {"an edit", "date +%N >> .log; ls"}} {
		before, err := s.storedBytes(ctx)
		if err != nil {
			return err
		}
		var onLarge, onEmpty sample
		for range s.count(30) {
			for workspace, times := range map[*chain]*sample{large: &onLarge, empty: &onEmpty} {
				// Removals end, and the pool fills.
				pause(ctx, s.window(100*time.Millisecond))
				ms, err := workspace.next(ctx, command.line)
				if err != nil {
					return err
				}
				*times = append(*times, ms)
			}
		}
		after, err := s.storedBytes(ctx)
		if err != nil {
			return err
		}
		measure := name + ": " + command.name
		s.record(measure, onLarge.median(), "ms")
		s.record(measure+", on an empty workspace", onEmpty.median(), "ms")
		s.record(measure+" / on an empty workspace", onLarge.median()/onEmpty.median(), "x", atMost(bound))
		s.record(measure+", stored by each", float64(after-before)/float64(len(onLarge))/1000, "KB", atMost(1000))
	}
	return nil
}

// chain is a row of jobs, each of which continues from the one before.
type chain struct {
	stack   *stack
	last    string
	folders int
}

func (s *stack) newChain(ctx context.Context, folders int) (*chain, error) {
	c := &chain{stack: s, folders: folders}
	_, err := c.run(ctx, fmt.Sprintf(fillFolders, folders)+"; ls", jobs.Limits{TimeoutS: 900, CPUs: 2, DiskMB: folders*folderMB*5/4 + 1})
	return c, err
}

func (c *chain) next(ctx context.Context, command string) (ms float64, err error) {
	return c.run(ctx, command, jobs.Limits{})
}

func (c *chain) run(ctx context.Context, command string, limits jobs.Limits) (ms float64, err error) {
	began := time.Now()
	result, err := c.stack.succeed(ctx, jobs.Job{Language: "bash", Command: jobs.Command{Shell: command}, Limits: limits, From: c.last, KeepWorkspace: true})
	switch ms = millisecondsSince(began); {
	case err != nil:
	case !result.Workspace.Kept:
		err = fmt.Errorf("a workspace was not kept: %s", result.Workspace.Reason)
	case strings.Count(result.Stdout, "\n") != c.folders || result.Workspace.Bytes < int64(c.folders*folderMB)<<20:
		err = fmt.Errorf("a workspace of %d folders has %d bytes, and lists %.100q", c.folders, result.Workspace.Bytes, result.Stdout)
	}
	c.last = result.ID
	return ms, err
}

// storedBytes sums all buckets.
func (s *stack) storedBytes(ctx context.Context) (total int64, err error) {
	js, err := jetstream.New(s.conn)
	if err != nil {
		return 0, err
	}
	buckets := js.ObjectStores(ctx)
	for bucket := range buckets.Status() {
		total += int64(bucket.Size())
	}
	return total, buckets.Error()
}
