// Package kernels runs cells of code in a live sandbox's long-lived interpreters.
package kernels

import (
	"context"
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// TagPrefix begins the tag of each interpreter among a sandbox's launched commands.
const TagPrefix = "context/"

// Tag is that of a context's interpreter. Whoever kills it resets the context.
func Tag(language, context string) string { return TagPrefix + language + "/" + context }

// Cell is one run of code.
type Cell struct {
	Language, Context, Code string
	// BaseEnv and BaseDir are the interpreter's, on first use.
	BaseEnv []string
	BaseDir string
	// Env is for this cell only.
	Env []string
	// Dir, if set, is the folder from this cell on. User cannot change after the first use.
	Dir, User   string
	Stdin       []byte
	Timeout     time.Duration
	OutputBytes int
	OnOutput    func(stderr bool, data []byte)
}

// Outcome is how a cell ended.
type Outcome struct {
	runtimes.Outcome
	Displays []jobs.Display
	Cell     jobs.Cell
}

// Kernels are one sandbox's contexts.
type Kernels struct{ sandbox runtimes.Live }

// New also takes on the interpreters that the sandbox has already.
func New(sandbox runtimes.Live) *Kernels { return &Kernels{sandbox: sandbox} }

// Supports reports whether a profile of this name has contexts.
func Supports(language string) bool {
	return language == "bash" || language == "python" || language == "node" || language == "typescript"
}

// Run runs a cell.
func (k *Kernels) Run(context.Context, Cell) (Outcome, error) {
	return Outcome{}, errors.ErrUnsupported
}

// Forked says that the sandbox is a copy.
func (k *Kernels) Forked() {}
