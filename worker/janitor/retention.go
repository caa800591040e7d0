package janitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/quotas"
)

const (
	// batchSize keeps each transaction short, beside the commits of jobs.
	batchSize = 500
	// buildLifetime is how long a shared build is kept after its last use. It holds a job's source, and so never outlasts the output.
	buildLifetime = 24 * time.Hour
	// templateStepLifetime is how long a template's step stays cached after its last use.
	templateStepLifetime = 7 * 24 * time.Hour
	// forgetPeersAfter is how long a silent worker or janitor stays listed.
	forgetPeersAfter = 24 * time.Hour
	// A start deadline that is still there after staleDeadline belongs to a queue that is gone.
	staleDeadline = 7 * 24 * time.Hour
)

// retention removes what has expired. Objects go first, as their age is read from their jobs' rows.
func (s *sweep) retention(ctx context.Context) {
	if s.config.Broker != nil {
		// The objects have a deadline of their own, so that the rows are deleted even if NATS hangs.
		objectsCtx, cancel := context.WithTimeout(ctx, 5*time.Minute)
		s.addError(s.objects(objectsCtx))
		if !s.config.DryRun {
			s.addError(quotas.Tally{Store: s.config.Store, Broker: s.config.Broker}.Update(objectsCtx, true))
		}
		cancel()
	}
	for _, rule := range []struct {
		set        store.Aging
		age        time.Duration
		kind, what string
	}{
		{store.AgingOutput, s.config.OutputRetention, "output", "input and output of jobs that finished"},
		{store.AgingHistory, s.config.HistoryRetention, "history", "jobs that finished"},
		{store.AgingSandboxes, s.config.HistoryRetention, "history", "live sandboxes that ended"},
		{store.AgingBuilds, min(buildLifetime, s.config.OutputRetention), "build", "shared builds last used"},
		{store.AgingTemplateSteps, templateStepLifetime, "build", "steps of templates last used"},
		{store.AgingWorkers, forgetPeersAfter, "worker", "workers last seen"},
		{store.AgingDeadlines, staleDeadline, "record", "start deadlines that passed"},
		{store.AgingSweeps, forgetPeersAfter, "record", "janitors last seen"},
		{store.AgingActions, DefaultHistoryRetention, "record", "janitors' actions taken"},
	} {
		count, err := s.deleteOlder(ctx, rule.set, rule.age)
		if count > 0 {
			s.report(Action{Kind: rule.kind, Reason: "retention", Detail: fmt.Sprintf("%s over %s ago", rule.what, formatAge(rule.age)), Count: count})
		}
		s.addError(err)
	}
}

func (s *sweep) deleteOlder(ctx context.Context, set store.Aging, age time.Duration) (total int64, err error) {
	if s.config.DryRun {
		return s.config.Store.CountOlder(ctx, set, age)
	}
	for {
		began := time.Now()
		deleted, err := s.config.Store.DeleteOlder(ctx, set, age, batchSize)
		if total += deleted; err != nil || deleted < batchSize {
			return total, err
		}
		// Sleeping as long as it worked leaves the database at least half its time for jobs.
		if err := sleep(ctx, time.Since(began)); err != nil {
			return total, err
		}
	}
}

func sleep(ctx context.Context, length time.Duration) error {
	select {
	case <-time.After(length):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func formatAge(age time.Duration) string {
	if day := 24 * time.Hour; age%day == 0 {
		return fmt.Sprintf("%dd", age/day)
	}
	return age.String()
}

const (
	// uploadGrace is the time that a publisher has from storing an object to the message that names
	// it. An object's name holds the hour, so a repeated job may use one that is an hour old.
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
	queues = s.due(queues)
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
		s.addQueueError(ctx, queue, errors.Join(err, s.brokenUploads(ctx, queue, s.config.Broker.Objects(queue))))
	}
	for queue, all := range byQueue {
		s.addQueueError(ctx, queue, s.deleteUnneeded(ctx, queue, all))
	}
	return s.layers(ctx, queues)
}

func (s *sweep) expiredObjects(ctx context.Context, queue string) (expired []garbage, err error) {
	objects, err := s.config.Broker.Objects(queue).List(ctx)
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
			if found, is := rules.asGarbage(object, owner, known); is {
				expired = append(expired, found)
			}
		}
	}
	return expired, nil
}

// lifetimes decides which objects have expired.
type lifetimes struct {
	now             time.Time
	output, results time.Duration
}

// asGarbage reports whether the object has expired, and why. known says whether its job has a row.
func (l lifetimes) asGarbage(object broker.Object, owner store.ObjectOwner, known bool) (garbage, bool) {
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
	found.detail = fmt.Sprintf("its job finished over %s ago", formatAge(l.output))
	return found, l.now.Sub(*owner.FinishedAt) > l.output
}

func (s *sweep) deleteUnneeded(ctx context.Context, queue string, all []garbage) error {
	inputs, sources, err := s.references(ctx, queue, all)
	if err != nil {
		return err
	}
	for _, g := range all {
		if inputs[g.name] || g.workspace != nil && sources[g.workspace.ID] {
			continue
		}
		err := s.apply(Action{Kind: "object", Name: queue + "/" + g.name, Reason: g.reason, Detail: g.detail}, func() error {
			if g.workspace != nil && store.IsLayered(g.name) {
				return s.config.Store.ForgetWorkspace(ctx, *g.workspace)
			}
			if err := s.config.Broker.Objects(queue).Delete(ctx, g.name); err != nil && !errors.Is(err, broker.ErrUnknownQueue) {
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

// references finds the objects that unfinished jobs point to, and the jobs that they start from.
// It stops reading the backlog once no later job could refer to any of the garbage.
func (s *sweep) references(ctx context.Context, queue string, all []garbage) (inputs, sources map[string]bool, err error) {
	// A job that was submitted after a workspace expired may not start from it.
	var lastValidUse time.Time
	for _, g := range all {
		if g.workspace != nil && g.workspace.ExpiresAt.Add(clockSlack).After(lastValidUse) {
			lastValidUse = g.workspace.ExpiresAt.Add(clockSlack)
		}
	}
	anyInput := slices.ContainsFunc(all, func(g garbage) bool { return g.mayBeInput })
	inputs, sources = map[string]bool{}, map[string]bool{}
	var failure error
	err = s.config.Broker.Scan(ctx, queue, 1, func(message broker.Message) bool {
		inputs[broker.PointedObject(message.Body)] = true
		if message.Submitted.After(lastValidUse) {
			return anyInput
		}
		submission, err := s.config.Ledger.Read(ctx, message)
		sources[submission.Job.From], failure = true, err
		return err == nil
	})
	if errors.Is(err, broker.ErrUnknownQueue) {
		err = nil
	}
	return inputs, sources, errors.Join(err, failure)
}

func (s *sweep) brokenUploads(ctx context.Context, queue string, bucket broker.Bucket) error {
	uploads, err := bucket.BrokenUploads(ctx, time.Now().Add(-uploadGrace))
	for _, upload := range uploads {
		action := Action{Kind: "object", Name: queue + "/" + upload, Reason: "orphaned", Detail: "its upload never finished"}
		if err := s.apply(action, func() error { return bucket.DeleteUpload(ctx, upload) }); err != nil {
			return err
		}
	}
	return err
}
