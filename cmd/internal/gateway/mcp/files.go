package mcp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"mime"
	"net"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// pageBytes is the most of a file's text in one reply, and pieceBytes the most of any other file.
	pageBytes  = 24 << 10
	pieceBytes = maxImageBytes
)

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
	before, err := c.awaitLastStep(ctx, 0)
	if err != nil {
		return nil, err
	}
	ended, err := c.changeFiles(ctx, before, []jobs.File{file})
	if err != nil {
		return nil, err
	}
	if ended.Status != jobs.StatusSucceeded || !kept(ended.Result) {
		if ended.Workspace != nil && ended.Message == "" {
			ended.Message = ended.Workspace.Reason + "."
		}
		return textResult(true, strings.TrimSpace("The file was not saved. "+ended.Message+"\n"+ended.before.note())), nil
	}
	return textResult(false, strings.TrimSpace(fmt.Sprintf("Wrote %d bytes to %s.\n%s", len(file.Base64), file.Path, ended.before.note()))), nil
}

type readFileInput struct {
	Path   string `json:"path" jsonschema:"Absolute, or relative to /workspace."`
	Offset uint64 `json:"offset,omitempty" jsonschema:"The byte to start from, for the next part of a long file."`
	Base64 bool   `json:"base64,omitempty" jsonschema:"Set to get the exact bytes as an attachment, even of text or an image."`
	WorkspaceInput
}

// piece is up to pieceBytes of a file, or else what there is to say instead, such as a folder's listing.
type piece struct {
	data []byte
	size int64

	instead *sdk.CallToolResult
}

func (c toolCall) readFile(ctx context.Context, input readFileInput) (*sdk.CallToolResult, error) {
	name, offset := path.Clean(input.Path), int64(min(input.Offset, 1<<60))
	if len(name) > 4000 || strings.ContainsRune(name, 0) {
		return nil, &jobs.InvalidError{Field: "path", Problem: "is longer than 4000 bytes, or has a NUL"}
	}
	if !path.IsAbs(name) {
		name = path.Join(runtimes.WorkspaceDir, name)
	}
	state, err := c.awaitLastStep(ctx, 0)
	if err != nil {
		return nil, err
	}
	read, err := c.readInSandbox(ctx, state, name, offset)
	if errors.Is(err, broker.ErrNoHolder) {
		read, err = c.readOnCopy(ctx, state, name, offset)
	}
	if err != nil || read.instead != nil {
		return read.instead, err
	}
	page := read.data[:min(len(read.data), pageBytes)]
	switch image := asImage(read.data); {
	case read.size == 0:
		return textResult(false, "[The file is empty.]"), nil
	case offset >= read.size:
		return textResult(true, fmt.Sprintf("offset: the file has only %d bytes", read.size)), nil
	case image != nil && int64(len(read.data)) == read.size && !input.Base64:
		return &sdk.CallToolResult{Content: []sdk.Content{image}}, c.results.reserve(ctx, read.size)
	case input.Base64 || bytes.IndexByte(page, 0) >= 0 || bytes.HasPrefix(page, []byte("%PDF-")):
		return attach(name, read, offset), c.results.reserve(ctx, int64(len(read.data)))
	}
	return showPage(page, offset, read.size), nil
}

// readInSandbox sees what processes in the background have written too, and files outside the workspace.
// It gives ErrNoHolder if no sandbox has the workspace's files.
func (c toolCall) readInSandbox(ctx context.Context, state workspaceState, name string, offset int64) (read piece, err error) {
	newest, ok := state.newest()
	if !ok {
		return read, broker.ErrNoHolder
	}
	if awake, err := c.isAwake(ctx, newest.ID); !awake {
		return read, cmp.Or(err, broker.ErrNoHolder)
	}
	files := sandboxio.Client{Dial: func(ctx context.Context) (net.Conn, error) { return c.Broker.DialSandbox(ctx, c.Queue, newest.ID) }}.Files("")
	info, err := files.Resolve(ctx, name)
	switch {
	case err != nil:
	case info.Type == jobs.TypeFolder:
		var entries []jobs.FileInfo
		entries, err = files.List(ctx, name, 1)
		read.instead = textResult(false, clip(listing(entries), 0))
	default:
		read, err = readPiece(ctx, files, name, offset, info.Size)
	}
	if refused, ok := errors.AsType[*sandboxio.Error](err); ok && refused.Kind != sandboxio.KindUnavailable {
		if errors.Is(err, fs.ErrNotExist) {
			return piece{instead: textResult(true, name+": No such file or directory")}, nil
		}
		return piece{instead: textResult(true, refused.Message)}, nil
	}
	return read, err
}

