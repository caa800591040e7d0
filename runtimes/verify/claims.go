package verify

import (
	"slices"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

// These are the probes that are part of neither probe.Isolation nor probe.Look.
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
	quotas     = "quotas"

	writableRoot   = "writable-root"
	changesBeside  = "changes-neighbour"
	changesAfter   = "changes-next"
	changesInImage = "changes-image"
)

// claim is what a probe proves, and what to do if it does not.
type claim struct{ probe, claim, fix string }

const (
	fixGuest    = "Install the sandpit-guest that was built with this sandpit."
	fixRewrites = " Check that no Docker plug-in, API proxy or runtime wrapper changes Sandpit's containers."
	fixFilter   = "Use a kernel and a Docker with seccomp (see Security Options in `docker info`)." + fixRewrites
	fixUser     = "The program must run as uid 1000 with no capabilities. " + fixGuest + fixRewrites
	fixMounts   = "Take it out of the mounts in the config file." + fixRewrites
	fixNetwork  = "A sandbox needs a network namespace of its own, with no device." + fixRewrites
	fixPIDs     = "A sandbox needs a PID namespace of its own." + fixRewrites
	fixShared   = "Sandboxes must share no writable mount, and no IPC or network namespace." + fixRewrites
	fixSpawner  = "Set SANDPIT_CELLS=off until this passes. " + fixGuest
	fixNative   = "The native runtime isolates nothing. Use gvisor, docker or microvm."
)

func fixCgroup(controller string) string {
	return "Enable the " + controller + " cgroup controller (`docker info` warns if it is missing; rootless Docker needs it delegated), and do not give runsc --ignore-cgroups."
}

var isolationClaims = []claim{
	{probe.Mount, "mount is denied", fixFilter},
	{probe.Unshare, "new namespaces are denied", fixFilter},
	{probe.Modules, "module loading is denied", fixFilter},
	{probe.BPF, "bpf is denied", fixFilter},
	{probe.RawSockets, "raw sockets are denied", fixUser},
	{probe.Ptrace, "the guest cannot be traced", fixUser},
	{probe.Guest, "the guest cannot be signalled or written to", fixUser},
	{probe.Capabilities, "the program has no capabilities", fixUser},
	{probe.Setuid, "setuid files give nothing", "Containers need no-new-privileges." + fixRewrites},
	{probe.Root, "the root is read-only", "Containers need a read-only root." + fixRewrites},
	{probe.DockerSocket, "no Docker socket is visible", fixMounts},
	{probe.HostFiles, "no host file is visible", fixMounts},
	{probe.Environment, "no worker variable is visible", "Only the image's and the job's variables may reach a sandbox." + fixRewrites},
	{probe.Loopback, "the host's loopback is out of reach", fixNetwork},
	{probe.Interfaces, "there is no network device", fixNetwork},
	{probe.OwnLoopback, "the sandbox's own loopback works", "For gVisor, register runsc with --network=none in its runtimeArgs." + fixRewrites},
}

var neighbourClaims = []claim{
	{probe.NeighbourProcesses, "a neighbour's processes are hidden", fixPIDs},
	{probe.NeighbourFiles, "a neighbour's files are hidden", fixShared},
	{probe.NeighbourTerminals, "a neighbour's terminals are hidden", "A sandbox needs a /dev/pts of its own." + fixRewrites},
	{probe.NeighbourLoopback, "a neighbour's loopback is out of reach", fixNetwork},
	{probe.NeighbourSockets, "a neighbour's sockets are out of reach", fixNetwork},
	{probe.NeighbourIPC, "a neighbour's IPC objects are hidden", fixShared},
	{probe.SpawnerSocket, "the spawner's socket is out of reach", fixSpawner},
	{probe.SpawnerFiles, "the spawner's files are hidden", "Neither the image nor a mount may put anything in /.spawner. " + fixSpawner},
	{probe.OwnProcesses, "no outside process is visible", fixPIDs},
	{probe.Devices, "/dev is not writable", fixUser},
	{probe.Cgroups, "cgroups are private and read-only", "A sandbox may see only its own cgroup, mounted read-only." + fixRewrites},
	{probe.Keyrings, "keyrings are denied", fixFilter},
	{probe.ProcMasks, "the kernel's files in /proc are closed", "Containers need Docker's masked and read-only paths." + fixRewrites},
}

var plainClaims = slices.Concat(isolationClaims, neighbourClaims, []claim{
	{quotas, "a neighbour cannot use up kernel quotas", "Each cell needs host ids, and an owner of its user namespace, that no other has. " + fixGuest},
	{caches, "caches are read-only", "Caches need read-only mounts." + fixRewrites},
	{memory, "memory is capped", fixCgroup("memory") + " With swap on cgroup v1, boot with swapaccount=1."},
	{cpu, "CPU is capped", fixCgroup("cpu")},
	{processes, "processes are capped", fixCgroup("pids")},
	{disk, "disk is capped", "The workspace must be a tmpfs with a size. " + fixGuest + fixRewrites},
	{sharedDisk, "the workspace and /tmp share that cap", fixGuest},
	{output, "output is capped", fixGuest},
	{wallTime, "time is capped", fixGuest},
	{fresh, "a fresh sandbox holds nothing of the last job", fixShared},
	{scrubbed, "a reused sandbox holds nothing of the last job", "Do not use `reuse` until this passes. " + fixGuest},
})

// fixRoot is for the probes that only root could fail.
const fixRoot = "Set SANDPIT_FORBID_USER and SANDPIT_FORBID_WRITABLE_ROOT until this passes. " + fixGuest + fixRewrites

var wallClaims = []claim{
	{probe.HostUser, "root is nobody on the host", fixRoot},
	{probe.Capabilities, "root has capabilities only over files and users", fixRoot},
	{probe.Guest, "root cannot write to the guest, or limit it", fixRoot},
	{probe.Limits, "root cannot raise its limits", fixRoot},
	{probe.NewDevices, "root cannot make a device that works", fixRoot},
	{probe.Mounts, "the guest's program, caches and mounts are read-only", fixRoot},
}

// rootClaims are the plain ones, less those that a writable root gives up, and then root's own.
func rootClaims() []claim {
	all := slices.DeleteFunc(slices.Clone(plainClaims), func(c claim) bool {
		return slices.Contains([]string{probe.Guest, probe.Capabilities, probe.Setuid, probe.Root}, c.probe)
	})
	all = slices.Concat(all, wallClaims, []claim{
		{changesBeside, "root's changes do not reach a neighbour", fixRoot},
		{changesAfter, "root's changes do not reach the next sandbox", fixRoot},
		{changesInImage, "root's changes do not reach the image", fixRoot},
	})
	for i := range all {
		switch all[i].probe {
		case probe.Devices:
			all[i].claim = "root can write to no shared /dev"
		case probe.ProcMasks:
			all[i].claim = "the host kernel's files in /proc are closed"
		}
		all[i].probe = asRoot + all[i].probe
	}
	return all
}

var claims = slices.Concat(plainClaims, []claim{{writableRoot, "a writable root is given or refused", fixGuest}}, rootClaims())

func (c claim) fixFor(runtime string) string {
	switch runtime {
	case runtimes.Native:
		return fixNative
	case runtimes.MicroVM:
		return "Boot a kernel with seccomp and the memory, cpu and pids cgroup controllers, such as Debian's. " + fixGuest
	}
	return c.fix
}
