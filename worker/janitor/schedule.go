package janitor

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/robfig/cron/v3"
)

// DefaultSchedule bounds how long an overdue sandbox outlives its deadline.
const DefaultSchedule = "@every 10s"

// Schedule says when to sweep.
type Schedule = cron.Schedule

// ParseSchedule takes a cron line of five fields or six (seconds first), a descriptor such as
// "@every 30s" or "@hourly", or a plain duration.
func ParseSchedule(text string) (Schedule, error) {
	const fields = cron.SecondOptional | cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.Descriptor
	refuse := func(why any) (Schedule, error) {
		return nil, fmt.Errorf("the janitor's schedule %q: %v; try \"@every 30s\" or \"*/5 * * * *\"", text, why)
	}
	spec := strings.TrimSpace(text)
	if every, err := time.ParseDuration(strings.TrimPrefix(spec, "@every ")); err == nil {
		if every < time.Second {
			return refuse("the shortest interval is 1s")
		}
		return cron.Every(every), nil
	}
	// The parser panics on a time zone with nothing after it.
	if strings.Contains(spec, "TZ=") && !strings.Contains(spec, " ") {
		return refuse("it has only a time zone")
	}
	schedule, err := cron.NewParser(fields).Parse(spec)
	if err != nil {
		return refuse(err)
	}
	if schedule.Next(time.Now()).IsZero() {
		return refuse("that time never comes")
	}
	return schedule, nil
}

// Run sweeps at once, and then on the schedule, until ctx ends. A failed sweep is logged, and tried again.
func (j *Janitor) Run(ctx context.Context, schedule Schedule) error {
	scheduler := cron.New(cron.WithLogger(cron.DiscardLogger))
	var first sync.WaitGroup
	for _, part := range j.parts() {
		// Each part is a job of its own, so that one that is slow or stuck never delays another.
		job := cron.NewChain(cron.SkipIfStillRunning(cron.DiscardLogger)).Then(j.scheduled(ctx, part))
		scheduler.Schedule(schedule, job)
		first.Go(job.Run)
	}
	scheduler.Start()
	<-ctx.Done()
	<-scheduler.Stop().Done()
	first.Wait()
	return nil
}

// scheduled logs when a part begins to fail and when it works again, and not on every sweep between.
func (j *Janitor) scheduled(ctx context.Context, p part) cron.FuncJob {
	failing := false
	return func() {
		_, err := j.sweep(ctx, p, true)
		switch {
		case ctx.Err() != nil:
		case err != nil && !failing:
			j.config.Log.Warn("the janitor cannot finish a sweep; it will keep trying", "part", p.name, "error", err)
		case err == nil && failing:
			j.config.Log.Info("the janitor sweeps again", "part", p.name)
		}
		failing = err != nil
	}
}