func readPiece(ctx context.Context, files sandboxio.Files, name string, offset, size int64) (piece, error) {
	content, err := files.Read(ctx, name)
	if err != nil {
		return piece{}, err
	}
	defer content.Close()
	skipped, err := io.CopyN(io.Discard, content, offset)
	if err == io.EOF { //nolint:errorlint // Only the bare error is a clean end.
		return piece{size: skipped}, nil
	} else if err != nil {
		return piece{}, err
	}
	data, err := io.ReadAll(io.LimitReader(content, pieceBytes))
	// The file may have changed since its size was read, and those in /proc give none.
	if end := offset + int64(len(data)); len(data) < pieceBytes || end > size {
		size = end
	}
	return piece{data: data, size: size}, err
}

func listing(entries []jobs.FileInfo) string {
	var text strings.Builder
	for _, entry := range entries {
		fmt.Fprintf(&text, "%s %10d %s", fs.FileMode(entry.Mode).Perm().String()[1:], entry.Size, entry.Name)
		switch entry.Type {
		case jobs.TypeFolder:
			text.WriteString("/")
		case jobs.TypeLink:
			text.WriteString(" -> " + entry.Target)
		}
		text.WriteString("\n")
	}
	return cmp.Or(strings.TrimSuffix(text.String(), "\n"), "[The folder is empty.]")
}

// readOnCopy has a job cut the piece out. For anything but a file, ls says what it is.
func (c toolCall) readOnCopy(ctx context.Context, state workspaceState, name string, offset int64) (piece, error) {
	const script = `if [ -f "$1" ]; then wc -c <"$1" && tail -c "+$3" -- "$1" | head -c "$4" >"$2"; else ls -lAp -- "$1"; fi`
	cut := ".read-" + rand.Text()
	ended, err := c.runOnCopy(ctx, state, step{job: jobs.Job{
		Language: defaultLanguage, Artifacts: []string{cut},
		Command: jobs.Command{Argv: []string{"sh", "-c", script, "sh", name, cut, fmt.Sprint(offset + 1), fmt.Sprint(pieceBytes)}},
	}})
	if err != nil {
		return piece{}, err
	}
	size, err := strconv.ParseInt(strings.TrimSpace(ended.Stdout), 10, 64)
	if err != nil || len(ended.Artifacts) == 0 || ended.Status != jobs.StatusSucceeded {
		text := cmp.Or(clip(ended.Stdout+ended.Stderr, 0)+ended.ArtifactsOmitted, ended.Message)
		return piece{instead: textResult(ended.Status != jobs.StatusSucceeded, strings.TrimSpace(text+"\n"+state.note()))}, nil
	}
	data, err := c.readArtifact(ctx, ended.Result, ended.Artifacts[0])
	return piece{data: data, size: size}, err
}

func (c toolCall) readArtifact(ctx context.Context, result jobs.Result, file jobs.Artifact) ([]byte, error) {
	content, _, err := c.Broker.OpenArtifact(ctx, result, file.Path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(io.LimitReader(content, pieceBytes))
}

// attach gives bytes as a resource, which a client can save without showing it to the model.
func attach(name string, read piece, offset int64) *sdk.CallToolResult {
	kind, end := "application/octet-stream", offset+int64(len(read.data))
	text := fmt.Sprintf("[The file has %d bytes, of which those from %d to %d are attached.", read.size, offset, end)
	if end < read.size {
		text += fmt.Sprintf(" For more, pass offset %d and set base64.", end)
	} else if offset == 0 {
		kind, text = cmp.Or(mime.TypeByExtension(path.Ext(name)), http.DetectContentType(read.data)), fmt.Sprintf("[The file is attached. It has %d bytes.", read.size)
	}
	result := textResult(false, text+"]")
	address := url.URL{Scheme: "sandpit", Path: name}
	result.Content = append(result.Content, &sdk.EmbeddedResource{Resource: &sdk.ResourceContents{URI: address.String(), MIMEType: kind, Blob: read.data}})
	return result
}

func showPage(page []byte, offset, size int64) *sdk.CallToolResult {
	note := ""
	if offset+int64(len(page)) < size && len(page) > utf8.UTFMax {
		// A page ends after a whole line if it can, and otherwise after a whole character.
		end := bytes.LastIndexByte(page, '\n') + 1
		if end < len(page)/2 {
			for end = len(page) - 1; end > len(page)-utf8.UTFMax && !utf8.RuneStart(page[end]); {
				end--
			}
		}
		page, note = page[:end], fmt.Sprintf("\n[The file has %d bytes. For more, pass offset %d.]", size, offset+int64(end))
	}
	if !utf8.Valid(page) {
		note += "\n[This is not all UTF-8. For the exact bytes, set base64.]"
	}
	return textResult(false, strings.ToValidUTF8(string(page), "\ufffd")+note)
}
