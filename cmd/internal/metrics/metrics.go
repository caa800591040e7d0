// Package metrics counts what a process does, for Prometheus. Every label's values come from the
// operator or from a closed list, never from a job.
package metrics

import (
	"context"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// Metrics is safe for concurrent use.
type Metrics struct {
	registry *prometheus.Registry

	jobs, retries, sandboxes, steps, limitHits *prometheus.CounterVec
	cpu, throttled, refusals                   *prometheus.CounterVec
	startFailures, janitor, changes            *prometheus.CounterVec
	egress, egressBytes, requests              *prometheus.CounterVec
	latency, stages, starts, requestTimes      *prometheus.HistogramVec
}

// limitOf names the limit behind a step's reason.
var limitOf = map[string]string{
	jobs.ReasonTimeLimit: "timeout_s", jobs.ReasonCPULimit: "cpu_s",
	jobs.ReasonMemoryLimit: "memory_mb", jobs.ReasonDiskFull: "disk_mb", jobs.ReasonProcessLimit: "pids",
}

// New registers the counters and histograms. It starts nothing.
func New(version string) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), gauges(host))
	factory := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: prefix + name, Help: help}, labels)
	}
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		// The buckets reach from half a millisecond to about 35 minutes.
		buckets := prometheus.ExponentialBuckets(0.0005, 2, 23)
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: prefix + name, Help: help, Buckets: buckets}, labels)
	}
	factory.NewGauge(prometheus.GaugeOpts{Name: prefix + "build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version}}).Set(1)
	m := &Metrics{
		registry:      registry,
		jobs:          counter("jobs_total", "Results recorded.", "queue", "status"),
		retries:       counter("faults_total", "Tries that a fault of ours ended.", "queue", "reason"),
		sandboxes:     counter("pool_requests_total", "Jobs by how they got their first sandbox: warm, reused or cold.", "runtime", "outcome"),
		steps:         counter("steps_total", "Steps run.", "queue", "language", "kind"),
		limitHits:     counter("limit_hits_total", "Steps that ran into a limit.", "queue", "language", "kind", "limit"),
		cpu:           counter("job_cpu_seconds_total", "CPU time of jobs.", "queue"),
		throttled:     counter("job_throttled_seconds_total", "Time for which the CPU limit held jobs back.", "queue"),
		refusals:      counter("quota_refusals_total", "Work that was refused, as its queue had spent a budget.", "queue", "quota"),
		startFailures: counter("sandbox_start_failures_total", "Sandboxes that did not start.", "runtime"),
		changes:       counter("sandbox_changes_total", "Live sandboxes that this process has brought to a state.", "queue", "state", "reason"),
		janitor:       counter("janitor_actions_total", "What the janitor removed or settled.", "kind", "reason"),
		egress:        counter("egress_attempts_total", "Connections that jobs asked the proxy for.", "allowed", "reason"),
		egressBytes:   counter("egress_bytes_total", "Bytes through the proxy.", "direction"),
		requests:      counter("http_requests_total", "Requests answered.", "route", "code"),
		latency:       histogram("job_seconds", "Time from a job's submission to its published result.", "queue"),
		stages:        histogram("stage_seconds", "Time in each stage of a job's path.", "stage"),
		starts:        histogram("sandbox_start_seconds", "Time to start a sandbox.", "runtime"),
		requestTimes:  histogram("http_request_seconds", "Time to answer a request, any wait for the job included.", "route"),
	}
	// A counter that first appears at 1 shows no increase, so those behind alerts start at 0.
	for _, reason := range []string{"overdue", "orphaned"} {
		m.janitor.WithLabelValues("sandbox", reason)
	}
	return m
}

// Handler serves /metrics.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: 8})
}

// JobFinished counts a recorded result.
func (m *Metrics) JobFinished(report worker.Report) {
	result := report.Result
	m.JobSettled(result)
	for _, stage := range report.Stages {
		m.stages.WithLabelValues(stage.Name).Observe(stage.End.Sub(stage.Start).Seconds())
	}
	if count := len(report.Stages); count > 0 {
		m.latency.WithLabelValues(result.Queue).Observe(report.Stages[count-1].End.Sub(report.Stages[0].Start).Seconds())
	}
	// Only a job that ran has a language and a runtime that the operator offers.
	if len(result.Steps) == 0 {
		return
	}
	outcome := "cold"
	if result.Reused {
		outcome = "reused"
	} else if result.Warm {
		outcome = "warm"
	}
	m.sandboxes.WithLabelValues(result.Runtime, outcome).Inc()
	count := func(kind jobs.Kind, reason string, cpuMS float64) {
		m.steps.WithLabelValues(result.Queue, result.Language, string(kind)).Inc()
		if limit, hit := limitOf[reason]; hit {
			m.limitHits.WithLabelValues(result.Queue, result.Language, string(kind), limit).Inc()
		}
		// Times come from the guest, and a counter panics if it is lowered.
		m.cpu.WithLabelValues(result.Queue).Add(max(cpuMS, 0) / 1000)
	}
	last, tested := len(result.Steps)-1, false
	for _, test := range result.Tests {
		if test.Reason != jobs.ReasonSkipped {
			count(result.Steps[last].Kind, test.Reason, test.CPUMS)
			tested = true
		}
	}
	for i, step := range result.Steps {
		// If any test ran, the last step repeats one of them.
		if i < last || !tested {
			count(step.Kind, step.Reason, step.CPUMS)
		}
		m.throttled.WithLabelValues(result.Queue).Add(max(step.ThrottledMS, 0) / 1000)
	}
}

