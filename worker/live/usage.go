package live

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/ledger"
	"github.com/sandpit-run/sandpit/worker/live/access"
)

const (
	// A sandbox's use is read this often while it is busy, and while it is not.
	busyLook, idleLook = 5 * time.Second, 20 * time.Second
	maxSamples         = 120
	sampleTimeout      = 2 * time.Second
)

func (s *Sandbox) touch() { s.locked(func() { s.active = time.Now() }) }

// idleSince is when a job or a request last came. One that is starting, pausing or running a job is not idle.
func (s *Sandbox) idleSince() (since time.Time, idle bool) {
	s.locked(func() { since, idle = s.active, s.frozen || s.open && s.lines.running == 0 })
	return since, idle
}

// sample reads what the sandbox uses, and says when to look again.
func (s *Sandbox) sample() (next time.Duration) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), sampleTimeout)
	defer cancel()
	usage, err := s.box.Usage(ctx)
	if err != nil {
		s.sampleFromOutside()
		return busyLook
	}
	megabytes := func(bytes int64) float64 { return math.Round(float64(bytes)/(1<<20)*10) / 10 }
	now := sandboxio.Sample{
		At: time.Now().UTC(), CPUMS: s.earlierCPUMS + float64(usage.CPU.Microseconds())/1000, MemoryMB: megabytes(usage.MemoryBytes), DiskMB: megabytes(usage.DiskBytes),
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	const quietMS = 100
	if next = idleLook; now.CPUMS-s.use.CPUMS > quietMS || time.Since(s.active) < busyLook {
		next = busyLook
	}
	s.use.CPUMS, s.use.MemoryMB, s.use.DiskMB, s.use.PeakMemoryMB = now.CPUMS, now.MemoryMB, now.DiskMB, max(s.use.PeakMemoryMB, now.MemoryMB)
	s.samples = append(s.samples[max(len(s.samples)+1-maxSamples, 0):], now)
	return next
}

// sampleFromOutside keeps a sandbox from hiding its CPU time by starving or killing its guest.
func (s *Sandbox) sampleFromOutside() {
	metered, ok := s.box.Live.(runtimes.Metered)
	if !ok || metered.Meter() == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), sampleTimeout)
	defer cancel()
	if used, err := metered.Meter()(ctx); err == nil {
		s.locked(func() { s.use.CPUMS = max(s.use.CPUMS, s.earlierCPUMS+float64(used.Microseconds())/1000) })
	}
}

// reportNow does not wait for the next heartbeat, which the claim may not last until. If it fails, only the last figures are lost.
func (s *Sandbox) reportNow(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	_, _ = s.holder.config.Store.RenewSandboxes(ctx, []store.SandboxUse{s.report()}, s.holder.config.Lease)
}

func (s *Sandbox) recentUse() (samples []sandboxio.Sample) {
	s.locked(func() { samples = slices.Clone(s.samples) })
	return samples
}

func (s *Sandbox) report() (use store.SandboxUse) {
	s.locked(func() { use = s.use })
	return use
}

// usedMB is what it takes of the host's memory.
func (s *Sandbox) usedMB() (used float64) {
	s.locked(func() {
		if used = s.use.MemoryMB; s.holder.config.Offer().SandboxMemoryMB(s.request) > s.request.Limits.MemoryMB {
			used += s.use.DiskMB
		}
	})
	return used
}

// recordProcess enters a process that has ended in history, as a job of the sandbox.
func (s *Sandbox) recordProcess(process runtimes.Launched, origin access.Origin, outcome runtimes.Outcome) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), queryTimeout)
	defer cancel()
	// The id is the same on every worker, so a process is recorded once however the sandbox moves.
	sum := sha256.Sum256(fmt.Append(nil, s.claim.ID, " ", process.ID, " ", process.Started.UnixNano()))
	job := jobs.Job{
		ID: "process-" + hex.EncodeToString(sum[:12]), Queue: s.claim.Queue, Sandbox: s.claim.ID, Language: s.request.Language,
		Command: jobs.Command{Argv: process.Argv}, Cwd: process.Dir, Labels: origin.Labels,
	}
	body, _ := json.Marshal(job) // It has no field that could fail.
	job.Runtime = s.request.Runtime
	// The guest's clock is not trusted.
	submitted := time.Now().Add(-min(max(outcome.Wall, 0), 30*24*time.Hour))
	message := broker.Message{Queue: job.Queue, ID: job.ID, Body: body, Signature: origin.Signature, Submitted: submitted}
	submission := ledger.Submission{Message: message, Job: job, Fingerprint: sum[:]}
	result := submission.Result(ledger.Verdict{})
	result.QueueMS, result.Attempts = 0, 1
	s.box.Describe(outcome, &result)
	if err := s.holder.config.Control.Ledger.Record(ctx, submission, result); err != nil && !errors.Is(err, store.ErrFinished) {
		s.log.Warn("cannot record a process", "error", err)
	}
}
