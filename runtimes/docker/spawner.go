package docker

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/cell"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
)

// spawnerIdle is how long a spawner is kept after its last cell.
const spawnerIdle = time.Minute

// spawnerCalls are the system calls that a spawner needs beyond Docker's default profile. The guest's filter denies them again.
var spawnerCalls = []string{
	"clone", "unshare", "setns", "mount", "umount2", "pivot_root", "open_tree", "move_mount", "fsopen", "fsconfig", "fsmount", "fspick",
}

// storeCall is one more, for a spawner that has the store of layers.
const storeCall = "mount_setattr"

var errGivenUp = errors.New("the spawner was given up")

// spawner is a running container that makes cells.
type spawner struct {
	engine *Engine
	id     string
	stream *attachStream
	// ended is closed when the stream ends, at which the spawner exits if it has not yet.
	ended chan struct{}
	route route
	// stop ends the spawner and its cells, and removes its container.
	stop func()

	mutex sync.Mutex
	cells int
	// retired is set once it must take no more cells.
	retired bool
	idle    *time.Timer
}

// holdSpawner gives a spawner for one more cell, and starts it if need be. Call release when the cell is gone.
func (r runtime) holdSpawner(ctx context.Context, made makings) (*spawner, error) {
	spec := made.guest.Spec
	key := r.name + made.image.id + runtimes.Spec{Image: spec.Image, Caches: spec.Caches, Mounts: spec.Mounts}.Key()
	// Those that need more privileges get spawners of their own.
	key += fmt.Sprint(r.mountsStore(spec), spec.Storage.OnDisk)
	for {
		s, err := r.engine.spawners.get(ctx, key, func() (*spawner, error) { return r.startSpawner(ctx, made) })
		if err != nil || s.hold() {
			return s, err
		}
		r.engine.spawners.forgetIf(func(_ string, other *spawner) bool { return other == s })
	}
}

func (s *spawner) hold() bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !s.retired {
		s.cells++
	}
	return !s.retired
}

func (s *spawner) release() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.cells--; s.cells == 0 {
		s.idle.Reset(spawnerIdle)
	}
}

func (s *spawner) retire() {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.retired = true
}

func (s *spawner) stopIfIdle() {
	s.mutex.Lock()
	idle := s.cells == 0
	s.retired = s.retired || idle
	s.mutex.Unlock()
	if idle {
		s.stop()
	}
}

// awaitEnd reports whether a request failed because the spawner has gone. That news may come a little later.
func (s *spawner) awaitEnd(ctx context.Context, failure error) bool {
	if errors.Is(failure, errAnswered) {
		return false
	}
	select {
	case <-s.ended:
		return true
	case <-ctx.Done():
	case <-time.After(5 * time.Second):
	}
	return false
}

func (s *spawner) dial(ctx context.Context) (net.Conn, error) { return s.route.dial(ctx) }

// open makes a request whose connection goes on. A spawner that cannot be reached takes no more cells, so that the next start gets another.
func (s *spawner) open(ctx context.Context, request cell.Request) (net.Conn, cell.Reply, error) {
	patience := 2 * s.engine.patience
	if request.Memory != "" {
		patience = longestRestore
	}
	patient, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, reply, err := exchange(patient, s.dial, request)
	if err != nil && !errors.Is(err, errAnswered) && ctx.Err() == nil {
		s.retire()
		go s.stopUnlessItAnswers()
		err = fmt.Errorf("%w: %w", errGivenUp, err)
	}
	return conn, reply, err
}

// stopUnlessItAnswers spares the running cells if the failure was a passing one, such as a lack of descriptors.
func (s *spawner) stopUnlessItAnswers() {
	if _, err := s.engine.askPatiently(context.Background(), s.dial, cell.Request{Operation: cell.List}); err != nil {
		s.stop()
	}
}

func (r runtime) startSpawner(ctx context.Context, made makings) (_ *spawner, err error) {
	e := r.engine
	config, host, err := r.spawnerConfig(ctx, made)
	if err != nil {
		return nil, err
	}
	s := &spawner{engine: e, ended: make(chan struct{})}
	// The daemon may not see our folders even so, as when we are in a container.
	var socketDir string
	if local, err := runtimes.LocalHost(); err == nil && e.sharesMachine(made.daemon, local) {
		socketDir, _ = os.MkdirTemp(e.socketDirs())
	}
	if socketDir != "" {
		defer func() { _ = os.RemoveAll(socketDir) }()
		withSocket := *host
		withSocket.Mounts = append(slices.Clone(host.Mounts), mount.Mount{Type: mount.TypeBind, Source: socketDir, Target: cell.SocketDir})
		s.id, err = e.create(ctx, newName()+"-spawner", config, &withSocket)
	}
	if socketDir == "" || errdefs.IsInvalidArgument(err) {
		s.id, err = e.create(ctx, newName()+"-spawner", config, host)
	}
	if err != nil {
		return nil, err
	}
	if s.stream, err = e.startAttached(ctx, s.id); err != nil {
		return nil, errors.Join(err, e.discard(ctx, s.id))
	}
	if err = s.awaitReady(ctx); err == nil {
		s.route, err = e.routeTo(ctx, s.id, socketDir)
	}
	if err != nil {
		return nil, errors.Join(err, s.stream.Close(), e.discard(ctx, s.id))
	}
	s.stop = sync.OnceFunc(s.shutDown)
	s.idle = time.AfterFunc(spawnerIdle, s.stopIfIdle)
	e.running.Store(s, nil)
	go func() {
		_, _ = io.Copy(io.Discard, s.stream)
		s.retire()
		close(s.ended)
		s.stop()
	}()
	return s, nil
}

