package docker

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"
	"github.com/moby/profiles/seccomp"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

func (r runtime) containerConfig(info system.Info, image imageInfo) *container.Config {
	return &container.Config{
		Image: image.id, Entrypoint: []string{guestPath}, Cmd: []string{wire.ServeArg},
		User: "0:0", WorkingDir: "/", Hostname: guest.Hostname,
		// These are for the guest alone, in place of whatever the image sets for its own Go programs.
		Env:         []string{"GOMAXPROCS=1", "GOGC=100", "GOMEMLIMIT=off", "GODEBUG="},
		AttachStdin: true, AttachStdout: true, AttachStderr: true, OpenStdin: true,
		// The guest's input then ends with our connection, so a dead worker's sandboxes stop by themselves.
		StdinOnce: true,
		// Unlike the network mode "none" alone, this skips libnetwork, which is half of a container's start.
		NetworkDisabled: r.makesLoopback(info),
		Healthcheck:     &container.HealthConfig{Test: []string{"NONE"}},
		Labels:          r.engine.containerLabels(runtimes.MaxIdle + r.engine.config.LongestJob),
	}
}

// makesLoopback reports whether the runtime brings a loopback device up by itself. runsc does so only with
// --network=none. Otherwise it takes the devices that are up in the container's namespace, and that needs libnetwork.
func (r runtime) makesLoopback(info system.Info) bool {
	if r.name != runtimes.GVisor {
		return true
	}
	flags := networkFlag.FindAllStringSubmatch(strings.Join(info.Runtimes[runscName].Args, " "), -1)
	return len(flags) > 0 && flags[len(flags)-1][1] == "none"
}

var networkFlag = regexp.MustCompile(`(?:^| )--?network[= ](\S+)`)

func (r runtime) hostConfig(info system.Info, size runtimes.Size, mounts []mount.Mount) *container.HostConfig {
	memory, pids := guest.MemoryCap(size), guest.PidsCap(size)
	host := &container.HostConfig{
		Mounts: mounts, Tmpfs: map[string]string{}, ReadonlyRootfs: true,
		NetworkMode: "none", IpcMode: container.IPCModeNone, Init: new(false),
		CapDrop: []string{"ALL"}, CapAdd: guest.Capabilities(), SecurityOpt: []string{"no-new-privileges"},
		LogConfig: container.LogConfig{Type: "none"},
	}
	for path, options := range guest.Tmpfs(size) {
		host.Tmpfs[path] = "rw,exec,nosuid,nodev," + options
	}
	if !r.makesLoopback(info) {
		// libnetwork would otherwise copy the host's name servers and domains into /etc/resolv.conf.
		host.DNS, host.DNSSearch = []string{"127.0.0.1"}, []string{"."}
	}
	if info.CgroupVersion == "2" {
		host.CgroupnsMode = container.CgroupnsModePrivate
	}
	if r.name == runtimes.GVisor {
		// gVisor's own kernel shares the cgroup, and dies if it is refused a thread or a page.
		const kernelBytes, bytesPerProcess, kernelThreads, threadsPerProcess = 128 << 20, 1 << 20, 256, 16
		memory += kernelBytes + pids*bytesPerProcess
		pids = kernelThreads + pids*threadsPerProcess
		// With this capability, which no program gets, the guest's own threads do not count against pids.
		host.Runtime, host.CapAdd = runscName, append(host.CapAdd, "SYS_RESOURCE")
	} else {
		// Named, because the guest must know its kernel, and the daemon's default may be another.
		host.Runtime = "runc"
		host.SecurityOpt = append(host.SecurityOpt, "seccomp="+seccompProfile())
		// A closed connection then frees its port at once, for the next job under reuse too.
		host.Sysctls = map[string]string{"net.ipv4.tcp_max_tw_buckets": "0"}
	}
	host.Resources = container.Resources{Memory: memory, MemorySwap: memory, PidsLimit: &pids, NanoCPUs: int64(size.CPUs * 1e9)}
	return host
}

// seccompProfile is Docker's default for the host's own architecture alone, whatever the daemon's is.
// runc compiles it at every start, which takes much longer with the 32-bit ones.
var seccompProfile = sync.OnceValue(func() string {
	profile := seccomp.DefaultProfile()
	profile.ArchMap = nil
	profile.Syscalls = slices.DeleteFunc(profile.Syscalls, func(rule *seccomp.Syscall) bool {
		return rule.Includes != nil && len(rule.Includes.Caps) > 0
	})
	text, err := json.Marshal(profile)
	if err != nil {
		panic(err) // It holds nothing that JSON refuses.
	}
	return string(text)
})
