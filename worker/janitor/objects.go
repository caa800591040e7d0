package janitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
)

const (
	// uploadGrace is the time that a publisher has from storing an object to the message that names
	// it. An object's name holds the hour, so a repeat may lean on one that is an hour old.
	uploadGrace = 2 * time.Hour
	// maxWorkspaces bounds one sweep; the next takes the rest.
	maxWorkspaces = 100_000
	// clockSlack covers the difference between the clocks of NATS and of the workers.
	clockSlack = time.Minute
)

// garbage is a stored object whose time is up, unless an unfinished job still needs it.
type garbage struct {
	name, reason, detail string
	// workspace is set if a row points to the object.
	workspace *store.KeptWorkspace
	// mayBeInput is set if a message could point to it.
	mayBeInput bool
}

func (s *sweep) objects(ctx context.Context) error {
	queues, err := s.existingQueues(ctx)
	if err != nil {
		return err
	}
	workspaces, err := s.config.Store.ExpiredWorkspaces(ctx, maxWorkspaces)
	if err != nil {
		return err
	}
	byQueue := map[string][]garbage{}
	for _, w := range workspaces {
		byQueue[w.Queue] = append(byQueue[w.Queue], garbage{
			name: w.Object, reason: "expired", detail: "the kept workspace's lifetime ended, or it was released", workspace: &w,
		})
	}
	for _, queue := range queues {
		expired, err := s.expiredObjects(ctx, queue)
		byQueue[queue] = append(byQueue[queue], expired...)
		s.failed(inQueue(queue, errors.Join(err, s.brokenUploads(ctx, queue))))
	}
	for queue, all := range byQueue {
		s.failed(inQueue(queue, s.deleteUnneeded(ctx, queue, all)))
	}
	return nil
}

func (s *sweep) expiredObjects(ctx context.Context, queue string) (expired []garbage, err error) {
	objects, err := s.config.Broker.Objects(ctx, queue)
	if err != nil || len(objects) == 0 {
		return nil, err
	}
	rules := lifetimes{now: time.Now(), output: s.config.OutputRetention}
	if rules.results, err = s.config.Broker.ResultRetention(ctx, queue); err != nil {
		return nil, err
	}
	for batch := range slices.Chunk(objects, batchSize) {
		ids := make([]string, len(batch))
		for i, object := range batch {
			ids[i] = object.JobID
		}
		owners, err := s.config.Store.ObjectOwners(ctx, queue, ids)
		if err != nil {
			return nil, err
		}
		for _, object := range batch {
			owner, known := owners[object.JobID]
			if found, is := rules.judge(object, owner, known); is {
				expired = append(expired, found)
			}
		}
	}
	return expired, nil
}

// lifetimes decides which objects have had their time.
type lifetimes struct {
	now             time.Time
	output, results time.Duration
}

func (l lifetimes) judge(object broker.Object, owner store.ObjectOwner, known bool) (garbage, bool) {
	found := garbage{name: object.Name, reason: "retention", mayBeInput: object.Kind == broker.ObjectJob}
	age := l.now.Sub(object.Stored)
	switch {
	case known && owner.FinishedAt == nil, object.Name == owner.WorkspaceObject:
		return found, false
	case object.Kind == broker.ObjectResult:
		found.detail = "the result that named it has left its stream"
		return found, l.results > 0 && age > l.results+uploadGrace
	case !known || object.Stored.After(owner.FinishedAt.Add(clockSlack)):
		found.reason, found.detail = "unused", "no job has a use for it"
		return found, age > max(l.output, uploadGrace)
	case object.Kind == broker.ObjectWorkspace:
		found.reason, found.detail = "orphaned", "the try that stored it did not give the job's result"
		return found, true
	}
	found.detail = fmt.Sprintf("its job finished over %s ago", inWords(l.output))
	return found, l.now.Sub(*owner.FinishedAt) > l.output
}

func (s *sweep) deleteUnneeded(ctx context.Context, queue string, all []garbage) error {
	inputs, origins, err := s.needs(ctx, queue, all)
	if err != nil {
		return err
	}
	for _, g := range all {
		if inputs[g.name] || g.workspace != nil && origins[g.workspace.ID] {
			continue
		}
		err := s.do(Action{Kind: "object", Name: queue + "/" + g.name, Reason: g.reason, Detail: g.detail}, func() error {
			if err := s.config.Broker.DeleteObject(ctx, queue, g.name); err != nil && !errors.Is(err, broker.ErrUnknownQueue) {
				return err
			}
			if g.workspace == nil {
				return nil
			}
			return s.config.Store.ForgetWorkspace(ctx, *g.workspace)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// needs finds the objects that unfinished jobs point to, and the jobs that they start from.
// It reads no more of the backlog than could save some of the garbage.
func (s *sweep) needs(ctx context.Context, queue string, all []garbage) (inputs, origins map[string]bool, err error) {
	// A job that was submitted after a workspace expired has no right to it.
	var lastRight time.Time
	for _, g := range all {
		if g.workspace != nil && g.workspace.ExpiresAt.Add(clockSlack).After(lastRight) {
			lastRight = g.workspace.ExpiresAt.Add(clockSlack)
		}
	}
	anyInput := slices.ContainsFunc(all, func(g garbage) bool { return g.mayBeInput })
	inputs, origins = map[string]bool{}, map[string]bool{}
	var failure error
	err = s.config.Broker.Scan(ctx, queue, 1, func(message broker.Message) bool {
		inputs[broker.PointedObject(message.Body)] = true
		if message.Submitted.After(lastRight) {
			return anyInput
		}
		submission, err := s.config.Ledger.Read(ctx, message)
		origins[submission.Job.From], failure = true, err
		return err == nil
	})
	if errors.Is(err, broker.ErrUnknownQueue) {
		err = nil
	}
	return inputs, origins, errors.Join(err, failure)
}

func (s *sweep) brokenUploads(ctx context.Context, queue string) error {
	uploads, err := s.config.Broker.BrokenUploads(ctx, queue, time.Now().Add(-uploadGrace))
	for _, upload := range uploads {
		action := Action{Kind: "object", Name: queue + "/" + upload, Reason: "orphaned", Detail: "its upload never finished"}
		if err := s.do(action, func() error { return s.config.Broker.DeleteUpload(ctx, queue, upload) }); err != nil {
			return err
		}
	}
	return err
}
