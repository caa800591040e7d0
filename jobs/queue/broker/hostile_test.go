package broker_test

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestAFullBucketRefusesJobsAndHoldsUpNoResult(t *testing.T) {
	b, _ := connect(t)
	ctx := t.Context()
	must.Succeed(t, b.Ensure(ctx, "q", broker.Topology{MaxObjectBytes: 100 << 10}))
	for range 3 {
		if _, err := b.Publish(ctx, broker.Message{Queue: "q", ID: "big", Body: bytes.Repeat([]byte("j"), 1<<20)}); !errors.Is(err, broker.ErrQueueFull) {
			t.Fatalf("a large job: %v", err)
		}
	}
	result := broker.NewResult("q", "a", jobs.StatusSucceeded, nil)
	result.Stdout, result.StdoutDropped, result.Stderr = strings.Repeat("o", 1<<20), 5, "short"
	result.Artifacts = []jobs.Artifact{{Path: "inline", Size: 1, Base64: []byte("x")}}
	must.Succeed(t, b.PublishResult(ctx, result, 1))
	got, err := b.Get(ctx, "q", "a")
	if err != nil || got.StdoutDropped != 5+1<<20 || got.Stderr != "short" || len(got.Artifacts) != 0 || got.ArtifactsOmitted == "" {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestDeletingAnObjectNeverReachesAnotherQueue(t *testing.T) {
	b, _ := connect(t, "mine", "theirs")
	ctx := t.Context()
	must.Succeed(t, b.PutObject(ctx, "theirs", "x", strings.NewReader("kept")))
	must.Succeed(t, b.PutObject(ctx, "mine", "other", strings.NewReader("kept")))
	_, err := b.JetStream().Publish(ctx, "$O.sandpit-mine.M."+base64.URLEncoding.EncodeToString([]byte("x")),
		[]byte(`{"name":"x","bucket":"sandpit-theirs","nuid":">","size":1,"chunks":1}`))
	must.Succeed(t, err)
	must.Succeed(t, b.DeleteObject(ctx, "mine", "x"))
	for queue, name := range map[string]string{"theirs": "x", "mine": "other"} {
		content, _, err := b.OpenObject(ctx, queue, name)
		must.Succeed(t, err)
		if data, err := io.ReadAll(content); string(data) != "kept" {
			t.Errorf("%s has %q, %v", queue, data, err)
		}
	}
}

func TestMetadataThatDoesNotParseStopsNeitherCleanUpNorStoring(t *testing.T) {
	b, conn := connect(t, "q")
	ctx, raw := t.Context(), rawClient(t, conn)
	const whole = 40
	for i := range whole {
		must.Succeed(t, b.PutObject(ctx, "q", fmt.Sprint("whole", i), strings.NewReader("kept")))
	}
	meta := func(name string) string { return "M." + base64.URLEncoding.EncodeToString([]byte(name)) }
	const sound, broken = "NATS/1.0\r\n\r\n", "NATS/1.0\r\nno colon\r\n\r\n"
	for _, m := range [][3]string{
		{"C.>", sound, "x"}, {"C.stray", broken, "x"}, {"M.!", sound, "{}"},
		{meta("misnamed"), sound, `{"name":"whole0"}`}, {meta("headers"), broken, "{}"}, {meta("body"), sound, "{"}, {meta("last"), sound, "{"},
	} {
		_, err := fmt.Fprintf(raw, "HPUB $O.sandpit-q.%s %d %d\r\n%s%s\r\n", m[0], len(m[1]), len(m[1])+len(m[2]), m[1], m[2])
		must.Succeed(t, err)
	}
	testenv.Eventually(t, "the last is stored", func() bool {
		_, _, err := b.OpenObject(ctx, "q", "last")
		return errors.Is(err, broker.ErrObjectDamaged)
	})
	objects, err := b.Objects("q").List(ctx)
	if err != nil || len(objects) != whole+4 || objects[whole].Name != "misnamed" || objects[whole+3].Stored.IsZero() {
		t.Fatalf("listed %+v, %v", objects, err)
	}
	if uploads, err := b.Objects("q").BrokenUploads(ctx, time.Now().Add(time.Hour)); err != nil || fmt.Sprint(uploads) != "[stray]" {
		t.Errorf("broken uploads: %q, %v", uploads, err)
	}
	for _, name := range []string{"headers", "body"} {
		must.Succeed(t, b.PutObject(ctx, "q", name, strings.NewReader("new")))
		if body, err := b.JobBody(ctx, "q", []byte(`{"object":"`+name+`"}`)); string(body) != "new" {
			t.Errorf("%s reads %q, %v", name, body, err)
		}
	}
	for _, object := range objects {
		must.Succeed(t, b.DeleteObject(ctx, "q", object.Name))
	}
	if left, err := b.Objects("q").List(ctx); err != nil || len(left) > 0 {
		t.Errorf("left %+v, %v", left, err)
	}
}

func TestAJobWithBrokenHeadersIsStillFound(t *testing.T) {
	b, conn := connect(t, "q")
	// The library would not send this.
	raw := rawClient(t, conn)
	const header = "NATS/1.0\r\nno colon\r\n\r\n"
	_, err := fmt.Fprintf(raw, "HPUB sandpit.jobs.q.a %d %d\r\n%s{}\r\n", len(header), len(header)+2, header)
	must.Succeed(t, err)
	testenv.Eventually(t, "the job is found", func() bool {
		found, err := b.Queued(t.Context(), "q", "a")
		return err == nil && string(found.Body) == "{}"
	})
}

func rawClient(t *testing.T, like *nats.Conn) net.Conn {
	address, err := url.Parse(like.Opts.Servers[0])
	must.Succeed(t, err)
	raw, err := net.Dial("tcp", address.Host)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = raw.Close() })
	password, _ := address.User.Password()
	_, err = fmt.Fprintf(raw, "CONNECT {\"headers\":true,\"user\":%q,\"pass\":%q}\r\n", address.User.Username(), password)
	must.Succeed(t, err)
	return raw
}
