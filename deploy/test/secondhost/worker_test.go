package secondhost

import (
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
	"github.com/sandpit-run/sandpit/worker/janitor"
)

const (
	// withServers begins a script whose commands use the servers of sandpit dev.
	withServers = "set -a; . data/env; set +a\n"
	// cellCgroups matches the cgroup of every cell.
	cellCgroups = "/sys/fs/cgroup/system.slice/docker-*.scope/sandpit-*"
)

// runsAWorker starts NATS, Postgres and a worker once, as that takes long here.
func (h host) runsAWorker(t *testing.T) {
	h.run(t, "root", `printf 'nameserver 127.0.0.99\nsearch host.example\n' >/etc/resolv.conf
		systemd-run --socket-property=ListenStream=127.0.0.1:7000 sleep infinity; : </dev/tcp/127.0.0.1/7000`)
	h.run(t, "user", `sandpit dev --dir data --deployment second --warm none --pool-memory-mb 1 --slots 2 --janitor-schedule 24h &>log &
		echo $! >pid
		until [[ -e data/env ]]; do kill -0 $! || { cat log; exit 1; }; sleep 1; done`)
	t.Run("holds each limit", h.eachLimitHolds)
	t.Run("loses its overdue cells to a janitor", h.janitorKillsOverdueCells)
	// The log would have the warning about a host that refuses cells.
	h.run(t, "user", `kill $(<pid); tail --pid=$(<pid) --follow /dev/null; cat log >&2`)
	left := h.run(t, "user", `docker ps --all --quiet; docker volume ls --quiet --filter label=sandpit.layers=second; cat /sys/block/loop*/loop/backing_file 2>/dev/null || true
		find /sys/fs/cgroup/system.slice /tmp -maxdepth 1 -name 'docker-*.scope' -o -name 'sandpit-spawner-*'
		grep --no-messages -e sandpit -e /docker/ /proc/1/mounts /proc/[0-9]*/comm || true`)
	if left != "" {
		t.Errorf("this is left:\n%s", left)
	}
}

// janitorKillsOverdueCells has a janitor that is a process of its own, so its only way to a spawner is a tunnel.
func (h host) janitorKillsOverdueCells(t *testing.T) {
	sleeper := limitCase{built: true, code: "sleep infinity", limits: jobs.Limits{TimeoutS: 600, MemoryMB: 48, Pids: 8, CPUs: 0.25, DiskMB: 2}}
	// Until a job's last step runs, its cell has other limits.
	h.run(t, "user", withServers+"sandpit submit"+asInput(t, sleeper.job(runtimes.Docker), sleeper.job(runtimes.GVisor))+`
		until [[ $(cat `+cellCgroups+`/cpu.max) == $'25000 100000\n25000 100000' ]]; do sleep 1; done
		sleep 2`)
	cells := h.cellsHaveSize(t, runtimes.Size{MemoryMB: 48, Pids: 8, DiskMB: 2})

	h.run(t, "user", "kill -STOP $(<pid)")
	defer h.run(t, "user", "kill -CONT $(<pid)")
	const spawners = "docker ps --quiet --filter label=sandpit.spawner=second"
	before := h.run(t, "user", spawners)
	// That is past their time limit, but within the starved time that is allowed for.
	h.run(t, "root", "date --set '+11 minutes'")
	if killed := h.sweep(t); len(killed) > 0 {
		t.Errorf("before their deadline, the janitor removed %s", killed)
	}
	h.run(t, "root", "date --set '+10 minutes'")
	if killed := h.sweep(t); !slices.Equal(killed, cells) {
		t.Errorf("the janitor removed %s, want %s", killed, cells)
	}
	if after := h.run(t, "user", spawners+"; compgen -G '"+cellCgroups+"' || true"); after != before {
		t.Errorf("the spawners were %q, and should be all that is left of %q", before, after)
	}
}

// cellsHaveSize reads from outside what the kernel enforces on one cell of each runtime. It gives their names.
func (h host) cellsHaveSize(t *testing.T, size runtimes.Size) (names []string) {
	found := h.run(t, "user", `for cell in `+cellCgroups+`; do echo $(cat $cell/{pids.max,memory.max,memory.swap.max,cpu.weight}) $cell; done | sort -n`)
	lines := strings.Split(found, "\n")
	if len(lines) != 2 {
		t.Fatalf("two jobs have these cells:\n%s", found)
	}
	for i, kernel := range []wire.Kernel{wire.Linux, wire.GVisor} {
		var pids, memory, swap, weight int64
		var cgroup string
		_, err := fmt.Sscan(lines[i], &pids, &memory, &swap, &weight, &cgroup)
		must.Succeed(t, err)
		const roomForFiles = 4 << 20
		wantMemory, wantPids := guest.Caps(kernel, size)
		if pids != wantPids || memory < wantMemory || memory > wantMemory+roomForFiles || swap != 0 || weight != 100 {
			t.Errorf("on %s, the processes, memory, swap and weight are %s, want %d %d 0 100", kernel, lines[i], wantPids, wantMemory)
		}
		names = append(names, path.Base(cgroup))
	}
	return slices.Sorted(slices.Values(names))
}

// sweep gives the names of the sandboxes that a janitor removes.
func (h host) sweep(t *testing.T) (names []string) {
	var actions []janitor.Action
	must.Succeed(t, json.Unmarshal([]byte(h.run(t, "user", "sandpit janitor --json --deployment second")), &actions))
	for _, action := range actions {
		if action.Kind == string(runtimes.KindSandbox) {
			names = append(names, action.Name)
		}
	}
	return slices.Sorted(slices.Values(names))
}
