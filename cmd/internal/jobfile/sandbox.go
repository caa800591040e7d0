package jobfile

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
)

// Sandbox makes a valid live sandbox from a JSON file, if one is named, the draft's Project and Files, and what amend changes.
// It takes the place of Load.
func (d *Draft) Sandbox(ctx context.Context, name string, amend func(*jobs.Sandbox)) (sandbox jobs.Sandbox, err error) {
	if name != "" {
		if sandbox, err = d.readSandbox(ctx, name); err != nil {
			return sandbox, err
		}
	}
	if err := d.readFiles(); err != nil {
		return sandbox, err
	}
	sandbox.Files = slices.Concat(sandbox.Files, d.input.Files)
	amend(&sandbox)
	return sandbox, sandbox.Validate()
}

func (d *Draft) readSandbox(ctx context.Context, name string) (sandbox jobs.Sandbox, err error) {
	file, err := d.Console.Open(name)
	if err != nil {
		return sandbox, err
	}
	defer file.Close()
	text, err := terminal.Interruptible(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(file, jobs.MaxSandboxBytes+1)) })
	if err != nil {
		return sandbox, err
	}
	if len(text) > jobs.MaxSandboxBytes {
		return sandbox, fmt.Errorf("%s is larger than %d MiB; `sandpit sandbox cp` sends files of any size", name, jobs.MaxSandboxBytes>>20)
	}
	sandbox, err = jobs.DecodeSandbox(text)
	// One that was read whole and only fails validation may be made valid by the flags.
	if again := sandbox.Validate(); err == nil || (again != nil && again.Error() == err.Error()) {
		return sandbox, nil
	}
	return sandbox, fmt.Errorf("%s: %w", name, err)
}
