package plan_test

import (
	"cmp"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// withCells has layers and disks on gvisor alone.
func withCells() plan.Offer {
	o := offer()
	o.Runtimes, o.ImageAllow = append(o.Runtimes, runtimes.Native), []string{"example.com/*"}
	o.Storage = map[string]plan.StorageOffer{runtimes.GVisor: {Layers: true, Disk: true}, runtimes.Docker: {Lacks: "cells are off"}}
	return o
}

var conda = plan.Environment{
	Image: "example.com/conda:1", Named: "example.com/conda:1", Dir: "/testbed",
	Env: []string{"PATH=/opt/conda/bin:/bin", "PYTHONUNBUFFERED=1", "HOME=/root", "OMP_NUM_THREADS={cpus}", "A=image"},
}

func TestWhatAnEnvironmentMayBeRefusedFor(t *testing.T) {
	banned := withCells()
	banned.ForbidUser, banned.ForbidWritableRoot, banned.ImageAllow = true, true, nil
	kept := plan.Environment{Image: "sandpit/python:1", KeptRoot: true}
	for _, c := range []struct {
		fields string
		offer  plan.Offer
		env    *plan.Environment
		want   string
	}{
		{`"template":"a.b:12","user":"1000:wheel","writable_root":true,"cwd":"sub"`, withCells(), nil, ""},
		{`"template":"a","image":"b"`, withCells(), nil, "image: cannot be used with template"},
		{`"template":"../a"`, withCells(), nil, "template: a name must"},
		{`"template":":1"`, withCells(), nil, "template: a name must"},
		{`"template":"a:latest"`, withCells(), nil, "version from 1 up"},
		{`"template":"a:0"`, withCells(), nil, "version from 1 up"},
		{`"template":"a:"`, withCells(), nil, "version from 1 up"},
		{`"template":"a:99999999999"`, withCells(), nil, "version from 1 up"},
		{`"user":"-1"`, withCells(), nil, "user: must be"},
		{`"user":"root\n"`, withCells(), nil, "user: must be"},
		{`"cwd":"a\u0000"`, withCells(), nil, "cwd: has a NUL"},
		{`"image":"example.com/a","runtime":"docker","cwd":"/","user":"sandpit"`, withCells(), nil, ""},
		{`"image":"example.com/a","runtime":"native"`, withCells(), nil, "image: needs a sandbox"},
		{`"template":"a","runtime":"docker"`, withCells(), nil, "template: needs a sandbox with layered storage, which the runtime docker does not give here: cells are off"},
		{`"writable_root":true,"runtime":"docker"`, withCells(), nil, "writable_root: needs"},
		{`"user":"root","runtime":"native"`, withCells(), nil, "user: needs"},
		{`"from":"a","runtime":"docker"`, withCells(), &kept, "from: needs"},
		{`"template":"a","user":"sandpit"`, banned, nil, ""},
		{`"user":"0"`, banned, nil, "SANDPIT_FORBID_USER"},
		{`"writable_root":true`, banned, nil, "SANDPIT_FORBID_WRITABLE_ROOT"},
		{`"from":"a"`, banned, &kept, `from: job "a" kept a writable root`},
		{`"from":"a"`, banned, &conda, "from: the image example.com/conda:1 is not"},
		{`"template":"a"`, banned, &conda, "template: the image example.com/conda:1 is not"},
		{`"from":"a"`, withCells(), &plan.Environment{Image: "once-a-profiles:1", KeptRoot: true}, "SANDPIT_IMAGE_ALLOW"},
	} {
		job, err := jobs.Decode([]byte(`{"language":"bash","command":"ls",` + c.fields + "}"))
		if err == nil && c.env != nil {
			_, err = plan.MakeIn(job, c.offer, *c.env)
		} else if err == nil {
			_, err = plan.Make(job, c.offer)
		}
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.fields, err, c.want)
		}
	}
}

