package mcp

import (
	"bytes"
	"context"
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

// report tells a model how a program ended, what it wrote, and the images that are new.
func (c toolCall) report(ctx context.Context, ended outcome) *sdk.CallToolResult {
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

	images, note, err := c.newImages(ctx, ended)
	if err != nil {
		// The program has run, so the model must not be told to try again.
		c.Log.Warn("cannot show a job's images", "queue", ended.Queue, "job", ended.ID, "error", err)
		images, note = nil, "[Images cannot be shown just now.]\n"
	}
	result := textResult(ended.Status != jobs.StatusSucceeded, text.String()+note)
	result.Content = append(result.Content, images...)
	return result
}

func (c toolCall) newImages(ctx context.Context, ended outcome) (images []sdk.Content, note string, err error) {
	files, err := c.newFiles(ctx, ended)
	if err == nil {
		err = c.reserveImages(ctx, files...)
	}
	if err != nil {
		return nil, "", err
	}
	var shown, others []string
	for _, file := range files {
		if len(images) < maxImages {
			image, err := c.image(ctx, ended.Result, file)
			if err != nil {
				return nil, "", err
			}
			if image != nil {
				images, shown = append(images, image), append(shown, file.Path)
				continue
			}
		}
		others = append(others, file.Path)
	}
	if len(shown) > 0 {
		note = fmt.Sprintf("[Images, in order: %q]\n", shown)
	}
	if len(others) > 0 {
		note += fmt.Sprintf("[%d more are not shown, such as %q.]\n", len(others), others[0])
	}
	return images, note, nil
}

// reserveImages takes the most memory that showing these files can need.
func (c toolCall) reserveImages(ctx context.Context, files ...jobs.Artifact) error {
	var size int64
	for _, file := range files {
		if file.Size <= maxImageBytes {
			size += file.Size
		}
	}
	return c.results.reserve(ctx, min(size, maxImages*maxImageBytes))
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

// image returns nil for a file that a model could not be shown. Its content decides, not its name.
func (c toolCall) image(ctx context.Context, result jobs.Result, file jobs.Artifact) (*sdk.ImageContent, error) {
	if file.Size > maxImageBytes {
		return nil, nil
	}
	data, err := c.readArtifact(ctx, result, file, 0, maxImageBytes)
	if kind := http.DetectContentType(data); err == nil && slices.Contains(imageTypes, kind) {
		return &sdk.ImageContent{Data: data, MIMEType: kind}, nil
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
