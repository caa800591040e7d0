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
	job := cron.NewChain(cron.SkipIfStillRunning(cron.DiscardLogger)).Then(cron.FuncJob(func() {
		if _, err := j.Sweep(ctx); err != nil && ctx.Err() == nil {
			j.config.Log.Warn("the janitor could not finish a sweep", "error", err)
		}
	}))
	scheduler.Schedule(schedule, job)
	first.Go(job.Run)
	scheduler.Start()
	<-ctx.Done()
	<-scheduler.Stop().Done()
	first.Wait()
	return nil
}
