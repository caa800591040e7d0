package mcp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

const (
	maxSandboxes = 4
	// contextName is that of every interpreter and shell, which their languages tell apart.
	contextName   = "mcp"
	shellLanguage = "bash"
)

var (
	builtIn = sync.OnceValue(languages.BuiltIn)
	// interpreted are the languages whose code runs in a context.
	interpreted = []string{"python", "node", "typescript", shellLanguage}
)

// sandbox is what a step's label says of one of the workspace's live sandboxes. They hold its variables and processes.
// There is one for each language, as images differ, and for each list of hosts, as only a call that names hosts may reach them.
type sandbox struct {
	ID       string `json:"id"`
	Language string `json:"language"`
	// Hosts is a hash of its hosts and secrets, or empty.
	Hosts    string `json:"hosts,omitempty"`
	MemoryMB int    `json:"memory_mb"`
	DiskMB   int    `json:"disk_mb"`
	// Contexts has the languages of those that ran something before the step, and Using that of the step's own.
	Contexts []string `json:"contexts,omitempty"`
	Using    string   `json:"using,omitempty"`
}

// sandboxesAfter reads a step's label, and adds the step's context if it got that far.
func sandboxesAfter(last jobs.Result) (list []sandbox) {
	if json.Unmarshal([]byte(last.Labels[sandboxesLabel]), &list) != nil || len(list) == 0 || len(list) > maxSandboxes {
		return nil
	}
	used := &list[0]
	if used.Using != "" && last.Status != jobs.StatusRejected && last.Attempts > 0 && !slices.Contains(used.Contexts, used.Using) {
		used.Contexts = append(used.Contexts, used.Using)
	}
	used.Using = ""
	return list
}

// newest gives the sandbox that the workspace's files were last kept from. No other has them all.
func (w workspaceState) newest() (sandbox, bool) {
	if i := slices.IndexFunc(w.sandboxes, func(s sandbox) bool { return s.ID == w.base.Sandbox }); i >= 0 {
		return w.sandboxes[i], true
	}
	return sandbox{}, false
}

// program is what run_code or run_command asks for.
type program struct {
	// Job is how it runs where there are no live sandboxes.
	jobs.Job
	reset bool
}

// needs describes the sandbox that the program runs in. A limit of 0 allows any.
func (p program) needs() sandbox {
	wanted := sandbox{Language: strings.ToLower(strings.TrimSpace(p.Language)), MemoryMB: p.Limits.MemoryMB, DiskMB: p.Limits.DiskMB}
	if name, ok := builtIn().Find(p.Language); ok {
		wanted.Language = name
	}
	if p.Network != nil {
		wanted.Hosts = digest(slices.Compact(slices.Sorted(slices.Values(p.Network.Allow))))
	}
	if len(p.Secrets) > 0 {
		wanted.Hosts = digest([]any{wanted.Hosts, slices.Compact(slices.Sorted(slices.Values(p.Secrets)))})
	}
	return wanted
}

func digest(value any) string {
	text, _ := json.Marshal(value) // It is given only plain data.
	return fmt.Sprintf("%.6x", sha256.Sum256(text))
}

func (s sandbox) isKindOf(wanted sandbox) bool {
	return s.Language == wanted.Language && s.Hosts == wanted.Hosts
}

func (s sandbox) serves(p program) bool {
	wanted := p.needs()
	return !p.reset && s.isKindOf(wanted) && s.MemoryMB >= wanted.MemoryMB && s.DiskMB >= wanted.DiskMB
}

// in gives the program's job in a live sandbox, and the workspace's sandboxes with that one first.
func (p program) in(s sandbox, others []sandbox) (jobs.Job, []sandbox) {
	job := p.Job
	job.Sandbox, job.Language, job.Network, job.Secrets = s.ID, s.Language, nil, nil
	job.Limits, job.BuildLimits.DiskMB = jobs.Limits{TimeoutS: p.Limits.TimeoutS}, 0
	// An operator's language may have no bash.
	if _, hasBash := builtIn()[s.Language]; hasBash && job.Code == "" {
		job.Language, job.Code, job.Command = shellLanguage, job.Command.Shell, jobs.Command{}
	}
	if slices.Contains(interpreted, job.Language) {
		job.Context, s.Using = contextName, job.Language
	}
	return job, slices.Insert(others, 0, s)
}

