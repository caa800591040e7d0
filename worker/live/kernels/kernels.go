// Package kernels runs cells of code in a live sandbox's long-lived interpreters.
//
// An interpreter is a launched command that runs one of the scripts in drivers/. It is found by its tag, so any worker can take it on.
package kernels

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// TagPrefix begins the tag of each interpreter among a sandbox's launched commands.
	TagPrefix = "context/"
	// MaxContexts is how many interpreters a sandbox may have at once.
	MaxContexts = 16
)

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
	Dir, User string
	Stdin     []byte
	// Timeout leaves out the start of an interpreter. With 0 there is none.
	Timeout     time.Duration
	OutputBytes int
	// OnOutput is as in runtimes.Exec.
	OnOutput func(stderr bool, data []byte)
}

// Outcome is how a cell ended.
type Outcome struct {
	runtimes.Outcome
	Displays []jobs.Display
	Cell     jobs.Cell
}

// Kernels are one sandbox's contexts.
type Kernels struct {
	sandbox runtimes.Live
	forks   atomic.Int64
	// escalation is a field for the sake of tests.
	escalation []step

	mutex sync.Mutex
	// known only saves looking for an interpreter. It may have ended since.
	known map[string]*interpreter
}

// interpreter belongs to the one cell that runs in it.
type interpreter struct {
	id uint32
	// token marks its frames.
	token string
	user  string
	// offset is how far its output has been read.
	offset int64
	// fresh is set until its first cell has begun.
	fresh bool
	// forks is how many it has been reseeded for.
	forks int64
}

// New also takes on the interpreters that the sandbox has already.
func New(sandbox runtimes.Live) *Kernels {
	return &Kernels{sandbox: sandbox, escalation: escalation, known: map[string]*interpreter{}}
}

// Forked says that the sandbox is a copy. Each interpreter then reseeds its random numbers before its next cell.
func (k *Kernels) Forked() { k.forks.Add(1) }

// Run runs a cell, and starts its interpreter if need be. The caller runs one at a time for each language and context.
// The end of ctx interrupts the cell as its timeout does, and gives ctx's error with the output so far. A *jobs.InvalidError blames the cell.
func (k *Kernels) Run(ctx context.Context, cell Cell) (Outcome, error) {
	language, supported := languages[cell.Language]
	if !supported {
		return Outcome{}, invalid("context", "needs the language bash, python, node, typescript, r or java, not %.64q", cell.Language)
	}
	if err := ctx.Err(); err != nil {
		return Outcome{}, err
	}
	request, err := newRequest(cell, language)
	if err != nil {
		return Outcome{}, err
	}
	if len(cell.Stdin) > 0 {
		remove, err := k.writeStdin(ctx, cell, &request)
		if err != nil {
			return Outcome{}, err
		}
		defer remove()
	}
	outcome, err := k.try(ctx, cell, language, request)
	if errors.Is(err, errGone) {
		return k.try(ctx, cell, language, request)
	}
	return outcome, err
}

// errGone reports an interpreter that had ended before it was given the cell.
var errGone = errors.New("the context's interpreter has ended")

func (k *Kernels) try(ctx context.Context, cell Cell, language language, request request) (Outcome, error) {
	in, err := k.find(ctx, cell, language)
	if err != nil {
		return Outcome{}, err
	}
	forks := k.forks.Load()
	if in.forks != forks {
		request.Seed = newSeed()
	}
	r := k.newRun(in, language, cell, request)
	outcome, err := r.toEnd(ctx)
	if r.end != nil && r.end.Refused == "" {
		in.forks = forks
	}
	if r.gone {
		k.mutex.Lock()
		delete(k.known, Tag(cell.Language, cell.Context))
		k.mutex.Unlock()
	}
	return outcome, err
}

// find gives the cell's interpreter, which it may have to launch.
func (k *Kernels) find(ctx context.Context, cell Cell, language language) (*interpreter, error) {
	tag := Tag(cell.Language, cell.Context)
	suits := func(in *interpreter) bool {
		return cell.User == "" || cell.User == in.user || strings.HasSuffix(in.token, userMark(cell.User))
	}
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if in := k.known[tag]; in != nil && suits(in) {
		return in, nil
	}
	launched, err := k.sandbox.Launched(ctx)
	if err != nil {
		return nil, err
	}
	running := map[string]runtimes.Launched{}
	for _, command := range launched {
		if !command.Ended && strings.HasPrefix(command.Tag, TagPrefix) {
			running[command.Tag] = command
		}
	}
	for other := range k.known {
		if _, runs := running[other]; !runs {
			delete(k.known, other)
		}
	}
	var in *interpreter
	if command, runs := running[tag]; runs {
		if len(command.Argv) == 0 || !isToken(command.Argv[len(command.Argv)-1]) {
			return nil, invalid("context", "cannot start, as another process has the tag %q", tag)
		}
		in = &interpreter{id: command.ID, token: command.Argv[len(command.Argv)-1], user: command.User, offset: command.Written}
		if !suits(in) {
			return nil, invalid("user", "cannot change once a context has started; use another context")
		}
	} else if len(running) >= MaxContexts {
		return nil, invalid("context", "would be one too many, as a sandbox can have %d", MaxContexts)
	} else if in, err = k.launch(ctx, cell, language); err != nil {
		return nil, err
	}
	k.known[tag] = in
	return in, nil
}

func (k *Kernels) launch(ctx context.Context, cell Cell, language language) (*interpreter, error) {
	token := rand.Text() + userMark(cell.User)
	// A launch that is given up halfway would leave an interpreter that never gets its driver.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startLimit)
	defer cancel()
	launched, err := k.sandbox.Launch(ctx, runtimes.Command{
		Exec: runtimes.Exec{Argv: language.argv(token), Env: cell.BaseEnv, Dir: cmp.Or(cell.Dir, cell.BaseDir)},
		User: cell.User, OpenStdin: true,
	}, Tag(cell.Language, cell.Context))
	if err != nil {
		return nil, blame(err, "context", "cannot start")
	}
	return &interpreter{id: launched.ID, token: token, user: launched.User, fresh: true, forks: k.forks.Load()}, nil
}

// userMark ends a token. It tells any worker how the user was spelled, such as by number, where the guest gives only the name.
func userMark(user string) string {
	sum := sha256.Sum256([]byte(user))
	return base32.StdEncoding.EncodeToString(sum[:5])
}

// writeStdin uses a file, which has an end and which children can inherit. It is in /dev/shm,
// as gVisor cannot save a sandbox in which a removed file of any other folder is still open.
func (k *Kernels) writeStdin(ctx context.Context, cell Cell, request *request) (remove func(), err error) {
	files, path := k.sandbox.FilesAs(""), "/dev/shm/.stdin-"+rand.Text()
	if err := files.WriteFile(ctx, path, 0o444, bytes.NewReader(cell.Stdin)); err != nil {
		return nil, blame(err, "stdin", "cannot be stored")
	}
	request.Stdin = path
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callLimit)
		defer cancel()
		_ = files.Remove(ctx, path) // The cell may have removed it, or ended the sandbox.
	}, nil
}

// blame turns what a working sandbox refuses into the job's fault.
func blame(err error, field, what string) error {
	if unknown, ok := errors.AsType[*runtimes.UserError](err); ok {
		return invalid("user", "%s", unknown.Problem)
	}
	if refused, ok := errors.AsType[*runtimes.RefusedError](err); ok {
		return invalid(field, "%s: %s", what, refused.Problem)
	}
	return err
}

func invalid(field, format string, args ...any) error {
	return &jobs.InvalidError{Field: field, Problem: fmt.Sprintf(format, args...)}
}
