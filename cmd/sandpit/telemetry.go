package main

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/sandpit-run/sandpit/cmd/internal/tracing"
	"github.com/sandpit-run/sandpit/worker"
)

type tracingSettings struct {
	OTLPEndpoint string `name:"otlp-endpoint" env:"SANDPIT_OTLP_ENDPOINT" placeholder:"URL" help:"An OTLP/HTTP collector for spans; by default OTEL_EXPORTER_OTLP_ENDPOINT, or else none."`
}

// hooks feed a worker's doings to the metrics and, if a collector is set, to traces.
func (s tracingSettings) hooks(ctx context.Context, console *console) (hooks worker.Hooks, stop func(), err error) {
	hooks = worker.Hooks{
		Finished: console.metrics.JobFinished, Retried: console.metrics.JobRetried, SandboxStarted: console.metrics.SandboxStarted,
	}
	endpoint := cmp.Or(s.OTLPEndpoint, os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT"))
	if endpoint == "" {
		return hooks, func() {}, nil
	}
	tracer, err := tracing.Start(ctx, endpoint, buildVersion(), console.log)
	if err != nil {
		return hooks, func() {}, fmt.Errorf("SANDPIT_OTLP_ENDPOINT: %w", err)
	}
	hooks.Finished = func(report worker.Report) {
		console.metrics.JobFinished(report)
		tracer.JobFinished(report)
	}
	return hooks, tracer.Stop, nil
}
