package mcp

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
)

type noMemory struct {
	resultLoader
	asked int64
}

func (r *noMemory) reserve(_ context.Context, size int64) error {
	r.asked = size
	return errors.New("no memory")
}

func TestWithNoMemoryForItsImagesARunIsStillReported(t *testing.T) {
	results := &noMemory{}
	result := jobs.Result{Status: jobs.StatusSucceeded, Artifacts: []jobs.Artifact{{Size: maxImageBytes}, {Size: maxImageBytes + 1}}}
	call := toolCall{Server: Server{Log: slog.New(slog.DiscardHandler)}, results: results}
	report := call.report(t.Context(), outcome{Result: result})
	text := report.Content[0].(*sdk.TextContent).Text
	if report.IsError || text != "succeeded: exit code 0\n[Images cannot be shown just now.]\n" || results.asked != maxImageBytes {
		t.Errorf("got %q, having asked for %d bytes", text, results.asked)
	}
}
