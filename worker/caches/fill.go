package caches

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"net"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

const (
	defaultTimeout = 15 * time.Minute
	scriptsDir     = "scripts"
	caFile         = "ca.pem"
	destroyTimeout = time.Minute
)

//go:embed scripts
var scripts embed.FS

// Filler makes caches. The tool runs in a sandbox, as packages can run code while they are fetched.
type Filler struct {
	Catalog *Catalog
	Runtime runtimes.Runtime
	Proxy   *egress.Proxy
	// Allow is the operator's allow list. A fill may reach all of it, and nothing else.
	Allow []string
	// OnOutput, if set, gets what the tool prints, which is hostile. It must not block, nor keep data.
	OnOutput func(data []byte)
}

// Fill says what to fill a cache from.
type Fill struct {
	Name     string
	Manifest Manifest
	// Image has the tool, and is the one that jobs will use: wheels are built for its Python.
	Image string
	// Registry is a URL, or empty for the tool's default.
	Registry string
	// CA holds PEM certificates to trust in place of the image's.
	CA      []byte
	Timeout time.Duration
}

// Check reports what is wrong with a fill, before anything is started for it.
func (f Fill) Check(allow []string) error {
	if err := CheckName(f.Name); err != nil {
		return err
	}
	if f.Timeout < 0 {
		return errors.New("the timeout cannot be negative")
	}
	if f.Registry == "" {
		if len(allow) == 0 {
			return errors.New("a fill can reach only the hosts in SANDPIT_EGRESS_ALLOW, which is empty; list the registry's there")
		}
		return nil
	}
	// The URL is stored and given to jobs, so it can hold no secret; nor is one repeated here.
	address, err := url.Parse(f.Registry)
	if err != nil || address.Scheme != "http" && address.Scheme != "https" || egress.CheckEntry(address.Host) != nil {
		return errors.New("the registry must be an http or https URL, such as https://packages.example.com/simple")
	}
	if address.User != nil || strings.ContainsAny(f.Registry, `?#"\,| `) {
		return errors.New("the registry's URL must be a plain one, with no password or query: every job that mounts the cache can read it")
	}
	port := cmp.Or(address.Port(), map[string]string{"http": "80", "https": "443"}[address.Scheme])
	if entry := net.JoinHostPort(address.Hostname(), port); !egress.Covers(allow, entry) {
		return fmt.Errorf("the registry %s is not in SANDPIT_EGRESS_ALLOW", entry)
	}
	return nil
}

// Fill downloads the packages, and makes them the current version of the name. After an error the catalog is as it was.
func (f Filler) Fill(ctx context.Context, fill Fill) (store.Cache, error) {
	if err := fill.Check(f.Allow); err != nil {
		return store.Cache{}, err
	}
	sandbox, err := f.start(ctx, fill)
	if err != nil {
		return store.Cache{}, err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), destroyTimeout)
		defer cancel()
		_ = sandbox.Destroy(ctx) // A janitor removes what is left.
	}()
	hosts, err := f.download(ctx, sandbox, fill)
	if err != nil {
		return store.Cache{}, err
	}
	cache := store.Cache{Name: fill.Name, Tool: fill.Manifest.tool.name, Registry: fill.Registry, Hosts: hosts}
	workspace, exported := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The slack is for the tar's headers; pack holds the content to the limit.
		exported.CloseWithError(sandbox.Export(ctx, exported, MaxBytes+MaxEntries<<11))
	}()
	cache, err = f.Catalog.add(ctx, cache, workspace)
	_ = workspace.Close()
	<-done
	if errors.Is(err, runtimes.ErrTooLarge) {
		err = errTooLarge
	}
	return cache, err
}

func (f Filler) start(ctx context.Context, fill Fill) (runtimes.Sandbox, error) {
	host, err := f.Runtime.Check(ctx)
	if err != nil {
		return nil, err
	}
	return f.Runtime.Start(ctx, runtimes.Spec{Image: fill.Image, Size: runtimes.Size{
		MemoryMB: 2048, CPUs: float64(min(2, host.CPUs)), Pids: 512,
		// A tool holds packages both packed and unpacked while it works.
		DiskMB: 3 * MaxBytes >> 20, CarryMB: runtimes.CarryClass(2 * MaxManifestBytes),
	}})
}

// download runs the tool, and gives the hosts that it fetched from.
func (f Filler) download(ctx context.Context, sandbox runtimes.Sandbox, fill Fill) (hosts []string, err error) {
	tool := fill.Manifest.tool
	files := append(scriptFiles(), fill.Manifest.files...)
	env := append(tool.registryEnv(fill.Registry), "REGISTRY="+fill.Registry, "MANIFEST="+fill.Manifest.main, "SCRIPTS="+path.Join(runtimes.WorkspaceDir, scriptsDir),
		"PROJECT="+path.Join(runtimes.WorkspaceDir, inputDir), "CACHE="+path.Join(runtimes.WorkspaceDir, outputDir))
	if fill.CA != nil {
		files = append(files, runtimes.File{Path: caFile, Content: fill.CA})
		for _, name := range []string{"NPM_CONFIG_CAFILE", "PIP_CERT", "CARGO_HTTP_CAINFO", "SSL_CERT_FILE"} {
			env = append(env, name+"="+path.Join(runtimes.WorkspaceDir, caFile))
		}
	}
	if err := sandbox.Load(ctx, runtimes.Load{Files: files}); err != nil {
		return nil, err
	}

	session := f.Proxy.Session(f.Allow)
	serve, proxyEnv, end := session.Step(f.Allow)
	exec := runtimes.Exec{
		Argv: []string{"sh", path.Join(scriptsDir, tool.name+".sh")}, Env: append(env, proxyEnv...), Proxy: serve,
		Timeout: cmp.Or(fill.Timeout, defaultTimeout), OutputBytes: 1 << 20,
	}
	if f.OnOutput != nil {
		exec.OnOutput = func(_ bool, data []byte) { f.OnOutput(data) }
	}
	outcome, err := sandbox.Exec(ctx, exec)
	end()
	if err != nil {
		return nil, err
	}
	records, _ := session.Records()
	if outcome.ExitCode != 0 || outcome.Signal != "" || outcome.Limit == runtimes.LimitTime || outcome.Limit == runtimes.LimitMemory {
		return nil, explain(tool, exec.Timeout, outcome, records)
	}
	for _, record := range records {
		if record.Allowed && record.BytesReceived > 0 {
			hosts = append(hosts, hostPort(record))
		}
	}
	return hosts, nil
}

