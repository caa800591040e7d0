package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// shortestWait spaces out the looks at a step, also near a limit. The spawner's are at most longestLook apart.
	shortestWait, longestLook = 10 * time.Millisecond, 50 * time.Millisecond
	// A step's pace is taken over so many of the spawner's looks.
	looksPerPace = 16
	mostStretch  = 20
)

// referee holds one step to the limits that its guest cannot measure: a timeout that leaves starved time out,
// and CPU time on gVisor.
type referee struct {
	client *Client
	exec   runtimes.Exec
	// ended is the step's, from its start until it is over or given up.
	ended chan struct{}
	// countsCPU is set if the step's CPU time is read from outside. cpuBefore is then the sandbox's at its start.
	countsCPU bool
	cpuBefore time.Duration
	// The watch may begin before the guest has reported when the step began, as it can be starved too.
	watch   runtimes.Watch
	watched bool
	began   time.Time
	// starved is the latest answer to the watch, less starvedBefore, the part from before the step began.
	starved, starvedBefore time.Duration
	// stretch is the pace that the guest was last told. paced has the times from which the next is taken.
	stretch float64
	paced   struct{ elapsed, starved time.Duration }
	// timeDue and cpuDue are when to look next, which is never after the step can reach that limit.
	timeDue, cpuDue time.Time
	// reached is the limit for which the guest has been told to stop the step.
	reached runtimes.Limit
}

// progress is a guest's report, by our clock.
type progress struct {
	began  time.Time
	asleep bool
}

// report replaces one that the referee has not taken yet. Only the goroutine that follows the stream calls it.
func (p *process) report(frame wire.Frame, launched time.Time) error {
	var told wire.Progress
	if err := frame.Decode(&told); err != nil {
		return p.client.fail(err)
	}
	select {
	case <-p.progress:
	default:
	}
	p.progress <- progress{began: time.Now().Add(-min(max(told.Elapsed, 0), time.Since(launched))), asleep: told.Asleep}
	return nil
}

func (c *Client) newReferee(ctx context.Context, exec runtimes.Exec) (r *referee, err error) {
	never := time.Now().Add(forever)
	r = &referee{client: c, exec: exec, countsCPU: exec.CPULimit > 0 && c.cpuUsed != nil, stretch: 1, timeDue: never, cpuDue: never}
	if r.countsCPU {
		r.cpuBefore, err = r.readCPU(ctx)
		r.expectCPU(0)
	}
	return r, err
}

// follow waits for the step's end, and brings that about if it must.
func (r *referee) follow(ctx context.Context, p *process) (runtimes.Outcome, error) {
	r.ended = p.ended
	if p.request.Grace > 0 {
		r.watch = runtimes.Watch{Since: time.Now(), Every: min(max(r.exec.Timeout/100, shortestWait), longestLook)}
		r.timeDue = r.watch.Since.Add(p.request.Unwatched())
	}
	for r.reached == "" && !isClosed(p.ended) && ctx.Err() == nil {
		// The end of the sandbox says more than what failed because of it.
		if err := r.next(ctx, p); err != nil && !p.endsWithin(ctx, killWait) {
			return runtimes.Outcome{}, err
		}
	}
	outcome, err := p.Wait(ctx)
	r.ended = nil
	r.watch.Rest = true
	if r.watched && err == nil {
		err = r.readStarved(ctx)
	} else if r.watched {
		// The watch on a step that was given up would go on. Ending it must not hold up the kill.
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), killWait)
		defer cancel()
		_ = r.readStarved(brief)
	}
	if err == nil && r.countsCPU {
		outcome.CPU, err = r.readCPU(ctx)
	}
	if err != nil {
		return outcome, err
	}
	return r.conclude(outcome)
}

// next waits for a report, a limit or the end, and acts on it.
func (r *referee) next(ctx context.Context, p *process) error {
	timer := time.NewTimer(min(time.Until(r.timeDue), time.Until(r.cpuDue)))
	defer timer.Stop()
	select {
	case <-p.ended:
		return nil
	case <-ctx.Done():
		return nil
	case told := <-p.progress:
		r.watch.Rest = told.asleep
		return r.checkTime(ctx, p, told.began)
	case <-timer.C:
	}
	if r.timeDue.Before(r.cpuDue) {
		return r.checkTime(ctx, p, r.began)
	}
	used, err := r.readCPU(ctx)
	if r.expectCPU(used); err != nil || used <= r.exec.CPULimit {
		return err
	}
	return r.stop(ctx, p, runtimes.LimitCPU)
}

// checkTime is given when the step began, or the zero time if that is not known yet.
func (r *referee) checkTime(ctx context.Context, p *process, began time.Time) error {
	// The answer comes later, and so covers all the time up to now.
	now := time.Now()
	r.timeDue = now.Add(forever)
	if err := r.readStarved(ctx); err != nil || began.IsZero() {
		return err
	}
	if r.began.IsZero() {
		r.began, r.starvedBefore = began, min(max(0, began.Sub(r.watch.Since)), r.starved)
		r.starved -= r.starvedBefore
	}
	elapsed := now.Sub(r.began)
	left := r.exec.Timeout + r.starved - elapsed
	if left <= 0 {
		return r.stop(ctx, p, runtimes.LimitTime)
	}
	if !r.watch.Rest {
		left = min(left, looksPerPace*r.watch.Every)
	}
	r.timeDue = now.Add(max(left, shortestWait))
	r.tellPace(p, elapsed)
	return nil
}

