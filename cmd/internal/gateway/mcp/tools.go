package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// The image of defaultLanguage has a shell too, and workers keep sandboxes of it warm.
const defaultLanguage = "python"

func addTools(server *sdk.Server) {
	readOnly := &sdk.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	addTool(server, toolCall.runCode, &sdk.Tool{
		Name: "run_code", Title: "Run code",
		Description: "Run code in /workspace, and get its output. Python, node, typescript and bash run as cells of a notebook: variables and imports last " +
			"from call to call, and the last expression's value is returned. A module that you edit must be reloaded. " +
			"In other languages the code is a whole program, which is compiled if need be. " +
			"Plots that it shows (plt.show()) and images that it saves are returned. Files that it writes are kept, and the code itself replaces none.",
	})
	addTool(server, toolCall.runCommand, &sdk.Tool{
		Name: "run_command", Title: "Run a command",
		Description: "Run a command in a lasting shell that starts in /workspace, and get its output and any new images. Files in /workspace are kept, " +
			"even after a failure. The current folder, variables and background processes last too, for calls with the same language.",
	})
	addTool(server, toolCall.writeFile, &sdk.Tool{
		Name: "write_file", Title: "Write a file", Annotations: &sdk.ToolAnnotations{IdempotentHint: true, OpenWorldHint: new(false)},
		Description: "Create or replace a file in the workspace. Its folders are made as needed.",
	})
	addTool(server, toolCall.readFile, &sdk.Tool{
		Name: "read_file", Title: "Read a file", Annotations: readOnly,
		Description: "Read a file: text a page at a time, an image as an image, and any other as an attachment. For a folder, such as \".\", list what is in it.",
	})
	addTool(server, toolCall.listLanguages, &sdk.Tool{
		Name: "list_languages", Title: "List languages", Annotations: readOnly,
		Description: "List the languages that can be run, with their default limits.",
	})
}

// addTool makes a tool's errors fit for a model: its own mistakes are told in full, and ours without the names of servers.
func addTool[Input any](server *sdk.Server, handle func(toolCall, context.Context, Input) (*sdk.CallToolResult, error), tool *sdk.Tool) {
	sdk.AddTool(server, tool, func(ctx context.Context, _ *sdk.CallToolRequest, input Input) (*sdk.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		c := ctx.Value(toolCallKey{}).(toolCall)
		defer context.AfterFunc(c.connected, cancel)()
		if err := c.message.RestoreAll(&input); err != nil {
			return nil, nil, err
		}
		if named, ok := any(input).(interface{ workspaceName() string }); ok {
			if c.workspace = cmp.Or(named.workspaceName(), c.workspace); !workspaceForm.MatchString(c.workspace) {
				return nil, nil, &jobs.InvalidError{Field: "workspace", Problem: fmt.Sprintf("must be 1 to 64 of A-Z a-z 0-9 _ -, not %.80q", c.workspace)}
			}
		}
		result, err := handle(c, ctx, input)
		_, invalid := errors.AsType[*jobs.InvalidError](err)
		switch {
		case err == nil, invalid, errors.Is(err, broker.ErrQueueFull), errors.Is(err, broker.ErrOverQuota), errors.Is(err, broker.ErrUnknownQueue):
			return result, nil, err
		case ctx.Err() != nil:
			return nil, nil, errors.New("the call was interrupted, and may or may not have taken effect")
		}
		c.Log.Warn("a tool failed", "tool", tool.Name, "error", err)
		return nil, nil, errors.New("the sandbox service is unavailable just now; try again")
	})
}

// WorkspaceInput is the argument that every tool with a workspace takes.
type WorkspaceInput struct {
	Workspace string `json:"workspace,omitempty" jsonschema:"Leave out for this session's own workspace. Any other name is a separate one, which later sessions can open too."`
}

func (w WorkspaceInput) workspaceName() string { return w.Workspace }