func scriptFiles() (files []runtimes.File) {
	entries, _ := scripts.ReadDir(scriptsDir) // Embedded files are always there.
	for _, entry := range entries {
		name := path.Join(scriptsDir, entry.Name())
		content, _ := scripts.ReadFile(name)
		files = append(files, runtimes.File{Path: name, Content: content})
	}
	return files
}

func hostPort(record jobs.Egress) string {
	return net.JoinHostPort(record.Host, strconv.Itoa(record.Port))
}

// explain adds what the proxy knows, as the tools report a denial poorly.
func explain(tool tool, timeout time.Duration, outcome runtimes.Outcome, records []jobs.Egress) error {
	var problem string
	switch {
	case outcome.Limit == runtimes.LimitTime:
		problem = fmt.Sprintf("%s did not finish in %s", tool.name, timeout)
	case outcome.Limit == runtimes.LimitDisk:
		return errTooLarge
	case outcome.Limit != "":
		problem = fmt.Sprintf("%s ran into the sandbox's limit on %s", tool.name, outcome.Limit)
	default:
		problem = fmt.Sprintf("%s failed with %s", tool.name, cmp.Or(outcome.Signal, "exit code "+strconv.Itoa(outcome.ExitCode)))
	}
	for _, record := range records {
		switch record.Reason {
		case egress.ReasonAllowed:
		case egress.ReasonNotInJobList:
			problem += fmt.Sprintf("; %s is not in SANDPIT_EGRESS_ALLOW", hostPort(record))
		case egress.ReasonAddressDenied:
			problem += fmt.Sprintf("; the address of %s is not in SANDPIT_EGRESS_PRIVATE", hostPort(record))
		default:
			problem += fmt.Sprintf("; %s: %s", hostPort(record), record.Reason)
		}
	}
	return errors.New(problem)
}

// These are the limits of one cache.
const (
	MaxBytes   = 1 << 30
	MaxEntries = 200_000
)

const (
	versionLength = 16
	// outputDir is the folder of the workspace in which a fill script leaves the cache.
	outputDir = "cache"
)

var (
	errTooLarge = fmt.Errorf("the packages exceed a cache's limit of %d MiB and %d files; split them over several caches", MaxBytes>>20, MaxEntries)
	errEmpty    = errors.New("there is nothing to cache: the files name no package to download")

	// fixedTime is late enough for zip, which tools write from cached files.
	fixedTime = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)
)

func versionOf(sum hash.Hash) string { return hex.EncodeToString(sum.Sum(nil))[:versionLength] }

// pack turns a sandbox's exported workspace, which is hostile, into a tar that any runtime can unpack without care:
// only folders and plain files, each after its folder. Owners and times are left out, so equal trees get equal versions.
func pack(to io.Writer, workspace io.Reader) (version string, err error) {
	sum := sha256.New()
	in, out := tar.NewReader(workspace), tar.NewWriter(io.MultiWriter(to, sum))
	isDir := map[string]bool{".": true}
	var bytes int64
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return "", err
		}
		name, inside := strings.CutPrefix(path.Clean(header.Name), outputDir+"/")
		if !inside {
			continue
		}
		clean, err := cleanHeader(name, header, isDir)
		if err != nil {
			return "", err
		}
		if clean.Size > MaxBytes-bytes || len(isDir) > MaxEntries {
			return "", errTooLarge
		}
		isDir[name] = clean.Typeflag == tar.TypeDir
		bytes += clean.Size
		if err := out.WriteHeader(clean); err != nil {
			return "", err
		}
		if _, err := io.CopyN(out, in, clean.Size); err != nil {
			return "", err
		}
	}
	if bytes == 0 {
		return "", errEmpty
	}
	if err := out.Close(); err != nil {
		return "", err
	}
	return versionOf(sum), nil
}

func cleanHeader(name string, header *tar.Header, isDir map[string]bool) (*tar.Header, error) {
	const maxPathBytes = 1024
	if _, repeated := isDir[name]; repeated || len(name) > maxPathBytes || !fs.ValidPath(name) || !isDir[path.Dir(name)] {
		return nil, fmt.Errorf("the fill left %.200q, which cannot be a path in a cache", name)
	}
	clean := &tar.Header{Name: name, Typeflag: header.Typeflag, Mode: 0o755, ModTime: fixedTime}
	switch header.Typeflag {
	case tar.TypeDir:
		clean.Name += "/"
	case tar.TypeReg:
		clean.Size = header.Size
		if header.Mode&0o100 == 0 {
			clean.Mode = 0o644
		}
	default:
		return nil, fmt.Errorf("the fill left %.200q, which is neither a folder nor a plain file", name)
	}
	return clean, nil
}
