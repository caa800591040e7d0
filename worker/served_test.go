package worker_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/plan"
)

func TestQueuesChangeUnderARunningWorker(t *testing.T) {
	r, config := newLiveRig(t), onDocker(t)
	ctx, js := t.Context(), r.Rig.Broker.JetStream()
	makeStreams := func(queue string) { must.Succeed(t, r.Rig.Broker.Ensure(ctx, queue, broker.Topology{Small: true})) }
	// So many start as idle, and only NATS knows them.
	for i := range 18 {
		makeStreams(fmt.Sprint("team-", i))
	}
	makeStreams("unmatched")
	var err error
	config.Proxy, err = egress.New(egress.Config{Resolve: func(context.Context, string) ([]netip.Addr, error) { return nil, errors.New("no such host") }})
	must.Succeed(t, err)
	config.Queues, config.Slots, config.EgressAllow = worker.QueueList{{Name: queue}, {Name: "team-*"}}, 1, []string{"own.test"}
	finished := make(chan jobs.Result, 100)
	config.Hooks.Finished = func(report worker.Report) { finished <- report.Result }
	w, _ := r.Worker(t, config)

	awaitRow := func(what string, holds func(served []string, offer plan.Offer) bool) {
		t.Helper()
		testenv.Eventually(t, "the worker's row shows "+what, func() bool {
			var offer plan.Offer
			rows, err := r.Rig.Store.Workers(ctx)
			return err == nil && json.Unmarshal(rows[0].Offer, &offer) == nil && holds(rows[0].Queues, offer)
		})
	}
	set := func(settings store.QueueSettings) {
		t.Helper()
		_, err := r.Rig.Store.SaveQueueSettings(ctx, settings)
		must.Succeed(t, err)
		awaitRow("the allowlist", func(served []string, offer plan.Offer) bool {
			return slices.Contains(served, settings.Queue) && slices.Equal(offer.Egress[settings.Queue], settings.EgressAllow)
		})
	}
	job := func(queue string, hosts ...string) jobs.Job {
		return jobs.Job{Queue: queue, Language: "bash", Code: "echo ran", Network: &jobs.Network{Allow: hosts}}
	}
	// occupy takes the only slot.
	occupy := func(queue string) (wait func() jobs.Result) {
		wait = r.Start(t, jobs.Job{Queue: queue, ID: "long", Language: "bash", Code: "sleep 1000", Limits: jobs.Limits{TimeoutS: 120}})
		testenv.Eventually(t, "the job runs", func() bool {
			running, _ := r.Rig.Store.Running(ctx, queue)
			return running == 1
		})
		return wait
	}

	t.Run("idle and added", func(t *testing.T) {
		awaitRow("the matching queues", func(served []string, _ plan.Offer) bool {
			return len(served) == 19 && !slices.Contains(served, "unmatched")
		})
		wantRanOnce(t, r.Rig.Run(t, job("team-7", "own.test")))
		must.Succeed(t, js.DeleteStream(ctx, "OBJ_sandpit-team-8"))
		makeStreams("team-new")
		set(store.QueueSettings{Queue: "team-new", EgressAllow: []string{"set.test"}})
		wantRanOnce(t, r.Rig.Run(t, job("team-new", "set.test")))
		want(t, r.Rig.Run(t, job("team-new", "own.test")), jobs.StatusRejected, jobs.ReasonInvalidJob, "own.test")
	})

	t.Run("reweighted", func(t *testing.T) {
		set(store.QueueSettings{Queue: "team-new", Weight: 100, EgressAllow: []string{}})
		occupy(queue)
		for _, queue := range slices.Repeat([]string{"team-7", "team-new"}, 5) {
			labelled := job(queue)
			labelled.Labels = map[string]string{"round": "weights"}
			r.Start(t, labelled)
		}
		// A poll that was open brings a job, which is handed back. From then on both queues are in line.
		for _, queue := range []string{"team-7", "team-new"} {
			testenv.Eventually(t, "the backlog is seen", func() bool {
				status, _ := r.Rig.Store.Queues(ctx)
				return slices.ContainsFunc(status, func(row store.QueueStatus) bool { return row.Queue == queue && row.Backlog >= 4 })
			})
		}
		must.Succeed(t, r.Rig.Broker.Cancel(ctx, queue, "long"))
		var order []string
		for len(order) < 10 {
			if result := <-finished; result.Labels["round"] == "weights" {
				wantRanOnce(t, result)
				order = append(order, result.Queue)
			}
		}
		if slices.Contains(order[7:], "team-new") {
			t.Errorf("the heavier queue did not go first: %v", order)
		}
	})

	t.Run("a host is withdrawn from a live sandbox", func(t *testing.T) {
		box := r.create(t, jobs.Sandbox{Network: &jobs.Network{Allow: []string{"own.test"}}, Limits: jobs.Limits{MemoryMB: 64}})
		connect := jobs.Job{Sandbox: box, Limits: jobs.Limits{TimeoutS: 120}, Code: `proxy=${http_proxy#http://}; proxy=${proxy%/}; exec 3<>/dev/tcp/${proxy%:*}/${proxy##*:}
			printf 'GET http://own.test/ HTTP/1.1\r\nHost: own.test\r\n\r\n' >&3; read -r _ status _ <&3; echo $status`}
		r.prints(t, connect, "502\n")
		set(store.QueueSettings{Queue: queue, EgressAllow: []string{}})
		r.prints(t, connect, "403\n")
		_, err := r.Pause(ctx, queue, box, true)
		must.Succeed(t, err)
		r.prints(t, connect, "403\n")
		_, err = r.End(ctx, queue, box)
		must.Succeed(t, err)
	})

	t.Run("removed", func(t *testing.T) {
		conn, err := pgx.Connect(ctx, r.DatabaseURL)
		must.Succeed(t, err)
		defer conn.Close(ctx)
		wait := occupy("team-new")
		_, err = conn.Exec(ctx, `UPDATE sandpit_queue_settings SET removing = true WHERE queue = 'team-new'`)
		must.Succeed(t, err)
		awaitRow("that the queue is gone", func(served []string, _ plan.Offer) bool { return !slices.Contains(served, "team-new") })
		if result := wait(); result.Status != jobs.StatusCancelled {
			t.Errorf("its running job ended as %s", result.Status)
		}
		for _, name := range []string{"SANDPIT_JOBS_team-new", "SANDPIT_RESULTS_team-new", "SANDPIT_RESULTS_team-9"} {
			must.Succeed(t, js.DeleteStream(ctx, name))
		}
		testenv.Eventually(t, "what idle queues have lost is made again", func() bool {
			whole, _ := r.Rig.Broker.WholeQueues(ctx)
			return whole["team-8"] && whole["team-9"]
		})
		if left, err := r.Rig.Broker.Queues(ctx); err != nil || strings.Contains(fmt.Sprint(left), "team-new") {
			t.Errorf("the queues are %v, %v", left, err)
		}
		awaitReady(t, w)
	})
}
