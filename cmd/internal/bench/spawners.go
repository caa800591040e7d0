package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
)

var errNoSpawner = errors.New("there is no spawner, as cells are off or the host refuses them")

// spawnerProcesses are those in a deployment's spawner containers. all has the cells' too.
type spawnerProcesses struct{ spawners, forkServers, all []int }

func (s *stack) spawnerProcesses(ctx context.Context) (found spawnerProcesses, err error) {
	if os.Geteuid() != 0 {
		return found, errors.New("reading other users' processes needs root")
	}
	ids, err := output(s.docker(ctx, "ps", "--quiet", "--filter", "label=sandpit.spawner="+s.Docker.Deployment))
	if err != nil {
		return found, err
	}
	if ids == "" {
		return found, errNoSpawner
	}
	firsts, err := output(s.docker(ctx, append([]string{"inspect", "--format", "{{.State.Pid}}"}, strings.Fields(ids)...)...))
	if err != nil {
		return found, err
	}
	children := childrenByParent()
	for field := range strings.FieldsSeq(firsts) {
		// A container that has just stopped has none.
		if first, _ := strconv.Atoi(field); first > 0 {
			found.add(first, children)
		}
	}
	return found, nil
}

// add takes a container's first process, and all that descend from it.
func (p *spawnerProcesses) add(first int, children map[int][]int) {
	if processName(first) == "docker-init" && len(children[first]) > 0 {
		first = children[first][0]
	}
	p.spawners = append(p.spawners, first)
	outside := userNamespace(first)
	for next := []int{first}; len(next) > 0; next = append(next[1:], children[next[0]]...) {
		p.all = append(p.all, next[0])
		// A job's Python is in its cell's user namespace.
		if strings.HasPrefix(processName(next[0]), "python") && userNamespace(next[0]) == outside {
			p.forkServers = append(p.forkServers, next[0])
		}
	}
}

func childrenByParent() map[int][]int {
	children := map[int][]int{}
	for pid := range processIDs() {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		if parent := numberAfter(status, "PPid:"); !math.IsNaN(parent) {
			children[int(parent)] = append(children[int(parent)], pid)
		}
	}
	return children
}

func processName(pid int) string {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	return strings.TrimSpace(string(name))
}

func userNamespace(pid int) string {
	name, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/user", pid))
	return name
}

// totalMB adds up a line of smaps_rollup. It is NaN for no processes.
func totalMB(pids []int, label string) float64 {
	if len(pids) == 0 {
		return math.NaN()
	}
	total := 0.0
	for _, pid := range pids {
		// Kernel threads, and processes that have just ended, have none.
		if mb := procMB(pid, "smaps_rollup", label); !math.IsNaN(mb) {
			total += mb
		}
	}
	return total
}
