package gateway_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker"
)

// steadyLease keeps a loaded machine from costing a test its sandboxes.
var steadyLease = broker.Topology{Lease: time.Minute}

// notebook calls the tools in one named workspace, through two gateways in turn.
type notebook struct {
	t      *testing.T
	name   string
	models [2]model
	calls  int
}

func (n *notebook) call(tool string, given arguments) string {
	n.calls++
	given["workspace"] = n.name
	return n.models[n.calls%2].call(n.t.Context(), tool, given)
}

func (n *notebook) code(language, code string) string {
	return n.call("run_code", arguments{"language": language, "code": code})
}

func (n *notebook) command(command string) string {
	return n.call("run_command", arguments{"command": command})
}

func (n *notebook) lastStep(client apiClient) (id string) {
	for step := 1; ; step++ {
		next := fmt.Sprint("mcp-", n.name, "-", step)
		if _, err := client.Store.Summary(n.t.Context(), jobs.DefaultQueue, next); err != nil {
			return id
		}
		id = next
	}
}

func printedOnly(text string) string { return "succeeded: exit code 0\n--- stdout ---\n" + text + "\n" }

func TestMCPIsACodeInterpreter(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	other, control := client.anotherGateway(t, gateway.Config{}), client.Broker.Sandboxes()
	config := worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 2, SandboxOvercommit: 100, Topology: steadyLease}
	config.Offer.Egress = map[string][]string{jobs.DefaultQueue: {"packages.test"}}
	client.Worker(t, config)
	open := func(t *testing.T, name string) *notebook {
		return &notebook{t: t, name: name, models: [2]model{client.model(t), other.model(t)}}
	}
	unended := func(t *testing.T, labels map[string]string) []jobs.SandboxState {
		found, err := control.List(t.Context(), jobs.DefaultQueue, broker.SandboxFilter{States: []string{jobs.SandboxRunning, jobs.SandboxPaused}, Labels: labels})
		must.Succeed(t, err)
		return found
	}
	sandboxOf := func(n *notebook) jobs.SandboxState {
		found := unended(n.t, map[string]string{"mcp.workspace": n.name})
		if len(found) != 1 {
			n.t.Fatalf("the workspace has the sandboxes %+v", found)
		}
		return found[0]
	}

	t.Run("variables, files and plots", func(t *testing.T) {
		n := open(t, "cells")
		n.call("write_file", arguments{"path": "main.py", "content": "answer = 42"})
		equal(t, "a value", n.code("python", "import main\nopen('out', 'w').write('kept')\nx = main.answer\nx + 1"), "succeeded: exit code 0\n--- result ---\n43\n")
		contains(t, n.code("python", "1 / 0"), "<error>failed", "ZeroDivisionError")
		equal(t, "a variable", n.code("py", "print(x)"), printedOnly("42"))
		n.command("mkdir sub; cd sub; export NAME=set")
		equal(t, "the shell", n.command("echo $PWD $NAME $PIP_RETRIES $(cat ../out ../main.py)"), printedOnly("/workspace/sub set 0 keptanswer = 42"))
		contains(t, n.code("python", "import matplotlib.pyplot as plt\nplt.plot([1, x])\nplt.show()"), `["figure 1"]`, `<image/png "\x89PNG`)

		contains(t, n.call("run_command", arguments{"command": "echo ${https_proxy:+online} | tee fetched", "hosts": []string{"packages.test"}}), "another sandbox", "online\n")
		equal(t, "with no hosts", n.code("python", "print(x, open('fetched').read().strip())"), printedOnly("42 online"))
		contains(t, n.call("run_code", arguments{"code": "print(x)", "memory_mb": 128}), "keeps its", "42")
		contains(t, n.call("run_code", arguments{"code": "print(x)", "memory_mb": 128, "reset": true}), "NameError")
		contains(t, n.call("run_code", arguments{"code": "print(open('out').read())", "memory_mb": 256}), "are gone, as the higher limit", "---\nkept\n")
	})

	t.Run("languages take turns", func(t *testing.T) {
		n := open(t, "mixed")
		n.command("echo mine | tee main.c main >/dev/null; echo '#define N 7' >n.h; mkdir -p old/deep swap; touch old/deep/file; (sleep 0.1; touch late) &")
		n.code("python", "x = 6; held = open('n.h')")
		testenv.Eventually(t, "the file is written", func() bool { return !strings.Contains(n.call("read_file", arguments{"path": "late"}), "No such") })
		const program = `#include "n.h"
			#include <stdlib.h>
			int main() { return N - 7 + system("cat main.c main late; rm -r old swap; echo 7 >swap; chmod 700 swap; ln -s swap link"); }`
		equal(t, "C", n.code("c", program), printedOnly("mine\nmine"))
		contains(t, n.code("c", "int main() { nonsense; }"), "<error>failed", "main.c:1")
		equal(t, "back in Python", n.code("python", "import os; print(x * int(open('link').read()), os.access('swap', os.X_OK), os.fstat(held.fileno()).st_nlink, *sorted(os.listdir()))"),
			printedOnly("42 True 1 late link main main.c n.h swap"))
	})

	t.Run("no file goes with a sandbox", func(t *testing.T) {
		// The steps of the first release name no sandbox.
		first := shell("mcp-lasting-1", "echo old >file")
		first.KeepWorkspace, first.Labels = true, map[string]string{"mcp.workspace": "lasting", "mcp.from": ""}
		client.run(t, first)
		n := open(t, "lasting")
		equal(t, "what was stored", n.command("x=set; cat file; echo new >>file"), printedOnly("old"))
		sandbox := sandboxOf(n)
		if sandbox.TTLS > 120 {
			t.Errorf("an idle sandbox has %g s", sandbox.TTLS)
		}

		_, err := control.Extend(t.Context(), jobs.DefaultQueue, sandbox.ID, 0.001)
		must.Succeed(t, err)
		testenv.Eventually(t, "it is paused", func() bool { return sandboxOf(n).State == jobs.SandboxPaused })
		equal(t, "a file, after its time", n.call("read_file", arguments{"path": "file"}), "old\nnew\n")
		equal(t, "a variable, after its time", n.command("echo $x"), printedOnly("set"))

		_, err = control.Pause(t.Context(), jobs.DefaultQueue, sandbox.ID, true)
		must.Succeed(t, err)
		contains(t, n.command("echo ${x-unset}; echo newer >>file"), "variables of earlier calls are gone", "unset")

		_, _, err = client.Store.EndSandbox(t.Context(), jobs.DefaultQueue, sandbox.ID, -1, jobs.ReasonWorkerLost, "")
		must.Succeed(t, err)
		equal(t, "a file, with no sandbox", n.call("read_file", arguments{"path": "file", "offset": 4}), "new\nnewer\n")
		contains(t, n.command("cat file"), "are gone, as the sandbox's worker was lost", "old\nnew\nnewer\n")
		equal(t, "it is said once", n.command("echo on"), printedOnly("on"))
	})

	t.Run("a session's end gives its room back", func(t *testing.T) {
		m := client.model(t)
		hash := sha256.Sum256([]byte(m.ID()))
		own := map[string]string{"mcp.workspace": fmt.Sprintf("%.8x", hash)}
		contains(t, m.call(t.Context(), "run_command", arguments{"command": "true"}), "succeeded")
		equal(t, "sandboxes", len(unended(t, own)), 1)
		testenv.Eventually(t, "the session is ended", func() bool {
			return client.send(t, "DELETE /mcp", "", "Mcp-Session-Id", m.ID()).status == http.StatusNoContent
		})
		equal(t, "sandboxes", len(unended(t, own)), 0)
	})

	t.Run("a worker of the first release has no sandboxes", func(t *testing.T) {
		checkIn := func(state string) {
			_, err := client.Store.CheckIn(t.Context(), store.Worker{ID: "old", Queues: []string{"default"}, State: state, Offer: json.RawMessage(`{}`), Pools: json.RawMessage(`[]`)})
			must.Succeed(t, err)
		}
		const apart = "its variables and processes are not kept"
		fresh, held := open(t, "plain"), open(t, "held")
		held.command("x=set")
		fresh.command("x=set")
		// It stores a workspace as one archive, as all were in that release.
		for _, n := range []*notebook{fresh, held} {
			testenv.Eventually(t, "the worker is noticed", func() bool {
				checkIn(store.WorkerReady)
				text := n.call("run_command", arguments{"language": "bash", "command": "echo 42 >n", "reset": true})
				last, err := client.Store.Summary(t.Context(), jobs.DefaultQueue, n.lastStep(client))
				must.Succeed(t, err)
				return strings.Contains(text, apart) && !store.IsLayered(last.WorkspaceObject)
			})
		}
		equal(t, "read_file", fresh.call("read_file", arguments{"path": "n"}), "42\n")
		checkIn(store.WorkerReady)
		fresh.call("run_command", arguments{"command": "true", "reset": true})
		checkIn(store.WorkerStopped)
		equal(t, "in a sandbox from before", held.command("echo $x $(cat n)"), printedOnly("set 42"))
		testenv.Eventually(t, "the worker is forgotten", func() bool { return fresh.command("echo $x $(cat n)") == printedOnly("42") })
	})
}

