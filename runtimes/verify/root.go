package verify

import (
	"context"
	"errors"
	"path"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// asRoot begins the name of each probe that runs as root, with a writable root.
const asRoot = "root/"

// tryAsRoot runs all probes as root, and then those that only root could fail. It gives a trial for a plain sandbox,
// which looks whether root's changes have reached the image.
func (v *verifier) tryAsRoot(ctx context.Context) (inImage []trial, err error) {
	root, marks := &verifier{Config: v.Config, program: v.program, results: v.results, prefix: asRoot}, newTraces()
	started := false
	mark := func(ctx context.Context, s session) error {
		started = true
		findings, err := s.findings(ctx, probe.Mark, marks)
		session{verifier: v}.recordFinding(writableRoot, findings[probe.Mark])
		return err
	}
	seek := func(name string) trial {
		return func(ctx context.Context, s session) error {
			findings, err := s.findings(ctx, probe.FindMarks, marks)
			session{verifier: root}.recordFinding(name, findings[probe.FindMarks])
			return err
		}
	}
	// The findings of Walls take the place of two of Isolation's.
	err = root.tryAll(ctx, moreTrials{first: []trial{tryWalls, mark}, beside: []trial{seek(changesBeside)}, after: []trial{seek(changesAfter)}})
	if errors.Is(err, runtimes.ErrNoStorage) && !started {
		session{verifier: v}.record(writableRoot, true, "refused: %s", client.Printable(err.Error()))
		return nil, nil
	}
	return []trial{seek(changesInImage)}, err
}

func tryWalls(ctx context.Context, s session) error {
	readOnly := []any{guest.Path, path.Dir(guest.Path), path.Join(runtimes.CachesDir, cacheName)}
	for _, shared := range s.Mounts {
		readOnly = append(readOnly, shared.Target)
	}
	findings, err := s.findings(ctx, probe.Walls, readOnly...)
	for _, c := range wallClaims {
		s.recordFinding(c.probe, findings[c.probe])
	}
	return err
}
