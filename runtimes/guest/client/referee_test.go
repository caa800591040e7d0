package client_test

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// playedStep is a guest whose program ends by itself after lasts.
type playedStep struct {
	lasts time.Duration
	// silent has it report for ever, and never end. deaf has it miss a Stop.
	silent, deaf bool
	// delay holds up the report of its start.
	delay time.Duration
}

func (p playedStep) serve(session *wire.Session) {
	stops := make(chan runtimes.Limit, 1)
	for {
		stream, err := session.Accept()
		if err != nil {
			return
		}
		frame, _ := stream.Next()
		var start wire.Start
		var stop wire.Stop
		switch {
		case frame.Kind == wire.KindStart && frame.Decode(&start) == nil:
			go p.play(stream, start, stops)
			continue
		case frame.Kind == wire.KindStop && frame.Decode(&stop) == nil && !p.deaf:
			stops <- stop.Limit
		}
		_ = stream.Send(emptyReply)
		stream.Close()
	}
}

func (p playedStep) play(stream *wire.Stream, start wire.Start, stops <-chan runtimes.Limit) {
	began, progress := time.Now(), wire.Message(wire.KindProgress, wire.Progress{})
	if p.silent {
		repeats(progress)(peer{Stream: stream})
		return
	}
	if time.Sleep(min(p.delay, p.lasts)); p.delay < p.lasts {
		_ = stream.Send(progress)
	}
	var outcome wire.Outcome
	select {
	case outcome.Limit = <-stops:
	case <-time.After(start.Timeout + start.Grace):
		outcome.Limit = runtimes.LimitTime
	case <-time.After(p.lasts - time.Since(began)):
	}
	outcome.Wall = time.Since(began)
	_ = stream.Send(wire.Message(wire.KindReply, wire.Reply{Outcome: &outcome}))
	stream.Close()
}

func TestStarvedTimeIsNotCountedUpToItsBound(t *testing.T) {
	const second, timeout, bound = time.Second, 10 * time.Second, 100 * time.Second
	for name, c := range map[string]struct {
		step playedStep
		// starved is its share of the time.
		starved float64
		limit   runtimes.Limit
		err     error
		after   time.Duration
		// stall is how long the spawner answers nothing.
		stall time.Duration
	}{
		"endless on an idle host":    {step: playedStep{lasts: time.Hour}, limit: runtimes.LimitTime, after: timeout},
		"endless on a busy host":     {step: playedStep{lasts: time.Hour}, starved: 0.8, limit: runtimes.LimitTime, after: 50 * second},
		"in time on a busy host":     {step: playedStep{lasts: 49 * second}, starved: 0.8, after: 49 * second},
		"late before it was stopped": {step: playedStep{lasts: 51 * second, deaf: true}, starved: 0.8, limit: runtimes.LimitTime, after: 51 * second},
		"in time, but reported late": {step: playedStep{lasts: 49 * second, delay: 5 * second}, starved: 0.8, after: 49 * second},
		"late, and never reported":   {step: playedStep{lasts: 11 * second, delay: time.Hour}, limit: runtimes.LimitTime, after: 11 * second},
		"a spawner that stalls":      {step: playedStep{lasts: 49 * second}, starved: 0.8, stall: 40 * second, after: 49 * second},
		"past the bound":             {step: playedStep{lasts: time.Hour}, starved: 0.95, err: runtimes.ErrStarved, after: timeout + bound},
		"a guest that ignores Stop":  {step: playedStep{silent: true}, err: client.ErrSilent, after: timeout + 15*second},
		"a guest that never ends":    {step: playedStep{silent: true}, starved: 1, err: client.ErrSilent, after: timeout + bound + 15*second},
	} {
		withFakeClock(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			session := wire.GuestEnd(theirs)
			go c.step.serve(session)
			var last runtimes.Watch
			connected, err := client.Connect(t.Context(), ours, client.Config{Starved: func(ctx context.Context, watch runtimes.Watch) (time.Duration, error) {
				select {
				case <-ctx.Done():
					return 0, ctx.Err()
				case <-time.After(c.stall - time.Since(watch.Since)):
				}
				last = watch
				return time.Duration(c.starved * float64(time.Since(watch.Since))), nil
			}})
			if err != nil {
				t.Fatal(err)
			}
			began := time.Now()
			got, err := connected.Exec(t.Context(), runtimes.Exec{Argv: []string{"a"}, Timeout: timeout, MostStarved: bound})
			took := time.Since(began)
			if !errors.Is(err, c.err) || (err == nil && got.Limit != c.limit) || (took-c.after).Abs() > second/10 || !last.Rest {
				t.Errorf("%s: got the limit %q and the error %v after %v, and the last watch was %+v", name, got.Limit, err, took, last)
			}
			if want := time.Duration(c.starved * float64(took)); (got.Starved - want).Abs() > second/10+c.step.delay/10 {
				t.Errorf("%s: starved for %v, want %v", name, got.Starved, want)
			}
			connected.Close()
			session.Close()
			time.Sleep(2 * second)
		})
	}
}
