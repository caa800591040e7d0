package tools

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
)

// These keep one answer to a small part of a model's context.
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

// report tells a model how a program ended, what it wrote, and the images that are new.
func (t *Toolbox) report(ctx context.Context, ended outcome) (*mcp.CallToolResult, error) {
	var text strings.Builder
	if ended.Status == jobs.StatusSucceeded {
		text.WriteString("succeeded: exit code 0\n")
	} else {
		fmt.Fprintf(&text, "%s: %s\n", ended.Status, ended.Message)
	}
	for _, stream := range []struct {
		name, text string
		dropped    int64
	}{{"stdout", ended.Stdout, ended.StdoutDropped}, {"stderr", ended.Stderr, ended.StderrDropped}} {
		if stream.text != "" {
			fmt.Fprintf(&text, "--- %s ---\n%s\n", stream.name, strings.TrimSuffix(clip(stream.text, stream.dropped), "\n"))
		}
	}
	text.WriteString(ended.notes())

	var images []mcp.Content
	var shown, others []string
	for _, file := range ended.newFiles() {
		if len(images) < maxImages {
			image, err := t.image(ctx, ended.Result, file)
			if err != nil {
				return nil, err
			}
			if image != nil {
				images, shown = append(images, image), append(shown, file.Path)
				continue
			}
		}
		others = append(others, file.Path)
	}
	if len(shown) > 0 {
		fmt.Fprintf(&text, "[Images, in order: %q]\n", shown)
	}
	if len(others) > 0 {
		fmt.Fprintf(&text, "[%d more are not shown, such as %q.]\n", len(others), others[0])
	}
	result := answer(ended.Status != jobs.StatusSucceeded, text.String())
	result.Content = append(result.Content, images...)
	return result, nil
}

// notes says what became of the workspace, if that is not what a model would assume.
func (o outcome) notes() (text string) {
	if o.before.expired {
		text = "[The workspace had expired, so this call began with no files.]\n"
	}
	if o.Workspace != nil && !o.Workspace.Kept {
		text += fmt.Sprintf("[The workspace is as it was before this call: %s.]\n", o.Workspace.Reason)
	}
	return text
}

// newFiles leaves out the artifacts that the step before had too. Large ones are compared by size alone.
func (o outcome) newFiles() []jobs.Artifact {
	return slices.DeleteFunc(slices.Clone(o.Artifacts), func(file jobs.Artifact) bool {
		return slices.ContainsFunc(o.before.base.Artifacts, func(old jobs.Artifact) bool {
			return old.Path == file.Path && old.Size == file.Size && (old.Object != "" || file.Object != "" || bytes.Equal(old.Base64, file.Base64))
		})
	})
}

// image is nil for a file that a model could not be shown. Its content decides, not its name.
func (t *Toolbox) image(ctx context.Context, result jobs.Result, file jobs.Artifact) (*mcp.ImageContent, error) {
	if file.Size > maxImageBytes {
		return nil, nil
	}
	data, err := t.read(ctx, result, file, 0, maxImageBytes)
	if kind := http.DetectContentType(data); err == nil && slices.Contains(imageTypes, kind) {
		return &mcp.ImageContent{Data: data, MIMEType: kind}, nil
	}
	return nil, err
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
