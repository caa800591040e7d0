// Package metrics counts what a process does, for Prometheus. Every label's values come from the
// operator or from a closed list, never from a job.
package metrics

import (
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// Metrics is safe for concurrent use.
type Metrics struct {
	registry *prometheus.Registry

	jobs, retries, sandboxes, steps, limitHits *prometheus.CounterVec
	cpu, throttled                             *prometheus.CounterVec
	startFailures, janitor                     *prometheus.CounterVec
	egress, egressBytes, requests              *prometheus.CounterVec
	latency, stages, starts, requestTimes      *prometheus.HistogramVec
}

// limitOf names the limit behind a step's reason.
var limitOf = map[string]string{
	jobs.ReasonTimeLimit: "timeout_s", jobs.ReasonMemoryLimit: "memory_mb", jobs.ReasonDiskFull: "disk_mb", jobs.ReasonProcessLimit: "pids",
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
		startFailures: counter("sandbox_start_failures_total", "Sandboxes that did not start.", "runtime"),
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
	for _, step := range result.Steps {
		m.steps.WithLabelValues(result.Queue, result.Language, string(step.Kind)).Inc()
		if limit, hit := limitOf[step.Reason]; hit {
			m.limitHits.WithLabelValues(result.Queue, result.Language, string(step.Kind), limit).Inc()
		}
		// These come from the guest, and a counter panics if it is lowered.
		m.cpu.WithLabelValues(result.Queue).Add(max(step.CPUMS, 0) / 1000)
		m.throttled.WithLabelValues(result.Queue).Add(max(step.ThrottledMS, 0) / 1000)
	}
}

// JobSettled counts the result of a job that did not run.
func (m *Metrics) JobSettled(result jobs.Result) {
	m.jobs.WithLabelValues(result.Queue, string(result.Status)).Inc()
}

// JobRetried counts a try that a fault of ours ended.
func (m *Metrics) JobRetried(queue, reason string) { m.retries.WithLabelValues(queue, reason).Inc() }

// SandboxStarted counts an attempt to start a sandbox.
func (m *Metrics) SandboxStarted(runtime string, took time.Duration, err error) {
	if err != nil {
		m.startFailures.WithLabelValues(runtime).Inc()
		return
	}
	m.starts.WithLabelValues(runtime).Observe(took.Seconds())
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