func (s *spawner) awaitReady(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = s.stream.Close() })()
	if _, err := bufio.NewReader(s.stream).ReadString('\n'); err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("the spawner did not start: %s", client.Printable(string(s.stream.complaints))))
	}
	return nil
}

func (s *spawner) shutDown() {
	e := s.engine
	defer e.running.Delete(s)
	s.retire()
	e.spawners.forgetIf(func(_ string, other *spawner) bool { return other == s })
	_, _ = s.stream.Close(), s.route.Close()
	// It is exiting by itself, and Docker then removes it. A janitor sees to one that is left.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	removed, failed := e.client.ContainerWait(ctx, s.id, container.WaitConditionRemoved)
	select {
	case <-removed:
	case err := <-failed:
		if !errdefs.IsNotFound(err) {
			_ = e.discard(ctx, s.id)
		}
	}
}

func (r runtime) spawnerConfig(ctx context.Context, made makings) (*container.Config, *container.HostConfig, error) {
	for folder := range guest.Tmpfs(made.guest.Spec.Size) {
		for _, mounted := range made.mounts {
			if strings.HasPrefix(mounted.Target, folder+"/") {
				return nil, nil, fmt.Errorf("the image's volume %s lies in %s, which is new in each cell", mounted.Target, folder)
			}
		}
	}
	settings := cell.Config{SharedUser: made.sharesUser()}
	const inert = "rw,noexec,nosuid,nodev,size=16m"
	host := &container.HostConfig{
		Mounts: slices.Clone(made.mounts), ReadonlyRootfs: true, AutoRemove: true, Runtime: "runc",
		// Docker makes the folders for these two, which cells mount anew.
		Tmpfs:       map[string]string{cell.PrivateDir: inert + ",mode=700", runtimes.WorkspaceDir: inert, "/tmp": inert},
		NetworkMode: "none", IpcMode: container.IPCModeNone, Init: new(false), LogConfig: container.LogConfig{Type: "none"},
		CapDrop: []string{"ALL"}, SecurityOpt: []string{"no-new-privileges", "apparmor=unconfined"}, Sysctls: sysctls(),
		CapAdd: []string{"SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE", "NET_ADMIN", "SETUID", "SETGID", "SETPCAP", "DAC_OVERRIDE", "KILL"},
		// Together, its cells weigh as much as a container for each core.
		Resources: container.Resources{CPUShares: int64(min(made.daemon.NCPU, 256)) * 1024, PidsLimit: new(int64(-1))},
	}
	if made.daemon.CgroupVersion == "2" {
		host.CgroupnsMode = container.CgroupnsModePrivate
	}
	if r.name == runtimes.GVisor {
		program, command, err := r.runsc(ctx, made)
		if err != nil {
			return nil, nil, err
		}
		// runsc confines itself, with filters of its own. Its file server needs the capabilities over files.
		settings.Runsc, host.Mounts = command, append(host.Mounts, program)
		host.SecurityOpt = append(host.SecurityOpt, "seccomp=unconfined")
		host.CapAdd = append(host.CapAdd, "CHOWN", "DAC_READ_SEARCH", "FOWNER", "FSETID", "SETFCAP")
		if lastFlag(command, "platform") == "kvm" {
			host.Devices = []container.DeviceMapping{{PathOnHost: "/dev/kvm", PathInContainer: "/dev/kvm", CgroupPermissions: "rw"}}
		}
	} else {
		calls := slices.Clone(spawnerCalls)
		if needsStore(made.guest.Spec) {
			calls = append(calls, storeCall)
		}
		host.SecurityOpt, host.CapAdd = append(host.SecurityOpt, seccompOption(calls...)), append(host.CapAdd, "SYS_NICE")
		if strings.Contains(strings.Join(made.daemon.SecurityOptions, " "), "name=apparmor") {
			settings.AppArmor = "docker-default"
		}
	}
	if r.mountsStore(made.guest.Spec) {
		r.addStore(made.guest.Spec, &settings, host)
	}
	text, err := json.Marshal(settings)
	config := r.containerConfig(made.daemon, made.image)
	config.Cmd, config.NetworkDisabled = []string{cell.SpawnerArg, string(text)}, true
	config.Labels = map[string]string{labelSpawner: r.engine.config.Deployment}
	return config, host, err
}
