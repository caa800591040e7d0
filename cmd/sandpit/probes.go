package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"
)

// probes serves /metrics, /healthz, which says that the process lives, and /readyz, which says what ready does.
func probes(console *console, ready func() error) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", console.metrics.Handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}

// listen opens the address in SANDPIT_LISTEN.
func listen(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w; give --listen or SANDPIT_LISTEN a free HOST:PORT (port 0 picks one)", err)
	}
	return listener, nil
}

// serveInBackground suits quick requests: stop does not wait for those under way.
func serveInBackground(address string, handler http.Handler, log *slog.Logger) (stop func(), err error) {
	listener, err := listen(address)
	if err != nil {
		return nil, err
	}
	const patience = 30 * time.Second
	server := &http.Server{
		Handler: handler, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 4 * patience,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	log.Info("serving probes", "address", listener.Addr().String())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("the probes are no longer served", "error", err)
		}
	}()
	return func() { _ = server.Close(); <-done }, nil
}
