package docker

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/client"
	"github.com/hashicorp/yamux"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"
)

// runscName is what gVisor is registered as in the daemon.
const runscName = "runsc"

// Config is an Engine's settings.
type Config struct {
	// Host is the daemon's address. If it is empty, the daemon is the one that the docker command would use.
	Host       string
	Deployment string
	// GuestPath is the sandpit-guest binary. Only starting a sandbox needs it.
	GuestPath string
	// LongestJob is added to runtimes.MaxIdle for a sandbox's maximum age.
	LongestJob time.Duration
	// CurrentImages are the default images that are not superseded. If it is empty, none is.
	CurrentImages []string
	// BuildImage is asked first when an image is missing. An image that is not ours is pulled.
	BuildImage func(ctx context.Context, ref string) (ours bool, err error)
	// ProfileImages are those that the operator's profiles name. No janitor removes them.
	ProfileImages []string
	// PullTimeout bounds a pull, with its wait for a turn. The default is 30 minutes.
	PullTimeout time.Duration
	// PullBytes bounds what one pull downloads. The default is 32 GiB.
	PullBytes int64
	// Credentials is the config.json with the logins for registries. By default it is the docker command's.
	Credentials string
	// LayerBudgetMB is the disk that unpacked layers may take on the host before the least recently used go. The default is 20 GB.
	LayerBudgetMB int
	// NoCells gives each sandbox a container of its own.
	NoCells bool
	// Runsc is gVisor's program on this machine, for cells. If it is empty, they use the one that is registered with Docker.
	Runsc string
	// RunscOnlyFound says that nobody named Runsc. One that is registered with Docker is then used in its place.
	RunscOnlyFound bool
	// RunscPlatform, if set, takes the place of the registered platform, or of runsc's default.
	RunscPlatform string
	Log           *slog.Logger
}

// Engine is one deployment's use of one Docker daemon. It is safe for concurrent use.
type Engine struct {
	config Config
	client *client.Client

	images      lazyCache[imageInfo]
	daemon      lazyCache[system.Info]
	guestMounts lazyCache[guestMounts]
	volumes     lazyCache[filledVolume]
	// vetted has what is wrong with each image that a job has brought, or nothing.
	vetted lazyCache[string]
	// identity is the first description of the daemon, which is never forgotten.
	identity lazyCache[system.Info]
	// guestDigest checks and hashes the guest binary.
	guestDigest     lazyCache[string]
	storageChecks   lazyCache[error]
	warnOfOldGVisor sync.Once

	// operators has the full names of the default images and the profiles', and jobImages those that jobs have lately brought.
	operators map[string]bool
	jobImages nameSet
	pulls     singleflight.Group
	pullTurns *semaphore.Weighted
	// life ends at Close, and all pulls with it.
	life context.Context
	end  context.CancelFunc
	// recheck is how long what is known of a job's image stands.
	recheck time.Duration

	// spawners are this engine's own, by what they are made of. tunnels lead to those of others, by container id.
	spawners lazyCache[*spawner]
	tunnels  lazyCache[*yamux.Session]
	// running has each spawner whose container may be there, and cellsWork whether each imageOn has been seen to take cells.
	running, cellsWork sync.Map
	anyRefused         atomic.Bool
	// patience is how long a spawner may take over a request that waits for nothing.
	patience time.Duration
}

// New does not contact the daemon.
func New(config Config) (*Engine, error) {
	options := []client.Opt{client.FromEnv, client.WithAPIVersionNegotiation()}
	source := "DOCKER_HOST"
	if config.Host != "" {
		options = append(options, client.WithHost(config.Host))
	} else if name := currentContext(); name != defaultContext {
		options, source = []client.Opt{withContext(name), client.WithVersionFromEnv(), client.WithAPIVersionNegotiation()}, "the context "+name
	}
	api, err := client.NewClientWithOpts(options...)
	if err != nil {
		return nil, fmt.Errorf("read Docker's address (%s): %w", source, err)
	}
	if config.Log == nil {
		config.Log = slog.New(slog.DiscardHandler)
	}
	config.PullTimeout, config.PullBytes = cmp.Or(config.PullTimeout, 30*time.Minute), cmp.Or(config.PullBytes, 32<<30)
	config.Credentials = cmp.Or(config.Credentials, filepath.Join(configDir(), "config.json"))
	e := &Engine{config: config, client: api, patience: 15 * time.Second, pullTurns: semaphore.NewWeighted(parallelPulls), recheck: 10 * time.Second}
	e.life, e.end = context.WithCancel(context.Background())
	e.operators = map[string]bool{}
	for _, ref := range slices.Concat(config.CurrentImages, config.ProfileImages) {
		e.operators[fullName(ref)] = true
	}
	return e, nil
}

// Close stops the engine's pulls and spawners, and releases its connections. Destroy the sandboxes first.
func (e *Engine) Close() error {
	e.end()
	var stopping sync.WaitGroup
	for each := range e.running.Range {
		stopping.Go(each.(*spawner).stop)
	}
	stopping.Wait()
	e.closeTunnels(func(string) bool { return true })
	return e.client.Close()
}

// Address is the daemon's, such as unix:///var/run/docker.sock.
func (e *Engine) Address() string { return e.client.DaemonHost() }

// HasGVisor reports whether the daemon has runsc registered, or cells have one to call.
func (e *Engine) HasGVisor(ctx context.Context) (bool, error) {
	info, err := e.client.Info(ctx)
	if err != nil {
		return false, e.failed("ask Docker for its runtimes", err)
	}
	return e.hasGVisor(info), nil
}

func (e *Engine) hasGVisor(info system.Info) bool {
	_, registered := info.Runtimes[runscName]
	return registered || (!e.config.NoCells && e.config.Runsc != "")
}

// failed names the action that went wrong, or the next step if the daemon cannot be reached at all.
func (e *Engine) failed(action string, err error) error {
	if client.IsErrConnectionFailed(err) {
		return fmt.Errorf("cannot reach Docker at %s: start it, check that this user may use it, or set DOCKER_HOST", e.Address())
	}
	return fmt.Errorf("%s: %w", action, err)
}