func TestAnIdleMCPSandboxGivesWayToAnother(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	client.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 1, MaxSandboxes: 1, Topology: steadyLease})
	m := client.model(t)
	run := func(workspace, command string) string {
		return m.call(t.Context(), "run_command", arguments{"language": "bash", "workspace": workspace, "command": command})
	}
	equal(t, "the first", run("a", "x=set; echo a | tee file"), printedOnly("a"))
	equal(t, "the second", run("b", "echo b"), printedOnly("b"))
	contains(t, run("a", "echo ${x-unset} $(cat file)"), "variables of earlier calls are gone", "unset a")
}

// A client that gets the error -32022 takes the server for one without sessions, and never tries initialize.
func TestMCPRefusesDiscoveryAsAnOlderServerWould(t *testing.T) {
	t.Parallel()
	client := startGateway(t, gateway.Config{})
	post := func(body string, headers ...string) answer {
		return client.send(t, "POST /mcp", body, append(headers, "Content-Type", "application/json", "Accept", "application/json, text/event-stream")...)
	}
	refused := post(`{"jsonrpc": "2.0", "id": 1, "method": "server/discover", "params": {"_meta": {
		"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}}}`,
		"Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", "server/discover")
	if refused.problem(t, http.StatusBadRequest, ""); strings.Contains(refused.body, "jsonrpc") {
		t.Errorf("got %s", refused.body)
	}
	begun := post(`{"jsonrpc": "2.0", "id": 2, "method": "initialize", "params": {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}}`)
	contains(t, begun.want(t, http.StatusOK).body, `"protocolVersion":"2025-11-25"`)
	client.send(t, "DELETE /mcp", "", "Mcp-Session-Id", begun.header.Get("Mcp-Session-Id")).want(t, http.StatusNoContent)
	client.send(t, "DELETE /mcp", "").problem(t, http.StatusBadRequest, "")
}
