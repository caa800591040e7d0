package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
)

// These limits keep one reply to a small part of a model's context.
const (
	streamBytes   = 8 << 10
	maxImages     = 4
	maxImageBytes = 3 << 20
)

var (
	// imageGlobs go only one folder deep, to stay out of installed packages.
	imageGlobs = []string{"*.{png,jpg,jpeg,gif,webp}", "*/*.{png,jpg,jpeg,gif,webp}"}
	imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}
)

// report tells a model how a program ended, what it would not assume, what the program wrote and showed, and the images that are new.
func (c toolCall) report(ctx context.Context, ended outcome) *sdk.CallToolResult {
	var text strings.Builder
	if ended.Status == jobs.StatusSucceeded {
		text.WriteString("succeeded: exit code 0\n")
	} else {
		fmt.Fprintf(&text, "%s: %s\n", ended.Status, ended.Message)
	}
	text.WriteString(ended.notes())
	plots, values := sortDisplays(ended.Displays)
	for _, stream := range []struct {
		name, text string
		dropped    int64
	}{{"stdout", ended.Stdout, ended.StdoutDropped}, {"stderr", ended.Stderr, ended.StderrDropped}, {"result", strings.Join(values, "\n"), 0}} {
		if stream.text != "" {
			fmt.Fprintf(&text, "--- %s ---\n%s\n", stream.name, strings.TrimSuffix(clip(stream.text, stream.dropped), "\n"))
		}
	}
	if ended.Cell != nil && ended.Cell.DisplaysDropped > 0 {
		fmt.Fprintf(&text, "[%d more results were past the limit.]\n", ended.Cell.DisplaysDropped)
	}

	images, note, err := c.newImages(ctx, ended, plots)
	if err != nil {
		// The program has run, so the model must not be told to try again.
		c.Log.Warn("cannot show a job's images", "queue", ended.Queue, "job", ended.ID, "error", err)
		images, note = nil, "[Images cannot be shown just now.]\n"
	}
	result := textResult(ended.Status != jobs.StatusSucceeded, text.String()+note)
	result.Content = append(result.Content, images...)
	return result
}

// sortDisplays gives the base64 of each that has an image, and the most readable text of each other.
func sortDisplays(displays []jobs.Display) (plots, values []string) {
	first := func(display jobs.Display, kinds ...string) (content string) {
		for _, kind := range kinds {
			content = cmp.Or(content, display[kind])
		}
		return content
	}
	for _, display := range displays {
		plain, rich := display["text/plain"], first(display, "text/markdown", "application/json", "text/latex", "text/html", "image/svg+xml")
		switch plot := first(display, imageTypes...); {
		case plot != "":
			plots = append(plots, plot)
		// Such an object's plain form is only its class.
		case rich != "" && (plain == "" || strings.HasPrefix(plain, "<IPython.")):
			values = append(values, rich)
		case plain != "":
			values = append(values, plain)
		}
	}
	return plots, values
}

// newImages gives those that the program showed, and then those that it saved.
func (c toolCall) newImages(ctx context.Context, ended outcome, plots []string) (images []sdk.Content, note string, err error) {
	files, err := c.newFiles(ctx, ended)
	if err == nil {
		err = c.reserveImages(ctx, plots, files)
	}
	if err != nil {
		return nil, "", err
	}
	var shown, others []string
	add := func(name string, data []byte) {
		if image := asImage(data); image != nil {
			images, shown = append(images, image), append(shown, name)
		} else {
			others = append(others, name)
		}
	}
	for i, plot := range plots {
		var data []byte
		if len(images) < maxImages && len(plot) <= base64.StdEncoding.EncodedLen(maxImageBytes) {
			if data, err = base64.StdEncoding.DecodeString(plot); err != nil {
				data = nil
			}
		}
		add(fmt.Sprint("figure ", i+1), data)
	}
	for _, file := range files {
		var data []byte
		if len(images) < maxImages && file.Size <= maxImageBytes {
			if data, err = c.readArtifact(ctx, ended.Result, file); err != nil {
				return nil, "", err
			}
		}
		add(file.Path, data)
	}
	if len(shown) > 0 {
		note = fmt.Sprintf("[Images, in order: %q]\n", shown)
	}
	if len(others) > 0 {
		note += fmt.Sprintf("[%d more are not shown, such as %q.]\n", len(others), others[0])
	}
	return images, note, nil
}

// reserveImages takes the most memory that showing these can need.
func (c toolCall) reserveImages(ctx context.Context, plots []string, files []jobs.Artifact) error {
	var size int64
	for _, plot := range plots {
		size += int64(base64.StdEncoding.DecodedLen(len(plot)))
	}
	for _, file := range files {
		if file.Size <= maxImageBytes {
			size += file.Size
		}
	}
	return c.results.reserve(ctx, min(size, maxImages*maxImageBytes))
}

// notes says what became of the workspace, if that is not what a model would assume.
func (o outcome) notes() string {
	text := o.before.note()
	// A job that was rejected has its own reason, which is also why it had no sandbox.
	if o.Status != jobs.StatusRejected || o.step.job.Sandbox != "" {
		for _, note := range slices.Compact(o.step.notes) {
			text += "[" + note + "]\n"
		}
	}
	if o.Workspace != nil && !o.Workspace.Kept && o.step.job.Sandbox == "" {
		text += fmt.Sprintf("[The workspace is as it was before this call: %s.]\n", o.Workspace.Reason)
	}
	return text
}

func (w workspaceState) note() string {
	if w.expired {
		return "[The workspace had expired, so this call began with no files and no variables.]\n"
	}
	return ""
}

// newFiles leaves out the artifacts that the step before had too. Large ones are compared by size alone.
func (c toolCall) newFiles(ctx context.Context, ended outcome) ([]jobs.Artifact, error) {
	if len(ended.Artifacts) == 0 || ended.before.base.ID == "" {
		return ended.Artifacts, nil
	}
	base, release, err := c.results.load(ctx, ended.Queue, ended.before.base.ID)
	defer release()
	return slices.DeleteFunc(slices.Clone(ended.Artifacts), func(file jobs.Artifact) bool {
		return slices.ContainsFunc(base.Artifacts, func(old jobs.Artifact) bool {
			return old.Path == file.Path && old.Size == file.Size && (old.Object != "" || file.Object != "" || bytes.Equal(old.Base64, file.Base64))
		})
	}), err
}

// asImage returns nil for what a model could not be shown. The content decides, not a name or a stated type.
func asImage(data []byte) *sdk.ImageContent {
	if kind := http.DetectContentType(data); slices.Contains(imageTypes, kind) {
		return &sdk.ImageContent{Data: data, MIMEType: kind}
	}
	return nil
}

// clip keeps the start of a long text, and more of its end, where errors are.
func clip(text string, dropped int64) string {
	head := min(streamBytes/4, len(text)/2)
	tail := min(streamBytes-head, len(text)-head)
	if len(text) <= streamBytes && dropped == 0 {
		return text
	}
	return fmt.Sprintf("%s\n[... %d bytes left out. To see them, send the output to a file with run_command, and search or page through that ...]\n%s",
		strings.ToValidUTF8(text[:head], ""), int64(len(text)-head-tail)+dropped, strings.ToValidUTF8(text[len(text)-tail:], ""))
}
