package store_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"reflect"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

// heapGrowth is how much the heap in use grows during work, at most. It samples, so it can only err low.
func heapGrowth(work func()) (growth int64) {
	defer debug.SetGCPercent(debug.SetGCPercent(10))
	live := func() int64 {
		sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
		metrics.Read(sample)
		return int64(sample[0].Value.Uint64())
	}
	runtime.GC()
	before, done := live(), make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for {
		select {
		case <-done:
			return max(growth, live()-before)
		case <-time.After(time.Millisecond):
			growth = max(growth, live()-before)
		}
	}
}

func TestALargeResultsJSONIsNeverHeld(t *testing.T) {
	s, ctx := migrated(t), t.Context()
	const size, asJSON = 8 << 20, 48 << 20
	result := finished("a", strings.Repeat("\x00", size/2))
	result.Stderr = result.Stdout
	claim, err := s.Claim(ctx, request("a", time.Hour))
	must.Succeed(t, err)
	committing := heapGrowth(func() { err = s.Commit(ctx, claim, result, "") })
	must.Succeed(t, err)
	var record store.Record
	reading := heapGrowth(func() { record, err = s.Record(ctx, "q", "a") })
	must.Succeed(t, err)
	t.Logf("for %d MiB, committing held %d MiB and reading %d MiB", size>>20, committing>>20, reading>>20)
	if committing >= asJSON || reading >= asJSON || !reflect.DeepEqual(record.Result, result) {
		t.Error("that is too much, or the result changed")
	}
}

func TestALargeResultIsLikeAnyOther(t *testing.T) {
	address, admin := administered(t)
	s, ctx := open(t, address), t.Context()
	random := rand.New(rand.NewPCG(3, 4))
	text := func() string {
		piece := []string{"", "\x00<", "é\u2028\ufffd", "\"\\\n\b\f\x7f"}[random.IntN(4)]
		return strings.Repeat(piece, []int{1, 1 << 17, 1<<17 + 1}[random.IntN(3)])
	}
	output := func() jobs.Output {
		return jobs.Output{Stdout: text(), Stderr: text(), StderrBase64: []byte(text() + "\xff"), StdoutDropped: 1}
	}
	for _, id := range []string{"a", "b", "c"} {
		result := finished(id, "")
		result.Output = output()
		result.Steps = []jobs.StepResult{{Output: output()}, {Output: jobs.Output{Stdout: strings.Repeat("\x01", 1<<20)}}}
		result.Artifacts = []jobs.Artifact{{Path: "empty", Base64: []byte{}}, {Path: "stored", Object: "o"}, {Path: "inline", Base64: bytes.Repeat([]byte{1, 2, 3}, 1<<17)}}
		asked := request(id, time.Hour)
		asked.Body = []byte("\x00\xff" + id)
		claim, err := s.Claim(ctx, asked)
		must.Succeed(t, err)
		must.Succeed(t, s.Commit(ctx, claim, result, ""))
		must.Succeed(t, s.Commit(ctx, claim, result, ""))
		claim.Epoch--
		if err := s.Commit(ctx, claim, finished(id, strings.Repeat("\x02", 1<<20)), ""); !errors.Is(err, store.ErrFenced) {
			t.Errorf("a lost claim's commit gave %v", err)
		}

		record, err := s.Record(ctx, "q", id)
		if err != nil || !reflect.DeepEqual(record.Result, result) {
			t.Errorf("%s came back changed: %v", id, err)
		}
		// This is how replicas of the release before read it.
		var job, whole []byte
		var stored jobs.Result
		must.Succeed(t, admin.QueryRow(ctx, `
			SELECT job, result FROM sandpit_job_bodies JOIN sandpit_jobs USING (queue, id, finished_at) WHERE id = $1`, id).Scan(&job, &whole))
		must.Succeed(t, json.Unmarshal(whole, &stored))
		if !bytes.Equal(job, asked.Body) || !reflect.DeepEqual(stored, result) {
			t.Errorf("%s is stored changed, with the job %q", id, job)
		}
		record, err = s.RecordWithin(ctx, "q", id, int64(len(whole)-1))
		if err != nil || record.LeftOutBytes != int64(len(whole)) || record.Result.OutputExpired || record.Result.Steps[1].Stdout != "" {
			t.Errorf("%s within a limit: %d bytes of %d were left out: %v", id, record.LeftOutBytes, len(whole), err)
		}
	}
	_, err := s.DeleteOlder(ctx, store.AgingOutput, -time.Hour, 10)
	must.Succeed(t, err)
	record, err := s.Record(ctx, "q", "a")
	if err != nil || !record.Result.OutputExpired || record.Result.Status != jobs.StatusSucceeded {
		t.Errorf("after the output expired, got %+v: %v", record.Result, err)
	}
}
