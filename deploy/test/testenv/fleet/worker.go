package fleet

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// Tunnelled is a setting that leaves a worker no place for a spawner's socket. It then reaches its cells through Docker,
// as it does from a container.
const Tunnelled = "RUNTIME_DIRECTORY=" + os.DevNull

// Worker is one `sandpit worker` process.
type Worker struct {
	*Process
	ID string
	// These links lead to the servers. NATS has one for each node.
	NATS             Links
	Postgres, Docker *Link

	listen string
}

// Breakable is a Link, or several.
type Breakable interface {
	Cut()
	Stall()
	Restore()
}

// Links fail together.
type Links []*Link

// Cut cuts each link.
func (links Links) Cut() { links.set(linkCut) }

// Stall stalls each link.
func (links Links) Stall() { links.set(linkStalled) }

// Restore restores each link.
func (links Links) Restore() { links.set(linkUp) }

func (links Links) set(state linkState) {
	for _, link := range links {
		link.set(state)
	}
}

// StartWorker returns at once; AwaitReady waits. env holds settings for this worker alone.
func (f *Fleet) StartWorker(env ...string) *Worker {
	f.t.Helper()
	return f.StartWorkerOf(testenv.Sandpit(f.t), env...)
}

// StartWorkerOf is StartWorker for the sandpit of any release.
func (f *Fleet) StartWorkerOf(program string, env ...string) *Worker {
	f.t.Helper()
	f.workers++
	w := &Worker{ID: fmt.Sprint("worker-", f.workers), listen: freeAddress(f.t)}
	var natsURLs []string
	for _, node := range f.NATS {
		link := newLink(f.t, "tcp", ownLoopback()+":0", func() string { return node.Address })
		w.NATS, natsURLs = append(w.NATS, link), append(natsURLs, f.natsLogin+link.address())
	}
	var databaseURL string
	w.Postgres, databaseURL = f.linkToDatabase(func() string { return f.databaseURL })

	// The directory keeps other users from the daemon. Its path is short enough for a socket, which a test's may not be.
	dir, err := os.MkdirTemp("", "link")
	must.Succeed(f.t, err)
	f.t.Cleanup(func() { must.Succeed(f.t, os.RemoveAll(dir)) })
	w.Docker = newLink(f.t, "unix", filepath.Join(dir, "docker"), testenv.DockerSocket)

	w.Process = startProcess(f.t, w.ID, slices.Concat(f.env, []string{
		"SANDPIT_WORKER_ID=" + w.ID, "SANDPIT_LISTEN=" + w.listen, "SANDPIT_NATS_URL=" + strings.Join(natsURLs, ","),
		"SANDPIT_DATABASE_URL=" + databaseURL, "DOCKER_HOST=unix://" + w.Docker.address(),
	}, env), program, "worker")
	return w
}

// AwaitReady returns the worker once /readyz says yes.
func (w *Worker) AwaitReady() *Worker {
	w.t.Helper()
	w.await("/readyz", http.StatusOK)
	return w
}

// AwaitNotReady returns once /readyz says no, while /healthz still says yes.
func (w *Worker) AwaitNotReady() {
	w.t.Helper()
	w.await("/readyz", http.StatusServiceUnavailable)
	w.await("/healthz", http.StatusOK)
}

func (w *Worker) await(path string, want int) {
	w.t.Helper()
	testenv.Eventually(w.t, fmt.Sprintf("%s of %s gives %d", path, w.ID, want), func() bool {
		if w.Exited() {
			w.t.Fatalf("%s has exited", w.ID)
		}
		return status("http://"+w.listen+path) == want
	})
}

// Metrics gives the values of /metrics by name and labels, and none if the worker does not answer. Any goroutine may call it.
func (w *Worker) Metrics() map[string]float64 {
	response, err := probes.Get("http://" + w.listen + "/metrics")
	if err != nil {
		return nil
	}
	defer response.Body.Close()
	values := map[string]float64{}
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		name, text, _ := strings.Cut(lines.Text(), " ")
		if value, err := strconv.ParseFloat(text, 64); err == nil {
			values[name] = value
		}
	}
	return values
}

// Drain sends SIGTERM, and fails the test unless the worker then exits with 0.
func (w *Worker) Drain() {
	w.t.Helper()
	w.Signal(syscall.SIGTERM)
	if code := w.Wait(); code != 0 {
		w.t.Errorf("%s exited with %d after SIGTERM", w.ID, code)
	}
}