// JobSettled counts the result of a job that did not run.
func (m *Metrics) JobSettled(result jobs.Result) {
	m.jobs.WithLabelValues(result.Queue, string(result.Status)).Inc()
}

// JobRetried counts a try that a fault of ours ended.
func (m *Metrics) JobRetried(queue, reason string) { m.retries.WithLabelValues(queue, reason).Inc() }

// Refused counts work that a queue's budget had no room for.
func (m *Metrics) Refused(queue, quota string) { m.refusals.WithLabelValues(queue, quota).Inc() }

// SandboxStarted counts an attempt to start a sandbox.
func (m *Metrics) SandboxStarted(runtime string, took time.Duration, err error) {
	if err != nil {
		m.startFailures.WithLabelValues(runtime).Inc()
		return
	}
	m.starts.WithLabelValues(runtime).Observe(took.Seconds())
}

// SandboxChanged counts a live sandbox's new state.
func (m *Metrics) SandboxChanged(state jobs.SandboxState) {
	m.changes.WithLabelValues(state.Queue, state.State, state.Reason).Inc()
}

// Egress counts an attempt at the proxy.
func (m *Metrics) Egress(attempt jobs.Egress) {
	m.egress.WithLabelValues(strconv.FormatBool(attempt.Allowed), attempt.Reason).Inc()
	m.egressBytes.WithLabelValues("sent").Add(float64(attempt.BytesSent))
	m.egressBytes.WithLabelValues("received").Add(float64(attempt.BytesReceived))
}

// JanitorAction counts what a janitor did.
func (m *Metrics) JanitorAction(action store.JanitorAction) {
	m.janitor.WithLabelValues(action.Kind, action.Reason).Add(float64(action.Count))
}

// Request counts an answered HTTP request.
func (m *Metrics) Request(route string, status int, took time.Duration) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
	m.requestTimes.WithLabelValues(route).Observe(took.Seconds())
}

const (
	prefix   = "sandpit_"
	megabyte = 1 << 20
)

// gauges is a collector that reads its values at each scrape. What cannot be read is left out, never reported as zero.
type gauges func(scrape)

// Describe sends nothing, which lets the set of series change from scrape to scrape.
func (gauges) Describe(chan<- *prometheus.Desc) {}

func (read gauges) Collect(out chan<- prometheus.Metric) { read(out) }

type scrape chan<- prometheus.Metric

// gauge takes labels as pairs of name and value.
func (s scrape) gauge(name, help string, value float64, labels ...string) {
	s.send(prometheus.GaugeValue, name, help, value, labels)
}

func (s scrape) send(kind prometheus.ValueType, name, help string, value float64, labels []string) {
	var names, values []string
	for i := 0; i < len(labels); i += 2 {
		names, values = append(names, labels[i]), append(values, labels[i+1])
	}
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(prefix+name, help, names, nil), kind, value, values...)
}

// Worker reports its load and its readiness.
type Worker interface {
	State() worker.State
	Ready() error
}

// Store knows the state of the whole deployment.
type Store interface {
	Queues(ctx context.Context) ([]store.QueueStatus, error)
	SandboxCounts(ctx context.Context) ([]store.SandboxCounts, error)
	JanitorSweeps(ctx context.Context) ([]store.JanitorSweep, error)
}

// QueuesChanged starts the counter behind an alert at 0 for each new queue, and drops the series of those that are gone.
func (m *Metrics) QueuesChanged(added, removed []string) {
	for _, queue := range added {
		m.jobs.WithLabelValues(queue, string(jobs.StatusError))
	}
	for _, queue := range removed {
		labels := prometheus.Labels{"queue": queue}
		m.latency.DeletePartialMatch(labels)
		for _, counter := range []*prometheus.CounterVec{m.jobs, m.retries, m.steps, m.limitHits, m.cpu, m.throttled, m.refusals, m.changes} {
			counter.DeletePartialMatch(labels)
		}
	}
}