// RunInput holds the arguments of the tools that run something.
type RunInput struct {
	Stdin    string   `json:"stdin,omitempty" jsonschema:"Standard input."`
	TimeoutS float64  `json:"timeout_s,omitempty" jsonschema:"Time limit in seconds, if the default is too short."`
	MemoryMB int      `json:"memory_mb,omitempty" jsonschema:"Memory limit, if the default is too small. Raising it drops variables."`
	DiskMB   int      `json:"disk_mb,omitempty" jsonschema:"Disk limit, if the default is too small. Raising it drops variables."`
	Hosts    []string `json:"hosts,omitempty" jsonschema:"Hosts to reach over HTTP or HTTPS. The operator must allow them. Only calls with the same hosts share variables, so download to a file."`
	Secrets  []string `json:"secrets,omitempty" jsonschema:"Names of the operator's secrets. Use the variable of each name as the key for its hosts."`
	Reset    bool     `json:"reset,omitempty" jsonschema:"Set to drop this language's variables and processes first. Files are kept."`
}

func (r RunInput) job(language string) jobs.Job {
	job := jobs.Job{
		Language: cmp.Or(language, defaultLanguage), Stdin: r.Stdin, Artifacts: imageGlobs, Secrets: r.Secrets,
		Limits: jobs.Limits{TimeoutS: r.TimeoutS, MemoryMB: r.MemoryMB, DiskMB: r.DiskMB},
	}
	if len(r.Hosts) > 0 {
		job.Network = &jobs.Network{Allow: r.Hosts}
	}
	return job
}

type runCodeInput struct {
	Language string `json:"language,omitempty" jsonschema:"python (the default), bash, node, typescript, c, cpp, go, rust, java, r, ruby, or another from list_languages."`
	Code     string `json:"code" jsonschema:"A cell, or a program's source."`
	RunInput
	WorkspaceInput
}

func (c toolCall) runCode(ctx context.Context, input runCodeInput) (*sdk.CallToolResult, error) {
	if input.Code == "" {
		return nil, &jobs.InvalidError{Field: "code", Problem: "is empty"}
	}
	job := input.job(input.Language)
	job.Code = input.Code
	ended, err := c.runProgram(ctx, program{job, input.Reset})
	if err != nil {
		return nil, err
	}
	return c.report(ctx, ended), nil
}

type runCommandInput struct {
	Command  string `json:"command" jsonschema:"A line or a script for bash."`
	Language string `json:"language,omitempty" jsonschema:"Whose tools are installed: python (the default), node for npm, go, rust for cargo, c or cpp for gcc, make and cmake, java for mvn."`
	RunInput
	WorkspaceInput
}

func (c toolCall) runCommand(ctx context.Context, input runCommandInput) (*sdk.CallToolResult, error) {
	if input.Command == "" {
		return nil, &jobs.InvalidError{Field: "command", Problem: "is empty"}
	}
	job := input.job(input.Language)
	// A model cannot know whether its command counts as a build.
	job.Command, job.BuildLimits = jobs.Command{Shell: input.Command}, job.Limits
	ended, err := c.runProgram(ctx, program{job, input.Reset})
	if err != nil {
		return nil, err
	}
	return c.report(ctx, ended), nil
}

func (c toolCall) listLanguages(ctx context.Context, _ struct{}) (*sdk.CallToolResult, error) {
	languages, err := c.Languages(ctx, c.Queue)
	if err != nil {
		return nil, err
	}
	if len(languages) == 0 {
		return textResult(true, "No worker is up, so nothing can be run just now."), nil
	}
	var text strings.Builder
	for _, language := range languages {
		runs := "code runs like a whole " + language.MainFile
		if language.MainFile == "" {
			runs = "commands only"
		} else if slices.Contains(interpreted, language.Name) {
			runs = "code runs as a cell beside any " + language.MainFile + ", and its variables last"
		}
		fmt.Fprintf(&text, "%s: %s; by default %g s and %d MB of memory\n",
			strings.Join(append([]string{language.Name}, language.Aliases...), ", "), runs, language.Limits.TimeoutS, max(defaultMemoryMB, language.Limits.MemoryMB))
	}
	return textResult(false, text.String()), nil
}

func textResult(failed bool, text string) *sdk.CallToolResult {
	return &sdk.CallToolResult{IsError: failed, Content: []sdk.Content{&sdk.TextContent{Text: text}}}
}
