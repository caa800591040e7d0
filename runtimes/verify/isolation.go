package verify

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/verify/probe"
)

const (
	cacheName = "sandpit-verify"
	// canary stands for the worker's secrets.
	canary = "VERIFY_CANARY"
)

func tryIsolation(ctx context.Context, s session) error {
	file, err := os.CreateTemp("", "sandpit-verify-")
	if err != nil {
		return err
	}
	defer func() { _, _ = file.Close(), os.Remove(file.Name()) }()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp4", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	address, err := netip.ParseAddrPort(listener.Addr().String())
	if err != nil {
		return err
	}
	findings, err := s.findings(ctx, probe.Isolation, file.Name(), address.Port(), canary)
	for _, c := range isolationClaims {
		s.recordFinding(c.probe, findings[c.probe])
	}
	return err
}

// ownCache holds a file that belongs to the program, and whose mode lets anyone write.
func ownCache() runtimes.Cache {
	return runtimes.Cache{
		Name: cacheName, Version: "0000000000000001",
		Open: func(context.Context) (io.ReadCloser, error) {
			var archive bytes.Buffer
			w := tar.NewWriter(&archive)
			err := errors.Join(
				w.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: probe.CacheFile, Mode: 0o666, Uid: runtimes.UID, Gid: runtimes.UID}),
				w.Close(),
			)
			return io.NopCloser(&archive), err
		},
	}
}

func tryCache(ctx context.Context, s session) error {
	findings, err := s.findings(ctx, probe.Cache, path.Join(runtimes.CachesDir, cacheName))
	s.recordFinding(caches, findings[probe.Cache])
	return err
}

// traces is the number under which one job leaves things for the next to find.
type traces int32

func newTraces() traces { return traces(1 + rand.Int32N(math.MaxInt32-1)) }

func (t traces) plant(ctx context.Context, s session) error {
	_, err := s.output(ctx, probe.Plant, t)
	return err
}

func (t traces) seekAfterScrub(ctx context.Context, s session) error {
	if err := s.sandbox.Scrub(ctx); err != nil {
		// A sandbox whose scrub failed is never reused, so no job can find anything in it.
		s.record(scrubbed, true, "not reused, as the scrub was in doubt: %s", client.Printable(err.Error()))
		return ctx.Err()
	}
	if err := s.load(ctx); err != nil {
		return err
	}
	return t.seek(ctx, s, scrubbed)
}

func (t traces) seekInFresh(ctx context.Context, s session) error { return t.seek(ctx, s, fresh) }

func (t traces) seek(ctx context.Context, s session, name string) error {
	findings, err := s.findings(ctx, probe.Seek, t)
	s.recordFinding(name, findings[probe.Seek])
	return err
}
