// Package tracing continues a publisher's trace with OpenTelemetry spans for a job and its stages.
package tracing

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker"
)

// Tracer sends spans in batches, off the jobs' path, and drops them while the collector is away.
type Tracer struct {
	provider *sdk.TracerProvider
	tracer   trace.Tracer
}

// Start begins to export to an OTLP/HTTP collector. The usual OTEL_ variables set headers, sampling and resource.
func Start(ctx context.Context, endpoint, version string, log *slog.Logger) (*Tracer, error) {
	address, err := url.Parse(endpoint)
	if err != nil || address.Host == "" || (address.Scheme != "http" && address.Scheme != "https") {
		return nil, errors.New("must be a collector's http:// or https:// URL, such as http://localhost:4318")
	}
	const path = "/v1/traces"
	address.Path = strings.TrimSuffix(strings.TrimSuffix(address.Path, "/"), path) + path
	exporter, err := otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(address.String()))
	if err != nil {
		return nil, err
	}
	about, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "sandpit"), attribute.String("service.version", version)), resource.WithFromEnv())
	if err != nil {
		return nil, err
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { log.Warn("spans were dropped", "error", err) }))
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter, sdk.WithBatchTimeout(time.Second)), sdk.WithResource(about))
	return &Tracer{provider: provider, tracer: provider.Tracer("sandpit")}, nil
}

// JobFinished makes the spans of a job that ran. They hold none of its code, output or environment.
func (t *Tracer) JobFinished(report worker.Report) {
	if len(report.Stages) == 0 {
		return
	}
	result := report.Result
	ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": report.TraceParent})
	ctx, job := t.tracer.Start(ctx, "sandpit.job",
		trace.WithSpanKind(trace.SpanKindConsumer), trace.WithTimestamp(report.Stages[0].Start), trace.WithAttributes(
			attribute.String("sandpit.queue", result.Queue), attribute.String("sandpit.id", result.ID),
			attribute.String("sandpit.status", string(result.Status)), attribute.String("sandpit.reason", result.Reason),
			attribute.String("sandpit.language", result.Language), attribute.String("sandpit.runtime", result.Runtime),
			attribute.String("sandpit.worker", result.Worker), attribute.Int("sandpit.attempts", result.Attempts),
			attribute.Bool("sandpit.warm", result.Warm),
		))
	// A program's own failure is no error of the service.
	if result.Status == jobs.StatusError {
		job.SetStatus(codes.Error, result.Reason)
	}
	for _, stage := range report.Stages {
		_, span := t.tracer.Start(ctx, stage.Name, trace.WithTimestamp(stage.Start))
		span.End(trace.WithTimestamp(stage.End))
	}
	job.End(trace.WithTimestamp(report.Stages[len(report.Stages)-1].End))
}

// Stop sends what is left, if the collector takes it soon.
func (t *Tracer) Stop() {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	if err := t.provider.Shutdown(ctx); err != nil {
		otel.Handle(err)
	}
}