func TestWhereAChildGoesOn(t *testing.T) {
	pinned := "example.com/a@sha256:" + strings.Repeat("0", 64)
	image := plan.Environment{Image: pinned, Named: "example.com/a:latest"}
	template, python := plan.Environment{Image: pinned, Named: image.Named, Template: "t:2"}, plan.Environment{Image: "sandpit/python:earlier"}
	for _, c := range []struct {
		parent plan.Environment
		child  jobs.Job
		// These are for a parent without a kept root, and with one.
		plain, kept string
	}{
		{python, jobs.Job{Language: "py"}, "own", "parent's"},
		{python, jobs.Job{Language: "bash"}, "own", "parent's"},
		{python, jobs.Job{Language: "go"}, "own", "language: does not fit"},
		{python, jobs.Job{Language: "py", Template: "t"}, "own", "made in the image sandpit/python and"},
		{image, jobs.Job{Language: "go"}, "parent's", "parent's"},
		{image, jobs.Job{Image: "example.com/a"}, "own", "parent's"},
		{image, jobs.Job{Image: pinned}, "own", "parent's"},
		{image, jobs.Job{Image: "example.com/a:2"}, "own", "image: does not fit"},
		{template, jobs.Job{}, "parent's", "parent's"},
		{template, jobs.Job{Template: "t"}, "own", "parent's"},
		{template, jobs.Job{Template: "t:2"}, "own", "parent's"},
		{template, jobs.Job{Template: "t:3"}, "own", "made in the template t:2"},
		{template, jobs.Job{Image: pinned}, "own", "image: does not fit"},
	} {
		for kept, want := range map[bool]string{false: c.plain, true: c.kept} {
			c.parent.KeptRoot = kept
			inherits, err := offer().Inherits(c.child, c.parent)
			got := map[bool]string{true: "parent's", false: "own"}[inherits]
			if err != nil {
				got = err.Error()
			}
			if !strings.Contains(got, want) {
				t.Errorf("%+v after %+v: got %s, want %s", c.child, c.parent, got, want)
			}
		}
	}
}

func TestEachNewFieldWaitsForTheUpgrade(t *testing.T) {
	for field, value := range map[string]string{"template": `"a"`, "image": `"a"`, "cwd": `"a"`, "user": `"a"`, "writable_root": "true"} {
		job := decode(t, `{"language":"bash","code":":","`+field+`":`+value+"}")
		for format := range plan.JobFormat + 1 {
			if got := plan.FieldUnknownTo(format, job); (got == field) != (format < plan.LayersFormat) {
				t.Errorf("%s, to format %d: %q", field, format, got)
			}
		}
	}
}

func TestAnImagesVariablesAndFolderHold(t *testing.T) {
	for fields, wantDir := range map[string]string{
		`"code":"import numpy"`: "", `"code":"1","cwd":"/tmp"`: "", `"command":"ls"`: "/testbed", `"steps":[{"command":["ls"]}]`: "/testbed",
		`"command":"ls","cwd":"sub"`: "sub", `"command":"ls","cwd":"/workspace/"`: "",
	} {
		made, err := plan.MakeIn(decode(t, `{"language":"python","env":{"A":"job"},"tests":[{"limits":{"pids":9}}],`+fields+"}"), withCells(), conda)
		must.Succeed(t, err)
		for _, step := range []plan.Step{made.Steps[0], made.TestStep(made.Tests[0])} {
			if spec := made.Spec(step, 0); step.Dir != wantDir || spec.Ahead != nil || spec.Imports != nil || spec.Image != conda.Image {
				t.Errorf("%s runs in %q, with %+v", fields, step.Dir, spec)
			}
			for _, entry := range []string{"PATH=/opt/conda/bin:/bin", "PYTHONUNBUFFERED=1", "OMP_NUM_THREADS={cpus}", "A=job", "PYTHON_CPU_COUNT=1"} {
				if !slices.Contains(step.Env, entry) || slices.Contains(step.Env, "HOME=/root") {
					t.Errorf("%s: want %s and no HOME in %q", fields, entry, step.Env)
				}
			}
		}
	}
}

func TestAnImageNeedsNeitherBashNorStdbuf(t *testing.T) {
	t.Chdir(t.TempDir())
	must.Succeed(t, os.WriteFile("main.sh", []byte(`echo "${BASH:+bash }$1"`), 0o600), os.WriteFile("main", []byte("#!/bin/sh\necho \"${_STDBUF_O:+stdbuf }$1\""), 0o700))
	for fields, tool := range map[string]string{
		`"language":"bash","code":":"`: "bash", `"language":"c","code":"1"`: "stdbuf", `"language":"c","command":"echo \"${BASH:+bash }$1\""`: "bash",
	} {
		made, err := plan.MakeIn(decode(t, `{"tests":[{"args":["a b"]}],`+fields+"}"), withCells(), conda)
		must.Succeed(t, err)
		argv := made.TestStep(made.Tests[0]).Argv
		for path, want := range map[string]string{"/usr/bin:/bin": tool + " a b\n", filepath.Join(t.TempDir(), "empty"): "a b\n"} {
			command := exec.Command(argv[0], argv[1:]...)
			command.Env = []string{"PATH=" + path}
			if got, err := command.CombinedOutput(); string(got) != want {
				t.Errorf("%q with PATH=%s printed %q, %v", argv, path, got, err)
			}
		}
	}
}

