package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// zeros serves as many bytes as its path says.
func zeros(w http.ResponseWriter, request *http.Request) {
	size, _ := strconv.Atoi(strings.TrimPrefix(request.URL.Path, "/"))
	w.Header().Set("Content-Length", strconv.Itoa(size))
	block := make([]byte, 256<<10)
	for ; size > 0; size -= len(block) {
		if _, err := w.Write(block[:min(size, len(block))]); err != nil {
			return
		}
	}
}

func network(ctx context.Context, s *stack) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(zeros), ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }() // a failure shows as a failed download
	defer server.Close()
	host := listener.Addr().String()
	worker, err := s.service(ctx, "worker", "SANDPIT_WARM=bash", "SANDPIT_EGRESS_ALLOW="+host, "SANDPIT_EGRESS_PRIVATE=127.0.0.1")
	if err != nil {
		return err
	}
	job := jobs.Job{Language: "bash", Network: &jobs.Network{Allow: []string{host}}, Limits: jobs.Limits{TimeoutS: 300}}

	var speed, peaks [2]float64
	small := min(s.count(100e6), 200e6)
	for round, size := range []int{small, 10 * small} {
		job.Code = fmt.Sprintf("curl -fsS -o /dev/null -w '%%{size_download}' http://%s/%d", host, size)
		result, err := s.succeed(ctx, job)
		if err != nil {
			return err
		}
		if err := (Program{job, new(strconv.Itoa(size))}).check(result.Stdout); err != nil {
			return err
		}
		speed[round], peaks[round] = float64(size)/1e6/(result.RunMS/1000), worker.peakMB()
	}
	s.record("download through the proxy", speed[1], "MB/s", s.on(runtimes.Docker, atLeast(100))...)
	s.record("worker's peak memory", peaks[1], "MB")
	s.record("the same / that at a tenth of the bytes", peaks[1]/peaks[0], "x", atMost(1.25))

	// The server sends as fast as it may and the program reads slowly, so every buffer between them is full.
	job.Code = fmt.Sprintf("curl -fsS --limit-rate 20k -o /dev/null http://%s/1000000000 &\n"+
		"for i in $(seq 30); do echo $i; sleep 0.1; done\nkill -0 $!", host)
	gap, err := s.longestSilence(ctx, job)
	s.record("longest gap in output, written every 100 ms beside a slow download", gap, "ms", atMost(300))
	return err
}

// longestSilence is the most milliseconds between two frames of a job's output.
func (s *stack) longestSilence(ctx context.Context, job jobs.Job) (longest float64, err error) {
	job.ID = jobs.NewID()
	frames, err := s.conn.SubscribeSync("sandpit.output." + jobs.DefaultQueue + "." + job.ID)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, frames.Unsubscribe()) }()
	running, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() {
		defer stop()
		_, err := s.succeed(ctx, job)
		ended <- err
	}()
	var last time.Time
	for {
		if _, err := frames.NextMsgWithContext(running); err != nil {
			return longest, <-ended
		}
		if !last.IsZero() {
			longest = max(longest, millisecondsSince(last))
		}
		last = time.Now()
	}
}
