package metrics

import (
	"context"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

const (
	prefix   = "sandpit_"
	megabyte = 1 << 20
)

// gauges are read at each scrape. What cannot be read is left out, never reported as zero.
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
	JanitorSweeps(ctx context.Context) ([]store.JanitorSweep, error)
}

// WatchWorker adds the gauges of a worker's load.
func (m *Metrics) WatchWorker(w Worker, queues []string) {
	for _, queue := range queues {
		m.jobs.WithLabelValues(queue, string(jobs.StatusError))
	}
	m.registry.MustRegister(gauges(func(s scrape) {
		state, ready := w.State(), 0.0
		if w.Ready() == nil {
			ready = 1
		}
		s.gauge("worker_ready", "1 while the worker takes jobs.", ready)
		s.gauge("worker_slots", "Jobs that the worker can run at once.", float64(state.Slots))
		s.gauge("worker_busy_slots", "Jobs in hand.", float64(state.Busy))
		s.gauge("worker_budget_bytes", "Memory that running jobs may reserve.", float64(state.BudgetMB)*megabyte)
		s.gauge("worker_reserved_bytes", "Memory that running jobs have reserved.", float64(state.ReservedMB)*megabyte)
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
