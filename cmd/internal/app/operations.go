package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/bench"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/runtimes/verify"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/caches"
)

// These operations use the back ends directly, with no worker.

// VerifyReport is the outcome of Verify.
type VerifyReport struct {
	verify.Report
	Monitor string `json:"monitor,omitempty"`
	// Caveat is a weakness that remains even if every probe passed.
	Caveat string `json:"caveat,omitempty"`
}

// Verify runs every isolation probe on the default runtime. If image is empty, it chooses one.
func Verify(ctx context.Context, p *Process, s BackendSettings, offered OfferSettings, image string) (report VerifyReport, err error) {
	b, err := s.openTemporary(p, "verify")
	if err != nil {
		return report, err
	}
	config := verify.Config{Image: image, GuestPath: b.guestPath, Mounts: b.config.Offer().Mounts}
	if config.Runtime, err = offered.openDefault(ctx, b); err != nil {
		return report, err
	}
	if config.Runtime.Name() != runtimes.Native {
		if config.Image == "" {
			if config.Image, err = b.probeImage(ctx, nil); err != nil {
				return report, err
			}
		}
		defer b.removeLeftovers(ctx, p)
	}
	if config.Runtime.Name() == runtimes.MicroVM {
		description, err := b.vms.Describe(ctx)
		if err != nil {
			return report, err
		}
		report.Monitor, report.Caveat = description.Monitor, description.Caveat
	}
	report.Report, err = verify.Full(ctx, config)
	return report, err
}

// Images builds or pulls the missing images of some languages, or of all if none is named. With listOnly
// it changes nothing. Each row holds a language, its image, and "present", "missing" or "new".
func Images(ctx context.Context, p *Process, s ImageSettings, names []string, listOnly bool) (rows [][]string, err error) {
	b, err := BackendSettings{ImageSettings: s}.open(p, "")
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		names = b.profiles.Names()
	}
	refs := make([]string, len(names))
	for i, name := range names {
		// A few default images belong to no language.
		if language, err := findLanguage(b.profiles, name); err == nil {
			names[i], refs[i] = language, b.profiles[language].Image
		} else if refs[i] = images.Named("sandpit/" + name); !strings.HasPrefix(refs[i], "sandpit/e2b-") {
			return nil, err
		}
	}
	for i, name := range names {
		ref, state := refs[i], "missing"
		present, err := b.engine.HasImage(ctx, ref)
		if present {
			state = "present"
		} else if err == nil && !listOnly {
			state = "new"
			_, _, err = b.engine.Image(ctx, ref)
		}
		if err != nil {
			return nil, fmt.Errorf("the image of %s: %w", name, err)
		}
		rows = append(rows, []string{name, ref, state})
	}
	return rows, nil
}

// FillCache downloads packages in a sandbox of a language's image, and stores them as a cache's new version.
func FillCache(ctx context.Context, p *Process, s FillSettings, fill caches.Fill, language string) (cache store.Cache, err error) {
	// Mistakes are found before any server is started.
	proxy, err := s.Egress.proxy(nil)
	if err == nil {
		err = fill.Check(s.Egress.Allow)
	}
	if err != nil {
		return cache, err
	}
	ctx, servers, err := s.Servers.Connect(ctx, p, NeedsBoth)
	if err != nil {
		return cache, err
	}
	b, err := s.Backends.openDeployment(ctx, p, servers)
	if err != nil {
		return cache, err
	}
	defer b.leave(ctx)
	if language, err = findLanguage(b.profiles, cmp.Or(language, fill.Manifest.Language())); err != nil {
		return cache, err
	}
	fill.Image = b.profiles[language].Image
	runtime, err := s.Offered.openDefault(ctx, b)
	if err != nil {
		return cache, err
	}
	if runtime.Name() == runtimes.Native {
		return cache, errors.New("a cache is filled in a sandbox, as packages can run code: choose another runtime than native")
	}
	output := terminal.Guard(p.Stderr)
	filler := caches.Filler{
		Catalog: servers.Caches(), Runtime: runtime, Proxy: proxy, Allow: s.Egress.Allow,
		OnOutput: func(data []byte) { _, _ = output.Write(data) },
	}
	return filler.Fill(ctx, fill)
}

// Bench runs the benchmark in a temporary deployment, whose workers get this host's settings.
func Bench(ctx context.Context, p *Process, s BackendSettings, config bench.Config) (*bench.Report, error) {
	b, err := s.openTemporary(p, "bench")
	if err != nil {
		return nil, err
	}
	if _, _, err := b.engine.Image(ctx, b.profiles["python"].Image); err != nil {
		return nil, err
	}
	defer b.removeLeftovers(ctx, p)
	config.Env = []string{
		"SANDPIT_DEPLOYMENT=" + b.deployment, "SANDPIT_GUEST=" + b.guestPath, "SANDPIT_CONFIG=" + s.Config,
		"SANDPIT_DOCKER_HOST=" + s.DockerHost, "SANDPIT_DEBIAN_MIRROR=" + s.DebianMirror,
		"SANDPIT_CELLS=" + s.Cells, "SANDPIT_RUNSC=" + s.Runsc, "SANDPIT_RUNSC_PLATFORM=" + string(s.RunscPlatform),
		"SANDPIT_MICROVM_MONITOR=" + s.MicroVMMonitor, "SANDPIT_MICROVM_DIR=" + s.MicroVMDir,
		"SANDPIT_MICROVM_KERNEL=" + s.MicroVMKernel, "SANDPIT_MICROVM_KERNEL_MODULES=" + s.MicroVMKernelModules,
		fmt.Sprint("SANDPIT_UNSAFE_NATIVE=", config.TrustJobs),
	}
	config.Images = b.engine
	config.Docker = bench.Docker{
		Host: s.DockerHost, Deployment: b.deployment,
		Runsc: b.docker.Runsc, RunscPlatform: b.docker.RunscPlatform, RunscOnlyFound: b.docker.RunscOnlyFound,
	}
	config.Open = func(ctx context.Context, name string) (runtimes.Runtime, error) {
		return RuntimeSettings{UnsafeNative: config.TrustJobs}.open(ctx, b, name)
	}
	if slices.Contains(config.Suites, "runtimes") {
		config.Runtimes = workingRuntimes(ctx, p, b)
	}
	return bench.Run(ctx, config)
}

// workingRuntimes returns the runtimes that work on this host. Native comes first, as the baseline.
// It is safe here, as it runs only the benchmark's own programs.
func workingRuntimes(ctx context.Context, p *Process, b *backends) (found []bench.Candidate) {
	for _, name := range []string{runtimes.Native, runtimes.Docker, runtimes.GVisor, runtimes.MicroVM} {
		runtime, err := RuntimeSettings{UnsafeNative: true}.open(ctx, b, name)
		if err == nil {
			_, err = runtime.Check(ctx)
		}
		if err != nil {
			p.Note("%s is left out: %v", name, err)
			continue
		}
		candidate := bench.Candidate{Runtime: runtime}
		if name == runtimes.MicroVM {
			if description, err := b.vms.Describe(ctx); err != nil || description.Emulated {
				candidate.Caveat = "emulated"
			}
		}
		found = append(found, candidate)
	}
	return found
}
