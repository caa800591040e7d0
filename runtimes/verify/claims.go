package verify

import (
	"slices"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// The probes that are not among probe.Walls.
const (
	caches     = "caches"
	memory     = "memory"
	cpu        = "cpu"
	processes  = "processes"
	disk       = "disk"
	sharedDisk = "disk-shared"
	output     = "output"
	wallTime   = "time"
	fresh      = "fresh"
	scrubbed   = "scrubbed"
)

// claim is what a probe proves, and what to do if it does not.
type claim struct{ probe, claim, mend string }

const (
	mendGuest    = "Install the sandpit-guest that was built with this sandpit."
	mendRewrites = " Check that no Docker plug-in, API proxy or runtime wrapper changes Sandpit's containers."
	mendFilter   = "Use a kernel and a Docker with seccomp (see Security Options in `docker info`)." + mendRewrites
	mendUser     = "The program must run as uid 1000 with no capabilities. " + mendGuest + mendRewrites
	mendMounts   = "Take it out of the mounts in the config file." + mendRewrites
	mendNetwork  = "A sandbox needs a network namespace of its own, with no device." + mendRewrites
	mendNative   = "The native runtime isolates nothing. Use gvisor, docker or microvm."
)

func mendCgroup(controller string) string {
	return "Enable the " + controller + " cgroup controller (`docker info` warns if it is missing; rootless Docker needs it delegated), and do not give runsc --ignore-cgroups."
}

var wallClaims = []claim{
	{probe.Mount, "mount is denied", mendFilter},
	{probe.Unshare, "new namespaces are denied", mendFilter},
	{probe.Modules, "module loading is denied", mendFilter},
	{probe.BPF, "bpf is denied", mendFilter},
	{probe.RawSockets, "raw sockets are denied", mendUser},
	{probe.Ptrace, "the guest cannot be traced", mendUser},
	{probe.Guest, "the guest cannot be signalled or written to", mendUser},
	{probe.Capabilities, "the program has no capabilities", mendUser},
	{probe.Setuid, "setuid files give nothing", "Containers need no-new-privileges." + mendRewrites},
	{probe.Root, "the root is read-only", "Containers need a read-only root." + mendRewrites},
	{probe.DockerSocket, "no Docker socket is visible", mendMounts},
	{probe.HostFiles, "no host file is visible", mendMounts},
	{probe.Environment, "no worker variable is visible", "Only the image's and the job's variables may reach a sandbox." + mendRewrites},
	{probe.Loopback, "the host's loopback is out of reach", mendNetwork},
	{probe.Interfaces, "there is no network device", mendNetwork},
	{probe.OwnLoopback, "the sandbox's own loopback works", "For gVisor, register runsc with --network=none in its runtimeArgs." + mendRewrites},
}

var claims = slices.Concat(wallClaims, []claim{
	{caches, "caches are read-only", "Caches need read-only mounts." + mendRewrites},
	{memory, "memory is capped", mendCgroup("memory") + " With swap on cgroup v1, boot with swapaccount=1."},
	{cpu, "CPU is capped", mendCgroup("cpu")},
	{processes, "processes are capped", mendCgroup("pids")},
	{disk, "disk is capped", "The workspace must be a tmpfs with a size. " + mendGuest + mendRewrites},
	{sharedDisk, "the workspace and /tmp share that cap", mendGuest},
	{output, "output is capped", mendGuest},
	{wallTime, "time is capped", mendGuest},
	{fresh, "a fresh sandbox holds nothing of the last job", "Sandboxes must share no writable mount, and no IPC or network namespace." + mendRewrites},
	{scrubbed, "a reused sandbox holds nothing of the last job", "Do not use `reuse` until this passes. " + mendGuest},
})

func (c claim) mendFor(runtime string) string {
	switch runtime {
	case runtimes.Native:
		return mendNative
	case runtimes.MicroVM:
		return "Boot a kernel with seccomp and the memory, cpu and pids cgroup controllers, such as Debian's. " + mendGuest
	}
	return c.mend
}
