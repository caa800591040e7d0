package mcp

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
)

// pageBytes is the most of a file's text in one reply.
const pageBytes = 24 << 10

type writeFileInput struct {
	Path       string `json:"path" jsonschema:"Relative to /workspace."`
	Content    string `json:"content" jsonschema:"The whole file."`
	Base64     bool   `json:"base64,omitempty" jsonschema:"Set if content is base64, for a file that is not text."`
	Executable bool   `json:"executable,omitempty" jsonschema:"Set to make it executable. A file that is replaced keeps its mode."`
	WorkspaceInput
}

func (c toolCall) writeFile(ctx context.Context, input writeFileInput) (*sdk.CallToolResult, error) {
	file := jobs.File{Path: intake.Relative(input.Path), Base64: []byte(input.Content), Executable: input.Executable}
	if input.Base64 {
		var err error
		if file.Base64, err = base64.StdEncoding.DecodeString(input.Content); err != nil {
			return nil, &jobs.InvalidError{Field: "content", Problem: "is not valid base64: " + err.Error()}
		}
	}
	job := RunInput{}.job(defaultLanguage)
	job.Command, job.Files = jobs.Command{Argv: []string{"true"}}, []jobs.File{file}
	ended, err := c.runNextStep(ctx, job)
	if err != nil {
		return nil, err
	}
	if ended.Status != jobs.StatusSucceeded || !kept(ended.Result) {
		return textResult(true, strings.TrimSpace("The file was not written. "+ended.Message+"\n"+ended.notes())), nil
	}
	return textResult(false, strings.TrimSpace(fmt.Sprintf("Wrote %d bytes to %s.\n%s", len(file.Base64), file.Path, ended.notes()))), nil
}

type readFileInput struct {
	Path   string `json:"path" jsonschema:"Relative to /workspace."`
	Offset uint32 `json:"offset,omitempty" jsonschema:"The byte to start from, for the next page of a long text."`
	WorkspaceInput
}

func (c toolCall) readFile(ctx context.Context, input readFileInput) (*sdk.CallToolResult, error) {
	name := intake.Relative(input.Path)
	if !filepath.IsLocal(name) {
		return nil, &jobs.InvalidError{Field: "path", Problem: fmt.Sprintf("%.200q is not in /workspace", name)}
	}
	// The artifact is a link that is made only to a file, as naming a folder would fetch all that is in it.
	// For anything else, ls says what it is.
	const script = `ls -lAp -- "$1" && if [ -f "$1" ]; then ln -s -- "$1" "$2"; fi`
	link := ".read-" + rand.Text()
	ended, err := c.runOnCopy(ctx, jobs.Job{
		Language: defaultLanguage, Command: jobs.Command{Argv: []string{"sh", "-c", script, "sh", name, link}}, Artifacts: []string{link},
	})
	if err != nil {
		return nil, err
	}
	if len(ended.Artifacts) == 0 {
		text := clip(ended.Stdout+ended.Stderr, 0) + ended.ArtifactsOmitted
		if text == "" {
			text = ended.Message
		}
		return textResult(ended.Status != jobs.StatusSucceeded, strings.TrimSpace(text+"\n"+ended.notes())), nil
	}
	file := ended.Artifacts[0]
	if input.Offset == 0 {
		if err := c.reserveImages(ctx, file); err != nil {
			return nil, err
		}
		if image, err := c.image(ctx, ended.Result, file); image != nil || err != nil {
			return &sdk.CallToolResult{Content: []sdk.Content{image}}, err
		}
	}
	page, err := c.readArtifact(ctx, ended.Result, file, int64(input.Offset), pageBytes)
	if err != nil {
		return nil, err
	}
	return showPage(page, int64(input.Offset), file.Size), nil
}

func (c toolCall) readArtifact(ctx context.Context, result jobs.Result, file jobs.Artifact, offset, maxBytes int64) ([]byte, error) {
	content, _, err := c.Broker.OpenArtifact(ctx, result, file.Path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	if _, err := io.CopyN(io.Discard, content, min(offset, file.Size)); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(content, maxBytes))
}

func showPage(page []byte, offset, size int64) *sdk.CallToolResult {
	switch {
	case size == 0:
		return textResult(false, "[The file is empty.]")
	case offset >= size:
		return textResult(true, fmt.Sprintf("offset: the file has only %d bytes", size))
	case bytes.IndexByte(page, 0) >= 0:
		return textResult(false, fmt.Sprintf("[The file has %d bytes, and is neither text nor an image of up to %d MiB. Examine it with run_command.]", size, maxImageBytes>>20))
	case offset+int64(len(page)) == size:
		return textResult(false, strings.ToValidUTF8(string(page), "\ufffd"))
	}
	// A page ends after a whole line if it can, and otherwise after a whole character.
	end := bytes.LastIndexByte(page, '\n') + 1
	if end < len(page)/2 {
		for end = len(page) - 1; end > len(page)-utf8.UTFMax && !utf8.RuneStart(page[end]); {
			end--
		}
	}
	return textResult(false, fmt.Sprintf("%s\n[The file has %d bytes. For more, pass offset %d.]", strings.ToValidUTF8(string(page[:end]), "\ufffd"), size, offset+int64(end)))
}
