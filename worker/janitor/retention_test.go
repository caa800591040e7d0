package janitor

import (
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

func TestObjectLifetimes(t *testing.T) {
	const hour, noRow, unfinished = time.Hour, -1, -2
	now := time.Now()
	for _, c := range []struct {
		name                     string
		kind                     broker.ObjectKind
		stored, finished, output time.Duration
		kept, goes               bool
	}{
		{name: "of an unfinished job", kind: broker.ObjectArtifact, stored: 999 * hour, finished: unfinished, output: hour},
		{name: "an artifact in its time", kind: broker.ObjectArtifact, stored: 9 * hour, finished: 4 * hour, output: 5 * hour},
		{name: "an artifact past it", kind: broker.ObjectArtifact, stored: hour, finished: hour, output: time.Minute, goes: true},
		{name: "an input that waited long", kind: broker.ObjectJob, stored: 999 * hour, finished: hour, output: 5 * hour},
		{name: "an input just uploaded", kind: broker.ObjectJob, stored: hour, finished: noRow, output: time.Second},
		{name: "an input uploaded again", kind: broker.ObjectJob, stored: time.Minute, finished: 99 * hour, output: hour},
		{name: "an input never used", kind: broker.ObjectJob, stored: 6 * hour, finished: noRow, output: 5 * hour, goes: true},
		{name: "a result still in its stream", kind: broker.ObjectResult, stored: 25 * hour, finished: 25 * hour, output: hour},
		{name: "a result that has left it", kind: broker.ObjectResult, stored: 27 * hour, finished: noRow, output: 99 * hour, goes: true},
		{name: "a kept workspace", kind: broker.ObjectWorkspace, stored: 99 * hour, finished: 99 * hour, output: hour, kept: true},
		{name: "a lost try's workspace", kind: broker.ObjectWorkspace, stored: time.Minute, output: hour, goes: true},
	} {
		object := broker.Object{Name: "name", Kind: c.kind, Stored: now.Add(-c.stored)}
		var owner store.ObjectOwner
		if c.finished >= 0 {
			owner.FinishedAt = new(now.Add(-c.finished))
		}
		if c.kept {
			owner.WorkspaceObject = object.Name
		}
		if _, goes := (lifetimes{now, c.output, 24 * hour}).asGarbage(object, owner, c.finished != noRow); goes != c.goes {
			t.Errorf("%s: goes is %v", c.name, goes)
		}
	}
}
