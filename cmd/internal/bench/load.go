package bench

import (
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// sample is a set of measurements. Its quantiles are NaN while it is empty.
type sample []float64

// quantile is by nearest rank.
func (s sample) quantile(q float64) float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	return slices.Sorted(slices.Values(s))[max(int(math.Ceil(q*float64(len(s))))-1, 0)]
}

func (s sample) median() float64 { return s.quantile(0.5) }

func (s sample) sum() (total float64) {
	for _, value := range s {
		total += value
	}
	return total
}

func millisecondsSince(began time.Time) float64 {
	return float64(time.Since(began)) / float64(time.Millisecond)
}

// trial runs the program with the given number, checks its output, and gives the milliseconds that it took.
type trial func(ctx context.Context, number int) (ms float64, err error)

// paced starts a trial at each interval, whether or not the one before has ended.
func paced(ctx context.Context, count int, interval time.Duration, try trial) (sample, error) {
	const anyWidth = -1
	return trials(ctx, count, anyWidth, interval, try)
}

// together runs count trials, width at a time, and gives their times.
func together(ctx context.Context, count, width int, try trial) (sample, error) {
	return trials(ctx, count, width, 0, try)
}

func trials(ctx context.Context, count, width int, interval time.Duration, try trial) (sample, error) {
	times := make(sample, count)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(width)
	began := time.Now()
	for i := range count {
		pause(ctx, time.Until(began.Add(time.Duration(i+1)*interval)))
		group.Go(func() (err error) {
			if err = ctx.Err(); err == nil {
				times[i], err = try(ctx, i)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return times, nil
}

// elapsed is the seconds that together takes.
func elapsed(ctx context.Context, count, width int, try trial) (float64, error) {
	began := time.Now()
	_, err := together(ctx, count, width, try)
	return time.Since(began).Seconds(), err
}

// uncounted is the first part of a sustained run, in which a warm pool drains.
func uncounted(duration time.Duration) time.Duration { return duration / 3 }

// sustained keeps width trials going, and gives their rate a second.
func sustained(ctx context.Context, width int, duration time.Duration, try trial) (float64, error) {
	var numbers atomic.Int64
	from := time.Now().Add(uncounted(duration))
	until := time.Now().Add(duration)
	// A trial that straddles an edge counts by its share, so slow ones are not rounded away.
	shares := make(sample, width)
	group, ctx := errgroup.WithContext(ctx)
	for lane := range width {
		group.Go(func() error {
			for began := time.Now(); began.Before(until); began = time.Now() {
				if _, err := try(ctx, int(numbers.Add(1))); err != nil {
					return err
				}
				took := time.Since(began)
				inside := took - max(from.Sub(began), 0) - max(time.Since(until), 0)
				shares[lane] += max(inside.Seconds(), 0) / took.Seconds()
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return math.NaN(), err
	}
	return shares.sum() / until.Sub(from).Seconds(), nil
}
