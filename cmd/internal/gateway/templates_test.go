package gateway_test

import (
	"archive/tar"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/templates"
)

// folder is what `tar -cz .` makes of names and contents, in pairs.
func folder(t *testing.T, files ...string) string {
	t.Helper()
	var archive strings.Builder
	zipped := gzip.NewWriter(&archive)
	out := tar.NewWriter(zipped)
	for i := 0; i < len(files); i += 2 {
		must.Succeed(t, out.WriteHeader(&tar.Header{Name: "./" + files[i], Mode: 0o644, Size: int64(len(files[i+1]))}))
		_, err := io.WriteString(out, files[i+1])
		must.Succeed(t, err)
	}
	must.Succeed(t, errors.Join(out.Close(), zipped.Close()))
	return archive.String()
}

func (client apiClient) awaitNoContext(t *testing.T) {
	t.Helper()
	testenv.Eventually(t, "no context is left", func() bool {
		objects, err := client.Broker.Objects(jobs.DefaultQueue).List(t.Context())
		return err == nil && len(objects) == 0
	})
}

func TestTemplatesOverHTTP(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	stranger := client.withToken(t, store.Token{Queues: []string{"other"}})
	before := stranger.send(t, "GET /v1/templates/app", "").problem(t, http.StatusNotFound, "")
	testenv.Image(t, "bash")
	client.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Images: testenv.Engine(t), Slots: 1})

	context := folder(t, "data", "42\n", "Dockerfile", "FROM sandpit/bash\nARG WORD\nCOPY data /opt/\nRUN echo $WORD | tee -a /opt/data\n")
	log := client.send(t, "POST /v1/templates/app?follow=true&build_arg=WORD=a%3Db", context).want(t, http.StatusOK)
	contains(t, log.body, `[1/2] COPY data /opt/\n`, `"step":1,"data":"a=b\n"`, `"status":"succeeded"`)
	equal(t, "the first version", read[jobs.Result](t, client.send(t, "GET "+log.header.Get("Location"), ""), http.StatusOK).Template, "app:1")
	second := read[jobs.Result](t, client.send(t, "POST /v1/templates/app?wait=true&build_arg=WORD=c&memory_mb=64", context), http.StatusOK)
	if second.Template != "app:2" || !second.Steps[0].Cached || second.Steps[1].Cached || second.Steps[1].Limits.MemoryMB != 64 {
		t.Errorf("got %+v", second)
	}
	equal(t, "a job's output", client.run(t, jobs.Job{Language: "bash", Template: "app", Code: "cat /opt/data"}).Stdout, "42\nc\n")
	client.awaitNoContext(t)
	client.wantOnlyOwnJobs(t)

	// A publisher can put anything in the bucket.
	forged := jobs.Job{ID: "forged", Queue: jobs.DefaultQueue, Language: "dockerfile", Code: "FROM sandpit/bash\nCOPY data /\n", BuildTemplate: &jobs.TemplateBuild{Name: "app"}}
	must.Succeed(t, templates.Upload(t.Context(), client.Broker, &forged, func(to io.Writer) error { _, err := io.WriteString(to, context); return err }))
	must.Succeed(t, client.Broker.PutObject(t.Context(), forged.Queue, templates.ContextObject(forged.ID), strings.NewReader(folder(t, "data", "other"))))
	contains(t, client.run(t, forged).Message, "does not match context_sha256")

	equal(t, "what another queue sees", stranger.send(t, "GET /v1/templates/app", "").problem(t, http.StatusNotFound, ""), before)
	equal(t, "another queue's list", stranger.send(t, "GET /v1/templates", "").body, `{"templates":[]}`+"\n")
	stranger.send(t, "DELETE /v1/templates/app", "").problem(t, http.StatusNotFound, "")
	for _, line := range []string{"GET /v1/templates", "GET /v1/templates/app", "DELETE /v1/templates/app", "POST /v1/templates/app"} {
		stranger.send(t, line+"?queue=default", context).problem(t, http.StatusForbidden, "")
	}
	equal(t, "the latest", read[api.Templates](t, client.send(t, "GET /v1/templates", ""), http.StatusOK).Templates[0].BuildID, second.ID)
	equal(t, "the removal", client.send(t, "DELETE /v1/templates/app:2", "").body, `{"name":"app","versions":[2]}`+"\n")
	equal(t, "the latest now", read[store.Template](t, client.send(t, "GET /v1/templates/app", ""), http.StatusOK).Version, 1)
}

func TestABadBuildIsRefusedAtOnce(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	good := folder(t, "Dockerfile", "FROM sandpit/bash\n")
	for _, bad := range []struct{ path, body, field, detail string }{
		{"app", folder(t, "Dockerfile", "FROM sandpit/bash\r\n\r\nVOLUME /data\r\n"), "Dockerfile", "line 3"},
		{"app", "FROM sandpit/bash\n", "context", "not a whole tar archive"},
		{"app", good[:len(good)-3], "context", "not a whole tar archive"},
		{"app?dockerfile=Other", good, "context", `no file "Other"`},
		{"app:1", good, "template", "a name must be"},
		{"app?build_arg=A", good, "build_arg", "NAME=VALUE"},
		{"app?no_cache=perhaps", good, "no_cache", "true or false"},
		{"app?timeout_s=NaN", good, "build_limits.timeout_s", "must be from"},
	} {
		contains(t, client.send(t, "POST /v1/templates/"+bad.path, bad.body).problem(t, http.StatusBadRequest, bad.field).Detail, bad.detail)
	}
	offer := plan.Offer{
		Policy: plan.DefaultPolicy(), Runtimes: []string{runtimes.Docker}, DefaultRuntime: runtimes.Docker, JobFormat: plan.JobFormat,
		Storage: map[string]plan.StorageOffer{runtimes.Docker: {Layers: true}},
	}
	earlier, strict, plain := offer, offer, offer
	earlier.JobFormat, strict.ForbidUser, plain.Storage = 1, true, nil
	for want, offer := range map[string]plan.Offer{"an earlier release": earlier, "SANDPIT_FORBID_USER": strict, "layered storage": plain} {
		_, err := client.Store.CheckIn(t.Context(), store.Worker{
			ID: "only", Queues: []string{jobs.DefaultQueue}, State: store.WorkerReady, Offer: json.RawMessage(asJSON(t, offer)), Pools: json.RawMessage(`[]`),
		})
		must.Succeed(t, err)
		contains(t, client.send(t, "POST /v1/templates/app", good).problem(t, http.StatusUnprocessableEntity, "build_template").Detail, want)
	}
	client.awaitNoContext(t)
}