// runProgram runs a program in the workspace's sandbox of its kind.
func (c toolCall) runProgram(ctx context.Context, p program) (outcome, error) {
	// This is before any sandbox is made or replaced.
	if err := p.Validate(); err != nil {
		return outcome{}, err
	}
	before, err := c.awaitLastStep(ctx, 0)
	if err != nil {
		return outcome{}, err
	}
	if newest, ok := before.newest(); ok && !newest.serves(p) {
		if before, err = c.saveFiles(ctx, before, newest); err != nil {
			return outcome{}, err
		}
	}
	place := func(before workspaceState) (step, error) {
		next, err := c.place(ctx, before, p)
		if refused, ok := errors.AsType[*noSandboxError](err); ok {
			next = p.alone(before, refused.reason)
			// A run on a copy is no step, and so would leave what reset is to drop.
			if p.reset && next.onCopy {
				c.endUnless(ctx, before.sandboxes, next.sandboxes)
			}
			return next, nil
		}
		return next, err
	}
	ended, err := c.runNextStep(ctx, before, place)
	// A sandbox may be unable to take the files that another has left, as its disk is full or a folder is read-only.
	if err == nil && ended.Status == jobs.StatusRejected && ended.step.job.From != "" && ended.step.job.Sandbox != "" && strings.HasPrefix(ended.Message, "from:") {
		if before, err = c.awaitLastStep(ctx, ended.before.steps+1); err == nil {
			p.reset = true
			ended, err = c.runNextStep(ctx, before, place)
			ended.step.notes = append(ended.step.notes, gone("only a new sandbox could take the workspace's files"))
		}
	}
	if err == nil && ended.step.job.Sandbox != "" {
		ended.step.notes = append(ended.step.notes, c.losses(ctx, ended)...)
	}
	return ended, err
}

// saveFiles keeps what processes in the background have written since the last call, which the next sandbox must get too.
func (c toolCall) saveFiles(ctx context.Context, before workspaceState, newest sandbox) (workspaceState, error) {
	if awake, err := c.isAwake(ctx, newest.ID); !awake {
		return before, err
	}
	if _, err := c.changeFiles(ctx, before, nil); err != nil {
		return before, err
	}
	return c.awaitLastStep(ctx, before.steps+1)
}

// changeFiles runs a step that only writes files. It makes no sandbox, but uses the newest if that is still there.
func (c toolCall) changeFiles(ctx context.Context, before workspaceState, files []jobs.File) (outcome, error) {
	return c.runNextStep(ctx, before, func(before workspaceState) (step, error) {
		next := step{job: RunInput{}.job(defaultLanguage)}
		next.job.Command, next.job.Files = jobs.Command{Argv: []string{"true"}}, files
		if !before.expired {
			next.sandboxes = before.sandboxes
		}
		newest, ok := before.newest()
		if !ok {
			return next, nil
		}
		awake, err := c.isAwake(ctx, newest.ID)
		if awake {
			next.job.Sandbox, next.job.Language = newest.ID, newest.Language
		}
		return next, err
	})
}