// WatchWorker adds the gauges of a worker's load.
func (m *Metrics) WatchWorker(w Worker) {
	m.registry.MustRegister(gauges(func(s scrape) {
		state, ready := w.State(), 0.0
		if w.Ready() == nil {
			ready = 1
		}
		s.gauge("worker_ready", "1 while the worker takes jobs.", ready)
		s.gauge("worker_slots", "Jobs in hand, and the slots that are free for more.", float64(state.Slots))
		s.gauge("worker_busy_slots", "Jobs in hand.", float64(state.Busy))
		s.gauge("worker_budget_bytes", "Memory that running jobs may reserve.", float64(state.BudgetMB)*megabyte)
		s.gauge("worker_reserved_bytes", "Memory that running jobs have reserved.", float64(state.ReservedMB)*megabyte)
		live := state.Sandboxes
		for state, count := range map[string]int{jobs.SandboxRunning: live.Running, jobs.SandboxPaused: live.Paused} {
			s.gauge("worker_sandboxes", "Live sandboxes that the worker holds.", float64(count), "state", state)
		}
		s.gauge("worker_sandbox_allowance_bytes", "Memory that they may reserve.", float64(live.AllowanceMB)*megabyte)
		s.gauge("worker_sandbox_reserved_bytes", "Memory that they have reserved.", float64(live.ReservedMB)*megabyte)
		s.gauge("worker_sandbox_used_bytes", "Memory that they use.", float64(live.UsedMB)*megabyte)
		// Pools are labelled by runtime and not by size, as jobs choose the sizes.
		pools := map[[2]string]int{}
		for _, pool := range state.Pools {
			for state, count := range map[string]int{"idle": pool.Idle, "reusable": pool.Reusable, "starting": pool.Starting, "target": pool.Target} {
				pools[[2]string{pool.Runtime, state}] += count
			}
		}
		for key, count := range pools {
			s.gauge("pool_sandboxes", "Sandboxes in the pool, and its target.", float64(count), "runtime", key[0], "state", key[1])
		}
	}))
}

// WatchDeployment adds what Postgres knows of every queue and of the janitors. Each process reports the same values.
func (m *Metrics) WatchDeployment(database Store) {
	m.registry.MustRegister(gauges(func(s scrape) {
		ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
		defer cancel()
		queues, _ := database.Queues(ctx)
		for _, queue := range queues {
			s.gauge("queue_backlog", "Jobs that wait for a worker.", float64(queue.Backlog), "queue", queue.Queue)
			s.gauge("queue_backlog_age_seconds", "How long the oldest of them has waited.", queue.BacklogAgeS, "queue", queue.Queue)
			s.gauge("queue_running", "Jobs that are running.", float64(queue.Running), "queue", queue.Queue)
			s.gauge("queue_workers", "Workers that are ready.", float64(queue.Workers), "queue", queue.Queue)
		}
		counts, _ := database.SandboxCounts(ctx)
		for _, queue := range counts {
			for state, count := range map[string]int64{jobs.SandboxQueued: queue.Queued, jobs.SandboxRunning: queue.Running, jobs.SandboxPaused: queue.Paused} {
				s.gauge("queue_sandboxes", "Live sandboxes that have not ended.", float64(count), "queue", queue.Queue, "state", state)
			}
			s.gauge("queue_sandbox_wait_seconds", "How long the oldest queued one has waited.", queue.QueuedAgeS, "queue", queue.Queue)
			// No counter would do, as the process that records a loss may be a janitor that nobody scrapes.
			s.gauge("queue_sandboxes_lost", "Those that a fault of ours has ended in the last 15 minutes.", float64(queue.Lost), "queue", queue.Queue)
		}
		sweeps, _ := database.JanitorSweeps(ctx)
		latest := map[string]int64{}
		for _, sweep := range sweeps {
			// A failed sweep replaces its janitor's last good one. A part that fails everywhere must keep its series, or no alert sees it.
			var finished int64
			if sweep.Problem == "" {
				finished = sweep.SweptAt.Unix()
			}
			latest[sweep.Part] = max(latest[sweep.Part], finished)
		}
		for part, at := range latest {
			s.gauge("janitor_last_sweep_timestamp_seconds", "When any janitor last finished this part; 0 if the last sweep of each failed.", float64(at), "part", part)
		}
	}))
}

func host(s scrape) {
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if stat, err := proc.Stat(); err == nil {
			const help = "CPU time of the host."
			all := stat.CPUTotal
			busy := all.User + all.Nice + all.System + all.IRQ + all.SoftIRQ + all.Steal
			s.send(prometheus.CounterValue, "host_cpu_seconds_total", help, busy, []string{"mode", "busy"})
			s.send(prometheus.CounterValue, "host_cpu_seconds_total", help, all.Idle+all.Iowait, []string{"mode", "idle"})
		}
		if memory, err := proc.Meminfo(); err == nil && memory.MemTotalBytes != nil && memory.MemAvailableBytes != nil {
			s.gauge("host_memory_bytes", "Memory of the host.", float64(*memory.MemTotalBytes))
			s.gauge("host_memory_available_bytes", "Memory that the host could still give.", float64(*memory.MemAvailableBytes))
		}
	}
	// In a container, the root lies on Docker's disk.
	for disk, path := range map[string]string{"root": "/", "docker": "/var/lib/docker", "temp": os.TempDir()} {
		var usage unix.Statfs_t
		if unix.Statfs(path, &usage) == nil && usage.Blocks > 0 {
			s.gauge("host_disk_bytes", "Size of the file system.", float64(usage.Blocks)*float64(usage.Bsize), "disk", disk)
			s.gauge("host_disk_available_bytes", "Room left on it.", float64(usage.Bavail)*float64(usage.Bsize), "disk", disk)
		}
	}
}
