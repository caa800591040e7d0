package mcp

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

const (
	workspaceLabel = "mcp.workspace"
	fromLabel      = "mcp.from"
	// callLabel makes two calls with the same arguments two jobs.
	callLabel = "mcp.call"
	// startWithinS keeps a call from waiting for ever where no worker is up.
	startWithinS = 300
)

var workspaceForm = regexp.MustCompile(`^[\w-]{1,64}$`)

// stepID names a workspace's steps, which are the jobs mcp-<name>-1, -2 and so on. Each starts from the files that the one before kept.
// An id belongs to the first job that takes it, so calls that overlap run one after the other, even through different gateways.
func (c toolCall) stepID(step int) string { return "mcp-" + c.workspace + "-" + strconv.Itoa(step) }

// workspaceState is a workspace at one moment.
type workspaceState struct {
	steps int
	// base is the last job that kept its files, or zero. It holds only its id and labels.
	base jobs.Result
	// expired is set if there were files, and they are gone.
	expired bool
}

// countSteps finds the last step by doubling and then halving, from one that is known to exist.
func (c toolCall) countSteps(ctx context.Context, known int) (int, error) {
	missing := 0
	for stride := 1; missing != known+1; stride *= 2 {
		probe := known + stride
		if missing != 0 {
			probe = (known + missing) / 2
		}
		switch _, err := c.results.State(ctx, c.Queue, c.stepID(probe)); {
		case err == nil:
			known = probe
		case errors.Is(err, broker.ErrNotFound):
			missing = probe
		default:
			return 0, err
		}
	}
	return known, nil
}

// awaitLastStep waits for the last step to end, and returns the state after it.
func (c toolCall) awaitLastStep(ctx context.Context, known int) (workspaceState, error) {
	steps, err := c.countSteps(ctx, known)
	if err != nil || steps == 0 {
		return workspaceState{}, err
	}
	base, err := c.Broker.Wait(ctx, c.Queue, c.stepID(steps), c.results.State)
	if err == nil && !kept(base) {
		if base.Labels[fromLabel] == "" {
			return workspaceState{steps: steps}, nil
		}
		base, err = c.results.State(ctx, c.Queue, base.Labels[fromLabel])
	}
	if errors.Is(err, broker.ErrNotFound) || err == nil && (!kept(base) || base.Workspace.ExpiresAt.Before(time.Now())) {
		return workspaceState{steps: steps, expired: true}, nil
	}
	return workspaceState{steps: steps, base: jobs.Result{ID: base.ID, Labels: base.Labels}}, err
}

func kept(result jobs.Result) bool { return result.Workspace != nil && result.Workspace.Kept }

// outcome is a job's result, with the state that it started from.
type outcome struct {
	jobs.Result
	before workspaceState
}

// runOnCopy runs a job on a copy of the workspace.
func (c toolCall) runOnCopy(ctx context.Context, job jobs.Job) (outcome, error) {
	before, err := c.awaitLastStep(ctx, 0)
	if err != nil {
		return outcome{}, err
	}
	job.From, job.Labels = before.base.ID, map[string]string{workspaceLabel: c.workspace}
	result, err := c.run(ctx, job)
	return outcome{result, before}, err
}

// runNextStep runs a job as the workspace's next step.
func (c toolCall) runNextStep(ctx context.Context, job jobs.Job) (outcome, error) {
	for known := 0; ; {
		before, err := c.awaitLastStep(ctx, known)
		if err != nil {
			return outcome{}, err
		}
		known = before.steps + 1
		job.ID, job.From, job.KeepWorkspace = c.stepID(known), before.base.ID, true
		job.Labels = map[string]string{workspaceLabel: c.workspace, fromLabel: job.From, callLabel: rand.Text()}
		result, err := c.run(ctx, job)
		if err == nil && result.Reason == jobs.ReasonIDConflict {
			continue
		}
		// The files that this step started from are kept, as runOnCopy may just have chosen them. Older ones are released.
		if older := before.base.Labels[fromLabel]; err == nil && kept(result) && older != "" {
			_, _ = c.Broker.Release(ctx, c.Queue, older) // If this fails, they expire later.
		}
		return outcome{result, before}, err
	}
}

func (c toolCall) run(ctx context.Context, job jobs.Job) (jobs.Result, error) {
	job.Queue, job.Reuse, job.Runtime, job.StartWithinS = c.Queue, c.Reuse, c.Runtime, startWithinS
	message, err := broker.NewMessage(job)
	if err != nil {
		return jobs.Result{}, err
	}
	if err := c.Broker.Check(); err != nil {
		return jobs.Result{}, err
	}
	message.TraceParent = c.TraceParent
	result, err := c.Broker.Run(ctx, message)
	if err != nil && ctx.Err() != nil && c.connected.Err() == nil {
		c.cancelOwnJob(ctx, message.ID, job.Labels[callLabel])
	}
	return result, err
}

// cancelOwnJob leaves the job alone if another call won its id. If it fails, the job runs to its time limit.
func (c toolCall) cancelOwnJob(ctx context.Context, id, call string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if owner, err := c.results.State(ctx, c.Queue, id); err == nil && owner.Labels[callLabel] == call {
		_ = c.Broker.Cancel(ctx, c.Queue, id)
	}
}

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