func TestALargeDiskTakesNoneOfTheCapacity(t *testing.T) {
	for fields, want := range map[string]string{
		`"command":"ls","limits":{"disk_mb":1024}`:                     "memory",
		`"command":"ls","build_limits":{"disk_mb":16000}`:              "memory",
		`"command":"ls","limits":{"disk_mb":1025},"runtime":"docker"`:  "memory",
		`"command":"ls","limits":{"disk_mb":16000,"memory_mb":8192}`:   "disk",
		`"command":"ls","tests":[{},{"limits":{"disk_mb":16000}}]`:     "disk",
		`"command":"make","build_limits":{"disk_mb":16000}`:            "disk",
		`"command":"ls","limits":{"disk_mb":16000,"memory_mb":8193}`:   "refused",
		`"command":"ls","limits":{"disk_mb":16000},"runtime":"docker"`: "refused",
	} {
		made, err := plan.Make(decode(t, `{"language":"bash",`+fields+"}"), withCells())
		got := map[bool]string{true: "disk", false: "memory"}[made.Storage.OnDisk]
		if _, refused := errors.AsType[*plan.NotOfferedError](err); refused {
			got = "refused"
		}
		if got != want {
			t.Errorf("%s: got %s, %v", fields, got, err)
		}
	}
}

func TestTheAllowListIsNotFooledByLookAlikes(t *testing.T) {
	hex := strings.Repeat("ab", 32)
	digest := "@sha256:" + hex
	for pattern, c := range map[string]struct{ allowed, refused string }{
		"": {"", "python"},
		"*": {"python example.com:5000/a/b:c",
			"sandpit/python docker.io/sandpit/bash:1 index.docker.io/sandpit/go DOCKER.IO/sandpit/go sha256:" + hex + " " + hex + " " + hex[:12] + " Python a//b -a https://a.com/b"},
		"python":          {"python python:3 library/python docker.io/library/python" + digest, "python3 evil/python evil.com/python python/evil localhost/python"},
		"python:3.*":      {"python:3.12-slim index.docker.io/python:3.9", "python python:312 python:2.7 python:3.12" + digest},
		"python:*":        {"python python" + digest, "python:5000/evil"},
		"python" + digest: {"python:any" + digest, "python"},
		"swebench/*":      {"swebench/sweb.eval.x86_64.a_1776_b-1:latest", "swebench swebench2/a swebench.io/a evil.com/swebench/a"},
		"ghcr.io/acme/*": {"ghcr.io/acme/a ghcr.io/acme/a/b:1",
			"ghcr.io/acme ghcr.io/acme2/a ghcrxio/acme/a ghcr.io.evil.com/acme/a ghcr.io:444/acme/a evil.com/ghcr.io/acme/a ghcr.io/acme/../b ghcr.io@evil.com/acme/a"},
		"ghcr.io/*/base":    {"ghcr.io/a/base:1", "ghcr.io/a/base/evil ghcr.io/a/evil:base"},
		"*.example.com/**":  {"a.b.example.com/c/d", "example.com/a aexample.com/a evil.com/a.example.com/b a.example.com:1/b a.example.com.evil.com/b"},
		"127.0.0.1:5000/*":  {"127.0.0.1:5000/a", "127.0.0.1:50001/a 127.0.0.1/a 127.0.0.11:5000/a"},
		"localhost:*/app-*": {"localhost:1/app-a", "localhost/app-a localhost.evil.com:1/app-a localhost:1/b/app-a"},
	} {
		o := plan.Offer{ImageAllow: strings.Fields(pattern)}
		must.Succeed(t, plan.CheckImagePattern(cmp.Or(pattern, "*")))
		for _, name := range strings.Fields(c.allowed + " " + c.refused) {
			full, err := o.AllowImage("image", name)
			if (err == nil) != slices.Contains(strings.Fields(c.allowed), name) || err == nil && full != plan.FullImageName(name) {
				t.Errorf("%s, for %s: %q, %v", pattern, name, full, err)
			}
		}
	}
	for _, pattern := range []string{"example.com*/a", "*example.com/a", "example.*/a", "example.com:50*/a", "https://example.com/*", "example.com/", "Python"} {
		if plan.CheckImagePattern(pattern) == nil {
			t.Errorf("%s is taken as a pattern", pattern)
		}
	}
}
