package tools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// defaultLanguage has a shell too, and is the one that workers keep warm.
const defaultLanguage = "python"

func (t *Toolbox) addTools(server *mcp.Server) {
	readOnly := &mcp.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	add(t, server, t.runCode, &mcp.Tool{
		Name: "run_code", Title: "Run code", Annotations: &mcp.ToolAnnotations{DestructiveHint: new(false)},
		Description: "Run a whole program in a new sandbox, compiling it if need be, and get its output. Print what you want to see. " +
			"Images that it saves (plot.png) are returned. It can read the workspace's files, but what it writes is not kept: " +
			"for that, use write_file and run_command.",
	})
	add(t, server, t.runCommand, &mcp.Tool{
		Name: "run_command", Title: "Run a command",
		Description: "Run a shell command in /workspace, and get its output and any new images. Files there carry over to later calls, " +
			"even after a failure. The current folder, variables and background processes do not.",
	})
	add(t, server, t.writeFile, &mcp.Tool{
		Name: "write_file", Title: "Write a file", Annotations: &mcp.ToolAnnotations{IdempotentHint: true, OpenWorldHint: new(false)},
		Description: "Create or replace a file in the workspace. Its folders are made as needed.",
	})
	add(t, server, t.readFile, &mcp.Tool{
		Name: "read_file", Title: "Read a file", Annotations: readOnly,
		Description: "Read a file of the workspace: text a page at a time, an image as an image. For a folder, such as \".\", list what is in it.",
	})
	add(t, server, t.listLanguages, &mcp.Tool{
		Name: "list_languages", Title: "List languages", Annotations: readOnly,
		Description: "List the languages that can be run, with their default limits.",
	})
}

// add makes a tool's errors fit for a model: its own mistakes in full, and ours without the names of servers.
func add[Input any](t *Toolbox, server *mcp.Server, handle func(context.Context, Input) (*mcp.CallToolResult, error), tool *mcp.Tool) {
	mcp.AddTool(server, tool, func(ctx context.Context, _ *mcp.CallToolRequest, input Input) (*mcp.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		client := clientOf(ctx)
		defer context.AfterFunc(client.present, cancel)()
		if err := client.message.RestoreAll(&input); err != nil {
			return nil, nil, err
		}
		result, err := handle(ctx, input)
		_, invalid := errors.AsType[*jobs.InvalidError](err)
		switch {
		case err == nil, invalid, errors.Is(err, broker.ErrQueueFull), errors.Is(err, broker.ErrUnknownQueue):
			return result, nil, err
		case ctx.Err() != nil:
			return nil, nil, errors.New("the call was interrupted, and may or may not have taken effect")
		}
		t.Log.Warn("a tool failed", "tool", tool.Name, "error", err)
		return nil, nil, errors.New("the sandbox service is unavailable just now; try again")
	})
}

// Place is the argument that every tool with a workspace takes.
type Place struct {
	Workspace string `json:"workspace,omitempty" jsonschema:"Leave out for this session's own workspace. Any other name is a separate one, which later sessions can open too."`
}

// Allowance holds the arguments of the tools that run something.
type Allowance struct {
	Stdin    string   `json:"stdin,omitempty" jsonschema:"Standard input."`
	TimeoutS float64  `json:"timeout_s,omitempty" jsonschema:"Time limit in seconds, if the default is too short."`
	MemoryMB int      `json:"memory_mb,omitempty" jsonschema:"Memory limit, if the default is too small."`
	DiskMB   int      `json:"disk_mb,omitempty" jsonschema:"Disk limit, if the default is too small."`
	Hosts    []string `json:"hosts,omitempty" jsonschema:"Hosts to reach over HTTP or HTTPS. The operator must allow them."`
}

func (a Allowance) job(language string) jobs.Job {
	job := jobs.Job{
		Language: cmp.Or(language, defaultLanguage), Stdin: a.Stdin, Artifacts: imageGlobs,
		Limits: jobs.Limits{TimeoutS: a.TimeoutS, MemoryMB: a.MemoryMB, DiskMB: a.DiskMB},
	}
	if len(a.Hosts) > 0 {
		job.Network = &jobs.Network{Allow: a.Hosts}
	}
	return job
}

type runCodeInput struct {
	Language string `json:"language,omitempty" jsonschema:"python (the default), bash, node, typescript, c, cpp, go, rust, or another from list_languages."`
	Code     string `json:"code" jsonschema:"The program's source."`
	Allowance
	Place
}

func (t *Toolbox) runCode(ctx context.Context, input runCodeInput) (*mcp.CallToolResult, error) {
	if input.Code == "" {
		return nil, &jobs.InvalidError{Field: "code", Problem: "is empty"}
	}
	job := input.job(input.Language)
	job.Code = input.Code
	return t.execute(ctx, input.Place, workspace.peek, job)
}

func (t *Toolbox) execute(ctx context.Context, place Place, how func(workspace, context.Context, jobs.Job) (outcome, error), job jobs.Job) (*mcp.CallToolResult, error) {
	opened, err := t.open(ctx, place.Workspace)
	if err != nil {
		return nil, err
	}
	ended, err := how(opened, ctx, job)
	if err != nil {
		return nil, err
	}
	return t.report(ctx, ended), nil
}

type runCommandInput struct {
	Command  string `json:"command" jsonschema:"A line or a script for bash."`
	Language string `json:"language,omitempty" jsonschema:"Whose tools are installed: python (the default), node for npm, go, rust for cargo, c or cpp for gcc and make."`
	Allowance
	Place
}

func (t *Toolbox) runCommand(ctx context.Context, input runCommandInput) (*mcp.CallToolResult, error) {
	if input.Command == "" {
		return nil, &jobs.InvalidError{Field: "command", Problem: "is empty"}
	}
	job := input.job(input.Language)
	// A model cannot know whether its command counts as a build.
	job.Command, job.BuildLimits = jobs.Command{Shell: input.Command}, job.Limits
	return t.execute(ctx, input.Place, workspace.advance, job)
}

func (t *Toolbox) listLanguages(ctx context.Context, _ struct{}) (*mcp.CallToolResult, error) {
	languages, err := t.Languages(ctx, clientOf(ctx).Queue)
	if err != nil {
		return nil, err
	}
	if len(languages) == 0 {
		return answer(true, "No worker is up, so nothing can be run just now."), nil
	}
	var text strings.Builder
	for _, language := range languages {
		fmt.Fprintf(&text, "%s: code is saved as %s; by default %g s, %d MB of memory, %d MB of disk\n",
			strings.Join(append([]string{language.Name}, language.Aliases...), ", "), cmp.Or(language.MainFile, "nothing (commands only)"),
			language.Limits.TimeoutS, language.Limits.MemoryMB, language.Limits.DiskMB)
	}
	return answer(false, text.String()), nil
}

func answer(failed bool, text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{IsError: failed, Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}
