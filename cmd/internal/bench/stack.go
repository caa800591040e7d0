package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/store"
)

// queues is what the suites need of NATS. They submit jobs, and one times the calls that a worker makes.
type queues interface {
	Ensure(ctx context.Context, queue string, topology broker.Topology) error
	Publish(ctx context.Context, message broker.Message) (seq uint64, err error)
	Run(ctx context.Context, message broker.Message) (jobs.Result, error)
	Backlog(ctx context.Context, queue string) (broker.Backlog, error)
	PullJob(queue string, wait time.Duration) (*broker.Delivery, error)
	Queued(ctx context.Context, queue, id string) (broker.Message, error)
	Cancelled(ctx context.Context, queue, id string) (bool, error)
	PublishFrame(queue, id string, frame jobs.Frame) error
	PublishResult(ctx context.Context, result jobs.Result, answers uint64) error
	Sandboxes() broker.SandboxControl
	SandboxIO(queue, id string) sandboxio.Client
}

// database is what the suites need of Postgres.
type database interface {
	Claim(ctx context.Context, request store.ClaimRequest) (store.Claim, error)
	Commit(ctx context.Context, claim store.Claim, result jobs.Result, workspaceObject string) error
	AddSampleHistory(ctx context.Context, first, end int, newest time.Time, gap time.Duration) error
	Answer(ctx context.Context, recipe store.Recipe) (lines []string, err error)
	Close()
}

// stack is a private NATS and Postgres, and the processes that one suite starts on them.
// The servers have the embedded defaults, which sync every write.
type stack struct {
	Config
	suite  string
	report *Report
	dir    string
	// settings are the variables that `sandpit dev` wrote.
	settings  map[string]string
	processes []*process
	conn      *nats.Conn
	broker    queues
	store     database
}

func openStack(ctx context.Context, config Config, suite string, report *Report) (_ *stack, err error) {
	s := &stack{Config: config, suite: suite, report: report, settings: map[string]string{}}
	// The folder is not in /tmp, which may be held in memory, where a sync costs nothing.
	if s.dir, err = os.MkdirTemp("/var/tmp", "sandpit-bench-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.close())
		}
	}()
	data := filepath.Join(s.dir, "data")
	// The janitor must leave the months of history that one suite makes up.
	dev, err := s.start([]string{"SANDPIT_HISTORY_RETENTION=365d"}, "dev", "--no-worker", "--dir", data, "--listen", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	var written []byte
	if err := dev.await(ctx, func() bool { written, _ = os.ReadFile(filepath.Join(data, "env")); return len(written) > 0 }); err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(written)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		s.settings[name] = value
	}
	if s.conn, err = broker.Dial(s.settings["SANDPIT_NATS_URL"]); err != nil {
		return nil, err
	}
	if s.broker, err = broker.New(s.conn); err != nil {
		return nil, err
	}
	opened, err := store.Open(ctx, s.settings["SANDPIT_DATABASE_URL"])
	if err != nil {
		return nil, err
	}
	s.store = opened
	return s, nil
}

func (s *stack) close() error {
	if s.conn != nil {
		s.conn.Close()
	}
	if s.store != nil {
		s.store.Close()
	}
	for _, process := range slices.Backward(s.processes) {
		process.stop()
	}
	return os.RemoveAll(s.dir)
}

// service starts `worker` or `serve`, and waits until it is ready.
func (s *stack) service(ctx context.Context, command string, env ...string) (*process, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	address := listener.Addr().String()
	if err := listener.Close(); err != nil {
		return nil, err
	}
	defaults := []string{"SANDPIT_LISTEN=" + address, "SANDPIT_RUNTIME=" + s.Runtime, "SANDPIT_RUNTIMES=" + s.Runtime}
	service, err := s.start(append(defaults, env...), command)
	if err != nil {
		return nil, err
	}
	service.url = "http://" + address
	return service, service.await(ctx, func() bool {
		_, err := s.request(ctx, http.MethodGet, service.url+"/readyz", nil)
		return err == nil
	})
}

// run publishes a job and waits for its result.
func (s *stack) run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	if job.Sandbox == "" {
		job.Runtime = cmp.Or(job.Runtime, s.Runtime) // Only a job that names native gets it.
	}
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	return s.broker.Run(ctx, message)
}

// succeed is run for a job that must succeed.
func (s *stack) succeed(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	result, err := s.run(ctx, job)
	if err == nil && result.Status != jobs.StatusSucceeded {
		err = fmt.Errorf("a job ended as %s: %s %.300s", result.Status, result.Message, result.Stderr)
	}
	return result, err
}

// count scales a number of repeats.
func (s *stack) count(full int) int { return max(int(float64(full)*s.Scale), 2) }

// window scales a time to measure for.
func (s *stack) window(full time.Duration) time.Duration {
	return time.Duration(float64(full) * s.Scale)
}
