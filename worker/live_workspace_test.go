package worker_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/rig"
	"github.com/sandpit-run/sandpit/jobs"
)

func TestJobsInALiveSandboxKeepAndTakeWorkspaces(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Worker(t, onDocker(t))
	open := func(t *testing.T, sandbox jobs.Sandbox) {
		sandbox.TTLS, sandbox.Limits.MemoryMB, sandbox.WritableRoot = jobs.MaxTTLS, 256, new(false)
		_, err := r.Broker.Sandboxes().Create(t.Context(), sandbox)
		must.Succeed(t, err)
		t.Cleanup(func() { _, _ = r.Broker.Sandboxes().End(context.Background(), jobs.DefaultQueue, sandbox.ID) })
	}
	prints := func(t *testing.T, job jobs.Job, stdout string) jobs.Result {
		t.Helper()
		job.Limits.TimeoutS = testenv.Patience.Seconds()
		result := r.Run(t, job)
		if result.Status != jobs.StatusSucceeded || result.Stdout != stdout || job.KeepWorkspace && !result.Workspace.Kept {
			t.Fatalf("%s: %s %+v\n%s%s", result.Status, result.Message, result.Workspace, result.Stdout, result.Stderr)
		}
		return result
	}
	database, err := pgx.Connect(t.Context(), r.DatabaseURL)
	must.Succeed(t, err)
	defer database.Close(t.Context())
	storedMB := func() (size int) {
		must.Succeed(t, database.QueryRow(t.Context(), "SELECT sum(stored_bytes)::bigint >> 20 FROM sandpit_layers").Scan(&size))
		return size
	}

	for name, limits := range map[string]jobs.Limits{"disk": {}, "memory": {DiskMB: 64}} {
		t.Run("each byte is stored once, on "+name, func(t *testing.T) {
			prints(t, keeping(name+"-0", "mkdir folder; echo old | tee folder/a gone file"), "old\n")
			open(t, jobs.Sandbox{ID: name, From: name + "-0", Limits: limits})
			step := func(id, code string) jobs.Job {
				job := keeping(name+id, code)
				job.Sandbox = name
				return job
			}
			before := storedMB()
			prints(t, step("-1", "head -c 5M /dev/urandom >big; sha256sum big >sum; touch brief"), "")
			prints(t, step("-2", ":"), "")
			kept := prints(t, step("-3", "rm -r folder gone file brief; echo new >folder; mkdir file; ln -s ../sum file/link"), "").Workspace
			if stored := storedMB() - before; stored != 5 || kept.Bytes>>20 != 5 {
				t.Errorf("%d MB were stored for a workspace of %d bytes", stored, kept.Bytes)
			}
			const look, seen = "sha256sum -c file/link; cat folder; ls -I main.sh", "big: OK\nnew\nbig\nfile\nfolder\nsum\n"
			prints(t, from(name+"-3", look), seen)

			back, forth := step("-4", "cat folder/a gone file; ls -I main.sh"), step("-5", look)
			back.From, forth.From = name+"-0", name+"-3"
			prints(t, back, "old\nold\nold\nfile\nfolder\ngone\n")
			prints(t, forth, seen)
			prints(t, from(name+"-5", look), seen)
		})
	}

	for language, c := range map[string]struct{ main, helper, content, code string }{
		"go": {"main.go", "n.go", "package main\nconst n = 42", `package main
			import "os"
			func main() { own, _ := os.ReadFile("main.go"); os.Stdout.Write(own); os.WriteFile("out", []byte{n}, 0o644) }`},
		"java": {"Main.java", "N.java", "class N { static byte n = 42; }", `import java.nio.file.*;
			public class Snippet { public static void main(String[] a) throws Exception {
				System.out.print(Files.readString(Path.of("Main.java"))); Files.write(Path.of("out"), new byte[]{N.n}); } }`},
	} {
		t.Run(language+" is built apart", func(t *testing.T) {
			open(t, jobs.Sandbox{ID: language, Language: language, Files: []jobs.File{{Path: c.main, Content: "own"}, {Path: c.helper, Content: c.content}}})
			prints(t, jobs.Job{Sandbox: language, Code: c.code}, "own")
			prints(t, jobs.Job{Sandbox: language, Command: shell("cat out; ls -A -I .cache")}, "*"+c.main+"\n"+c.helper+"\nout\n")
		})
	}
}