// place finds or makes the program's sandbox.
func (c toolCall) place(ctx context.Context, before workspaceState, p program) (next step, err error) {
	wanted := p.needs()
	// A plain job takes more, such as a larger stdin.
	trial, _ := p.in(sandbox{ID: "any", Language: wanted.Language}, nil)
	if err := trial.Validate(); err != nil {
		return step{}, &noSandboxError{err.Error()}
	}
	var others []sandbox
	if !before.expired {
		others = slices.Clone(before.sandboxes)
	}
	if i := slices.IndexFunc(others, func(s sandbox) bool { return s.isKindOf(wanted) }); i >= 0 {
		found := others[i]
		others = slices.Delete(others, i, i+1)
		var state jobs.SandboxState
		if found.serves(p) {
			state, err = c.wake(ctx, found.ID)
		}
		switch {
		case err != nil:
			return step{}, err
		case p.reset:
		case state.State == jobs.SandboxEnded:
			next.notes = []string{gone(whyEnded(state)) + " The files in /workspace were kept."}
		case !found.serves(p):
			next.notes = []string{gone("the higher limit needed a new sandbox") + " The files in /workspace were kept."}
			wanted.MemoryMB, wanted.DiskMB = max(wanted.MemoryMB, found.MemoryMB), max(wanted.DiskMB, found.DiskMB)
		default:
			next.job, next.sandboxes = p.in(found, others)
			if found.ID != before.base.Sandbox && state.From != before.base.ID {
				next.job.From = before.base.ID
			}
			if wanted.MemoryMB != 0 && wanted.MemoryMB < found.MemoryMB || wanted.DiskMB != 0 && wanted.DiskMB < found.DiskMB {
				next.notes = []string{fmt.Sprintf("The sandbox keeps its %d MB of memory and %d MB of disk. For less, set reset.", found.MemoryMB, found.DiskMB)}
			}
			return next, nil
		}
	} else if slices.ContainsFunc(others, func(s sandbox) bool { return s.Language == wanted.Language }) {
		next.notes = []string{"Calls with other hosts or secrets have another sandbox. This one has the same files, but not their variables or processes."}
	}

	state, err := c.create(ctx, before, wanted, p.Job)
	if err != nil {
		return step{}, err
	}
	if len(others) == maxSandboxes {
		oldest := others[maxSandboxes-1]
		next.notes = append(next.notes, fmt.Sprintf("A workspace has %d sandboxes at most, so the variables and processes of one for %s are gone.", maxSandboxes, oldest.Language))
		others = others[:maxSandboxes-1]
	}
	wanted.ID, wanted.MemoryMB, wanted.DiskMB = state.ID, state.Limits.MemoryMB, state.Limits.DiskMB
	next.job, next.sandboxes = p.in(wanted, others)
	next.created = state.ID
	return next, nil
}

// alone runs the program as a job with a sandbox to itself. Code is then saved as the main file, which must not be kept.
func (p program) alone(before workspaceState, reason string) step {
	next := step{job: p.Job, onCopy: p.Code != ""}
	if !before.expired {
		next.sandboxes = slices.DeleteFunc(slices.Clone(before.sandboxes), func(s sandbox) bool { return p.reset && s.isKindOf(p.needs()) })
	}
	lost := "its variables and processes"
	if next.onCopy {
		lost = "its variables, its processes and the files that it wrote"
	}
	next.notes = []string{fmt.Sprintf("This call could have no lasting sandbox (%s). It saw no earlier variables, and %s are not kept.", reason, lost)}
	return next
}

// losses says what has become of the variables, beyond what was known before the job ran.
func (c toolCall) losses(ctx context.Context, ended outcome) (notes []string) {
	job, cell := ended.step.job, ended.Cell
	if cell != nil && cell.Count == 1 && slices.Contains(ended.step.sandboxes[0].Contexts, job.Language) {
		notes = append(notes, "The variables of earlier calls are gone, and perhaps their processes, as the interpreter had to start again. The files in /workspace were kept.")
	}
	if !kept(ended.Result) && ended.Status != jobs.StatusRejected {
		if state, err := c.extend(ctx, job.Sandbox, idleS); err == nil && state.State == jobs.SandboxEnded {
			return append(notes, gone(whyEnded(state))+" The files in /workspace are as they were before this call.")
		}
		if ended.Workspace != nil {
			notes = append(notes, "The files could not be saved, so this call's changes last only as long as its sandbox: "+ended.Workspace.Reason+".")
		}
	}
	if cell != nil && cell.Lost {
		notes = append(notes, "The interpreter ended during this call, so its variables are gone. The next call starts a new one.")
	}
	return notes
}

func gone(why string) string {
	return "The variables and background processes of earlier calls are gone, as " + why + "."
}

func whyEnded(state jobs.SandboxState) string {
	return cmp.Or(map[string]string{
		jobs.ReasonExpired:     "the sandbox expired",
		jobs.ReasonOutOfMemory: "the sandbox ran out of memory",
		jobs.ReasonWorkerLost:  "the sandbox's worker was lost",
	}[state.Reason], "the sandbox was ended")
}
