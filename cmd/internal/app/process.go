// Package app turns settings into running parts: connections to NATS and Postgres, the back ends that
// make sandboxes, a replica, the gateway, a janitor and the embedded stack. It is the only package
// that names a back end.
//
// What it opens for a command stays open until Process.Close.
package app

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"runtime"
	"runtime/debug"
	gometrics "runtime/metrics"
	"slices"
	"sync"
	"time"

	"github.com/lmittmann/tint"

	"github.com/sandpit-run/sandpit/cmd/internal/metrics"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

// Process holds what the parts of one command share.
type Process struct {
	terminal.Console
	Log     *slog.Logger
	Metrics *metrics.Metrics
	Version string

	cleanups []func()
}

// NewProcess starts nothing. The caller must call Close once the command has ended.
func NewProcess(console terminal.Console, logs LogSettings, version string) *Process {
	return &Process{Console: console, Log: logs.Logger(console.Stderr), Metrics: metrics.New(version), Version: version}
}

// onClose registers the clean-up of something that has just been opened.
func (p *Process) onClose(cleanup func()) { p.cleanups = append(p.cleanups, cleanup) }

// Close closes all that this package has opened for the process, the newest first.
func (p *Process) Close() {
	for _, cleanup := range slices.Backward(p.cleanups) {
		cleanup()
	}
	p.cleanups = nil
}

// Logger returns a logger that writes to out.
func (s LogSettings) Logger(out io.Writer) *slog.Logger {
	var level slog.Level
	_ = level.UnmarshalText([]byte(s.Level)) // the parser has checked it
	atTerminal := terminal.Is(out)
	if s.Format == "json" || (s.Format == "auto" && !atTerminal) {
		return slog.New(slog.NewJSONHandler(out, &slog.HandlerOptions{Level: level}))
	}
	return slog.New(tint.NewTextHandler(out, &tint.Options{Level: level, TimeFormat: time.TimeOnly, NoColor: !atTerminal || os.Getenv("NO_COLOR") != ""}))
}

// buildOutput returns where an image build reports its progress, so that a service's log stays in one format.
func (p *Process) buildOutput() io.Writer {
	if _, isJSON := p.Log.Handler().(*slog.JSONHandler); isJSON {
		return slog.NewLogLogger(p.Log.Handler(), slog.LevelInfo).Writer()
	}
	return p.Stderr
}

// ignoreShutdown drops an error that only says that ctx has ended. So a service that is stopped
// during its start exits with 0, as it would later.
func ignoreShutdown(ctx context.Context, err error) error {
	if ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, context.Cause(ctx))) {
		return nil
	}
	return err
}

// listen opens the address in SANDPIT_LISTEN.
func listen(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; give --listen or SANDPIT_LISTEN a free HOST:PORT (port 0 picks one)", err)
	}
	return listener, nil
}

// serveProbes serves /metrics, /healthz and /readyz until the process is closed. It does nothing without an address.
func (p *Process) serveProbes(address string, ready func() error) error {
	if address == "" {
		return nil
	}
	listener, err := listen(address)
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", p.Metrics.Handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	const timeout = 30 * time.Second
	server := &http.Server{
		Handler: mux, ReadTimeout: timeout, WriteTimeout: timeout, IdleTimeout: 4 * timeout,
		ErrorLog: slog.NewLogLogger(p.Log.Handler(), slog.LevelDebug),
	}
	p.Log.Info("serving probes", "address", listener.Addr().String())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			p.Log.Error("the probes are no longer served", "error", err)
		}
	})
	p.onClose(func() { _ = server.Close(); serving.Wait() })
	return nil
}

// collectEarly makes the garbage collector run sooner. A service's heap is mostly waiting callers or
// large jobs, and by default it could grow to twice their size.
func collectEarly() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
}

// returnIdleMemory gives the system back the memory that a burst or a large job has left, once the
// process is idle. The Go runtime would keep it for minutes, and the sandboxes could use it.
func returnIdleMemory(ctx context.Context, interval time.Duration, idle func() bool) {
	const worthReturning = 12 << 20
	// A worker that allocates more than this in one interval is only between two jobs.
	const quietBytes = 2 << 20
	var floor, allocated uint64
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		before := allocated
		var held uint64
		if held, allocated = memoryUse(); idle() && allocated-before < quietBytes && held > floor+worthReturning {
			// It takes two collections to empty the pools of buffers.
			runtime.GC()
			debug.FreeOSMemory()
			floor, _ = memoryUse()
		}
		floor = min(floor, held)
	}
}

// memoryUse returns what the Go runtime holds of the system's memory, and all that it has ever allocated.
func memoryUse() (held, allocated uint64) {
	samples := []gometrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}, {Name: "/gc/heap/allocs:bytes"}}
	gometrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64(), samples[2].Value.Uint64()
}
