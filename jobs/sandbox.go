package jobs

import (
	"bytes"
	"errors"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
)

const (
	// MaxSandboxBytes is the size of the largest JSON that DecodeSandbox reads. Larger files are written once the sandbox runs.
	MaxSandboxBytes = 8 << 20
	// MaxTTLS is the longest life that a sandbox can be given at a time.
	MaxTTLS = 7 * 24 * 60 * 60

	maxCommandStdinBytes = 8 << 20
)

// Sandbox asks for a live sandbox, in which jobs that name it then run. A zero field takes its default,
// or with a snapshot in From, what the snapshot's sandbox had.
type Sandbox struct {
	// ID is unique among its queue's sandboxes, and is the idempotency key.
	ID    string `json:"id,omitempty"`
	Queue string `json:"queue,omitempty"`

	// Language gives the image, unless one of the next three does, and is the default of its jobs.
	Language string `json:"language,omitempty"`
	Template string `json:"template,omitempty"`
	Image    string `json:"image,omitempty"`
	// From names a snapshot, or a job that kept its workspace.
	From string `json:"from,omitempty"`

	Runtime string `json:"runtime,omitempty"`
	User    string `json:"user,omitempty"`
	// WritableRoot defaults to true wherever the runtime and the operator allow it.
	WritableRoot *bool             `json:"writable_root,omitempty"`
	Env          map[string]string `json:"env,omitempty"`
	Files        []File            `json:"files,omitempty"`
	Network      *Network          `json:"network,omitempty"`
	// Secrets is as in a job. Empty but not nil, it leaves out those of a snapshot.
	Secrets []string `json:"secrets,omitzero"`
	// Limits takes MemoryMB, CPUs, Pids and DiskMB, which hold for all that runs in it together.
	Limits Limits `json:"limits,omitzero"`

	// TTLS is its life in seconds, and OnTTL what follows: OnTTLEnd or OnTTLPause.
	TTLS   float64           `json:"ttl_s,omitempty"`
	OnTTL  string            `json:"on_ttl,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
}

// Values of Sandbox.OnTTL.
const (
	OnTTLEnd   = "end"
	OnTTLPause = "pause"
)

// Values of SandboxState.State.
const (
	SandboxQueued  = "queued"
	SandboxRunning = "running"
	SandboxPaused  = "paused"
	SandboxEnded   = "ended"
)

// Values of SandboxState.Reason, beside ReasonWorkerLost and ReasonSandboxLost. The list is open.
const (
	ReasonEnded          = "ended"
	ReasonExpired        = "expired"
	ReasonOutOfMemory    = "out_of_memory"
	ReasonInvalidSandbox = "invalid_sandbox"
	ReasonPaused         = "paused"
	ReasonDrained        = "drained"
	ReasonIdle           = "idle"
)

// What a pause or a snapshot keeps.
const (
	KeptMemory = "memory"
	KeptFiles  = "files"
)

// SandboxState is a live sandbox as it stands. It leaves out env and files.
type SandboxState struct {
	ID     string            `json:"id"`
	Queue  string            `json:"queue"`
	Labels map[string]string `json:"labels"`
	State  string            `json:"state"`
	// Reason says why it is paused or has ended. Message says more, or tells what a resume could not bring back.
	Reason  string `json:"reason"`
	Message string `json:"message"`
	Worker  string `json:"worker"`
	// Kept is what would survive a move to another worker. It is empty until the sandbox has started.
	Kept string `json:"kept"`

	Language     string   `json:"language"`
	Template     string   `json:"template,omitempty"`
	Image        string   `json:"image,omitempty"`
	From         string   `json:"from,omitempty"`
	Runtime      string   `json:"runtime"`
	User         string   `json:"user,omitempty"`
	WritableRoot bool     `json:"writable_root"`
	Network      *Network `json:"network,omitempty"`
	Secrets      []string `json:"secrets,omitempty"`
	Limits       Limits   `json:"limits"`

	TTLS      float64    `json:"ttl_s"`
	OnTTL     string     `json:"on_ttl"`
	CreatedAt time.Time  `json:"created_at"`
	ExpiresAt time.Time  `json:"expires_at"`
	EndedAt   *time.Time `json:"ended_at"`

	// CPUMS is all that it has used. The others are from its worker's latest look.
	CPUMS        float64 `json:"cpu_ms"`
	MemoryMB     float64 `json:"memory_mb"`
	PeakMemoryMB float64 `json:"peak_memory_mb"`
	DiskMB       float64 `json:"disk_mb"`
}

// Snapshot is a live sandbox at one moment. Any number of sandboxes can be created from it.
type Snapshot struct {
	ID        string    `json:"id"`
	Queue     string    `json:"queue"`
	Sandbox   string    `json:"sandbox"`
	Kept      string    `json:"kept"`
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at"`
}