// tellPace sends nothing on an idle host.
func (r *referee) tellPace(p *process, elapsed time.Duration) {
	span, starved := elapsed-r.paced.elapsed, r.starved-r.paced.starved
	stretch := 1.0
	switch {
	case r.watch.Rest:
	case span < looksPerPace*r.watch.Every/2:
		return
	default:
		stretch = max(1, float64(span)/float64(max(span-starved, span/mostStretch)))
	}
	r.paced.elapsed, r.paced.starved = elapsed, r.starved
	if change := stretch / r.stretch; max(change, 1/change) > 1.5 {
		r.stretch = stretch
		// The step may have ended, and any other failure ends the sandbox.
		go func() {
			_, _ = r.client.ask(context.Background(), wire.KindPace, wire.Pace{ID: p.ID(), Stretch: stretch})
		}()
	}
}

// conclude gives the same verdict, however the race between the program's end and the last look went.
func (r *referee) conclude(outcome runtimes.Outcome) (runtimes.Outcome, error) {
	// The report of the step's start may have come late, or not been read. So starvedBefore may be the step's own.
	holdsClock, over := !r.watch.Since.IsZero(), outcome.Wall-r.exec.Timeout
	late := holdsClock && over > r.starved+r.starvedBefore
	if holdsClock && !late {
		r.starved = max(r.starved, over)
	}
	if outcome.Starved = r.starvedDuring(outcome, late); r.client.cpuUsed != nil && !r.countsCPU {
		// gVisor counts a wait for a CPU as use of it.
		const quotaPeriod = 100 * time.Millisecond
		outcome.CPU = min(outcome.CPU, time.Duration(float64(outcome.Wall-outcome.Starved+quotaPeriod)*r.client.size.CPUs))
	}
	switch {
	case outcome.Limit == runtimes.LimitMemory:
	case r.exec.CPULimit > 0 && outcome.CPU > r.exec.CPULimit:
		outcome.Limit, outcome.ExitCode, outcome.Signal = runtimes.LimitCPU, 0, "SIGKILL"
	case late:
		outcome.Limit, outcome.ExitCode, outcome.Signal = runtimes.LimitTime, 0, "SIGKILL"
	case outcome.Limit == runtimes.LimitTime && r.reached == "" && outcome.Starved > 0:
		// The guest has ended it, at the end of its grace.
		return outcome, fmt.Errorf("%w: it kept a step from CPU for %s, and the most that is allowed for is %s",
			runtimes.ErrStarved, outcome.Starved.Round(time.Millisecond), r.exec.MostStarved)
	}
	return outcome, nil
}

// starvedDuring takes out what the watch has counted since the step's end, while the guest cleared up and replied.
// That is an estimate, so it decides nothing, and is made to agree with the verdict.
func (r *referee) starvedDuring(outcome runtimes.Outcome, late bool) time.Duration {
	starved, over := min(r.starved, outcome.Wall), max(0, outcome.Wall-r.exec.Timeout)
	switch elapsed := time.Since(r.began); {
	case late || (outcome.Limit == runtimes.LimitTime && r.reached == runtimes.LimitTime):
		return min(starved, over)
	case r.began.IsZero() || elapsed <= outcome.Wall:
		return starved
	default:
		return min(starved, max(time.Duration(float64(r.starved)*float64(outcome.Wall)/float64(elapsed)), over))
	}
}

// read asks again for as long as the step runs, since a Docker that stalls, or a pause of this process, must not cost the job.
func (r *referee) read(ctx context.Context, ask func(context.Context) (time.Duration, error)) (time.Duration, error) {
	for {
		running := r.ended != nil && !isClosed(r.ended)
		patient, cancel := context.WithTimeout(ctx, r.client.patience)
		deadline, _ := patient.Deadline()
		value, err := ask(patient)
		if cancel(); err == nil || !running || ctx.Err() != nil || time.Now().Before(deadline) {
			return value, err
		}
	}
}

func (r *referee) readStarved(ctx context.Context) error {
	r.watched = true
	starved, err := r.read(ctx, func(ctx context.Context) (time.Duration, error) { return r.client.starved(ctx, r.watch) })
	if err != nil {
		return fmt.Errorf("read the step's starved time: %w", err)
	}
	r.starved = max(0, starved-r.starvedBefore)
	return nil
}

// readCPU gives what the step has used.
func (r *referee) readCPU(ctx context.Context) (time.Duration, error) {
	used, err := r.read(ctx, r.client.cpuUsed)
	if err != nil {
		return 0, fmt.Errorf("read the sandbox's CPU time: %w", err)
	}
	return used - r.cpuBefore, nil
}

func (r *referee) expectCPU(used time.Duration) {
	r.cpuDue = time.Now().Add(max(time.Duration(float64(r.exec.CPULimit-used)/max(1, r.client.size.CPUs)), shortestWait))
}

// stop tells the guest to end the step.
func (r *referee) stop(ctx context.Context, p *process, limit runtimes.Limit) error {
	r.reached = limit
	go r.client.expect(p.ended)
	for {
		_, err := r.client.ask(ctx, wire.KindStop, wire.Stop{ID: p.ID(), Limit: limit})
		// The guest knows no step that has ended, or that is yet to start.
		if !errors.Is(err, os.ErrProcessDone) || p.endsWithin(ctx, shortestWait) {
			return err
		}
	}
}

// endsWithin also reports true once ctx has ended.
func (p *process) endsWithin(ctx context.Context, wait time.Duration) bool {
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-timer.C:
		return isClosed(p.ended)
	case <-p.ended:
	case <-ctx.Done():
	}
	return true
}
