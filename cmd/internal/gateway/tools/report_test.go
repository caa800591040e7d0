package tools

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
)

type noRoom struct {
	Results
	asked int64
}

func (r *noRoom) Reserve(_ context.Context, size int64) error {
	r.asked = size
	return errors.New("no room")
}

func TestWithNoRoomForItsImagesARunIsStillReported(t *testing.T) {
	room := &noRoom{}
	result := jobs.Result{Status: jobs.StatusSucceeded, Artifacts: []jobs.Artifact{{Size: maxImageBytes}, {Size: maxImageBytes + 1}}}
	toolbox := &Toolbox{Log: slog.New(slog.DiscardHandler)}
	report := toolbox.report(Client{Results: room}.inSession(t.Context(), "a"), outcome{Result: result})
	text := report.Content[0].(*mcp.TextContent).Text
	if report.IsError || text != "succeeded: exit code 0\n[Images cannot be shown just now.]\n" || room.asked != maxImageBytes {
		t.Errorf("got %q, having asked for %d bytes", text, room.asked)
	}
}