// DecodeSandbox is Decode for a sandbox.
func DecodeSandbox(data []byte) (Sandbox, error) {
	var sandbox Sandbox
	if len(data) > MaxSandboxBytes {
		return sandbox, invalid("", "the sandbox is %d bytes of JSON, and the limit is %d MiB", len(data), MaxSandboxBytes>>20)
	}
	if fault, ok := errors.AsType[*strictjson.Error](strictjson.Decode(bytes.NewReader(data), &sandbox)); ok {
		// The decoder speaks of jobs.
		problem, _, _ := strings.Cut(fault.Problem, "; the smallest is")
		if rest, found := strings.CutPrefix(problem, "the job "); found {
			problem = "the sandbox " + rest
		}
		return sandbox, &InvalidError{Field: fault.Field, Problem: problem}
	}
	return sandbox, sandbox.Validate()
}

// Validate checks all that holds whatever the operator's settings. An error is an *InvalidError.
func (s Sandbox) Validate() error {
	switch {
	case s.Language == "" && s.Template == "" && s.Image == "" && s.From == "":
		return invalid("language", `is required, for example "python", unless there is a template, an image or from`)
	case s.OnTTL != "" && s.OnTTL != OnTTLEnd && s.OnTTL != OnTTLPause:
		return invalid("on_ttl", `must be "end" or "pause", not %.32q`, s.OnTTL)
	case s.Limits.TimeoutS != 0 || s.Limits.CPUS != 0 || s.Limits.OutputBytes != 0:
		return invalid("limits", "takes only memory_mb, cpus, pids and disk_mb; ttl_s bounds a sandbox's life, and each job has its own timeout_s")
	}
	return firstError(
		checkOptionalName("id", s.ID, maxIDLength),
		checkOptionalName("queue", s.Queue, maxQueueLength),
		checkOptionalName("from", s.From, maxIDLength),
		checkText("language", s.Language, maxNameBytes),
		checkText("runtime", s.Runtime, maxNameBytes),
		Job{Template: s.Template, Image: s.Image, User: s.User}.checkEnvironment(),
		checkFiles(s.Files),
		checkEnv("env", s.Env),
		s.Network.check("network"),
		checkSecrets(s.Secrets, s.Env),
		s.Limits.check("limits"),
		checkRange("ttl_s", s.TTLS, 0.001, MaxTTLS),
		checkLabels(s.Labels),
	)
}

// checkSandbox refuses what a job in a live sandbox could not be given, so that nothing is ignored.
func (j Job) checkSandbox() error {
	if j.Sandbox == "" {
		if j.Context != "" {
			return invalid("context", "needs sandbox, the live sandbox that it lasts in")
		}
		return nil
	}
	type use struct {
		field string
		used  bool
	}
	const fixed = "cannot be used with sandbox; it is set when the sandbox is created"
	sizes := func(field string, l Limits) use {
		return use{field, l.MemoryMB != 0 || l.CPUs != 0 || l.Pids != 0 || l.DiskMB != 0}
	}
	refusals := []struct {
		problem string
		uses    []use
	}{
		{fixed, []use{
			{"template", j.Template != ""}, {"image", j.Image != ""}, {"runtime", j.Runtime != ""}, {"secrets", len(j.Secrets) > 0},
			{"writable_root", j.WritableRoot}, {"network", j.Network != nil}, {"caches", j.Caches != nil}, {"build_limits.disk_mb", j.BuildLimits.DiskMB != 0},
		}},
		{"takes only timeout_s and output_bytes with sandbox, whose own limits hold for the rest", []use{sizes("limits", j.Limits)}},
		{"cannot be used with sandbox", []use{
			{"tests", len(j.Tests) > 0}, {"remove", len(j.Remove) > 0}, {"reuse", j.Reuse != ""}, {"build_template", j.BuildTemplate != nil},
			{"limits.cpu_s", j.Limits.CPUS != 0}, {"build_limits.cpu_s", j.BuildLimits.CPUS != 0},
		}},
		{"must be 1 with sandbox, as a command that has started is never tried again", []use{{"max_attempts", j.MaxAttempts > 1}}},
		{"is above the limit of 8 MiB in a sandbox; write a file instead", []use{{"stdin", len(j.Stdin)+len(j.StdinBase64) > maxCommandStdinBytes}}},
		{"cannot be used with context, which runs code", []use{
			{"command", j.Context != "" && !j.Command.IsZero()}, {"steps", j.Context != "" && len(j.Steps) > 0}, {"build_only", j.Context != "" && j.BuildOnly},
		}},
		{"is required with context", []use{{"code", j.Context != "" && j.Code == ""}}},
	}
	for _, refusal := range refusals {
		for _, use := range refusal.uses {
			if use.used {
				return invalid(use.field, "%s", refusal.problem)
			}
		}
	}
	for i, step := range j.Steps {
		field := strictjson.Element("steps", i)
		switch {
		case step.Network != nil:
			return invalid(field+".network", fixed)
		case sizes("", step.Limits).used || step.Limits.CPUS != 0:
			return invalid(field+".limits", "takes only timeout_s and output_bytes with sandbox")
		case len(step.Stdin) > maxCommandStdinBytes:
			return invalid(field+".stdin", "is above the limit of 8 MiB in a sandbox; write a file instead")
		}
	}
	return firstError(checkName("sandbox", j.Sandbox, maxIDLength), checkOptionalName("context", j.Context, maxIDLength))
}
