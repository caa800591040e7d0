package broker_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sandboxio"
)

// link is what both ends have beside net.Conn.
type link interface {
	net.Conn
	CloseWrite() error
	Abort()
}

type linkDialer interface {
	DialSandbox(ctx context.Context, queue, id string) (net.Conn, error)
}

func always() bool { return true }

func listenFor(t *testing.T, b *broker.Broker, id string, serving func() bool) net.Listener {
	t.Helper()
	listener, err := b.ListenSandbox("q", id, serving)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// dialLink tries again after silence, which a loaded machine can cause.
func dialLink(t *testing.T, b linkDialer, id string) (conn net.Conn, err error) {
	t.Helper()
	testenv.Eventually(t, "the holder answers", func() bool {
		conn, err = b.DialSandbox(t.Context(), "q", id)
		return !errors.Is(err, broker.ErrNoHolder)
	})
	if err == nil {
		t.Cleanup(conn.(link).Abort)
	}
	return conn, err
}

// linkPair greets, so as to pass over what a dial that gave up has left.
func linkPair(t *testing.T, b linkDialer, id string, listener net.Listener) (dialer, holder link) {
	t.Helper()
	dialed, err := dialLink(t, b, id)
	must.Succeed(t, err)
	_, err = dialed.Write([]byte{1})
	must.Succeed(t, err)
	for {
		accepted, err := listener.Accept()
		must.Succeed(t, err)
		t.Cleanup(accepted.(link).Abort)
		if n, _ := accepted.Read(make([]byte, 1)); n == 1 {
			return dialed.(link), accepted.(link)
		}
		_ = accepted.Close()
	}
}

// transfer sends seeded bytes in pieces of seeded sizes, and checks that exactly those arrive. It calls midway once half have.
func transfer(t *testing.T, from, to link, seed byte, size int, midway func()) {
	sent := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(sent)
	piece := func(r *rand.Rand) int { return 1 + r.IntN(1<<r.IntN(21)) }
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		for r, rest := rand.New(rand.NewPCG(uint64(seed), 1)), sent; len(rest) > 0; {
			n, err := from.Write(rest[:min(piece(r), len(rest))])
			if rest = rest[n:]; err != nil {
				t.Errorf("seed %d: write: %v", seed, err)
				break
			}
		}
		_ = from.CloseWrite()
	})
	got, n, err := make([]byte, size+1), 0, error(nil)
	midway = sync.OnceFunc(midway)
	for r := rand.New(rand.NewPCG(uint64(seed), 2)); err == nil && n <= size; {
		var more int
		more, err = to.Read(got[n:min(n+piece(r), len(got))])
		if n += more; n >= size/2 {
			midway()
		}
	}
	if !errors.Is(err, io.EOF) || !bytes.Equal(got[:n], sent) {
		t.Errorf("seed %d: got %d of %d bytes, equal: %v, then %v", seed, n, size, bytes.Equal(got[:n], sent), err)
		from.Abort()
	}
}

func transferBothWays(t *testing.T, dialer, holder link, seed byte, up, down int, midway func()) {
	var ways sync.WaitGroup
	ways.Go(func() { transfer(t, dialer, holder, seed, up, midway) })
	ways.Go(func() { transfer(t, holder, dialer, seed+128, down, func() {}) })
	ways.Wait()
}

func TestLinksCarryEveryByteBothWays(t *testing.T) {
	b, _ := connect(t)
	// So few pages that the links must take turns at them.
	limits := broker.NewLinkLimits(100, 48, testenv.Patience)
	listener, err := limits.Listen(b, "a")
	must.Succeed(t, err)
	defer listener.Close()
	sizes := []int{0, 1, broker.LinkPageBytes, broker.LinkPageBytes + 1, 1 << 20, 3<<20 + 7}
	var links sync.WaitGroup
	for seed := range byte(18) {
		r := rand.New(rand.NewPCG(uint64(seed), 0))
		dialer, holder := linkPair(t, broker.PatientDialer{Broker: b, Patience: testenv.Patience}, "a", listener)
		links.Go(func() {
			transferBothWays(t, dialer, holder, seed, sizes[int(seed)%len(sizes)], r.IntN(1<<r.IntN(23)), func() {})
			_, _ = dialer.Close(), holder.Close()
		})
	}
	links.Wait()
	testenv.Eventually(t, "all is given back", func() bool {
		links, pages := limits.Used()
		return links == 0 && pages == 0
	})
}

func TestALinkPassesAnAccountsImportAndOutlastsReconnects(t *testing.T) {
	t.Parallel()
	holding := brokerOn(t, `max_payload: 64KB
		accounts {
			A { users: [{user: a, password: a}], exports: [{service: "sandpit.*.q.*"}] }
			B { users: [{user: b, password: b}], imports: [{service: {account: A, subject: "sandpit.io.q.*"}}] }
		}`)
	holderConn := holding.JetStream().Conn()
	dialerConn, err := broker.Dial(holderConn.ConnectedUrl(), nats.UserInfo("b", "b"))
	must.Succeed(t, err)
	defer dialerConn.Close()
	dialing, err := broker.New(dialerConn)
	must.Succeed(t, err)
	if _, err := dialing.DialSandbox(t.Context(), "q", "a"); !errors.Is(err, broker.ErrNoHolder) {
		t.Errorf("with no listener: %v", err)
	}
	listener, err := broker.NewLinkLimits(0, 256, testenv.Patience).Listen(holding, "a")
	must.Succeed(t, err)
	defer listener.Close()
	for seed, conn := range []*nats.Conn{dialerConn, holderConn} {
		dialer, holder := linkPair(t, broker.PatientDialer{Broker: dialing, Patience: testenv.Patience}, "a", listener)
		transferBothWays(t, dialer, holder, byte(seed), 6<<20, 6<<20, func() { _ = conn.ForceReconnect() })
		testenv.Eventually(t, "it has reconnected", func() bool { return conn.Stats().Reconnects > 0 })
	}
}

func TestALinkEndsCleanlyOnlyWhenItsWriterSaysSo(t *testing.T) {
	b, _ := connect(t)
	for name, test := range map[string]struct {
		end                   func(dialer, holder link, listener net.Listener)
		dialerReads, cleanEnd bool
	}{
		"dialer-closes":   {func(dialer, _ link, _ net.Listener) { _ = dialer.Close() }, false, true},
		"holder-closes":   {func(_, holder link, _ net.Listener) { _ = holder.Close() }, true, true},
		"dialer-aborts":   {func(dialer, _ link, _ net.Listener) { dialer.Abort() }, false, false},
		"holder-aborts":   {func(_, holder link, _ net.Listener) { holder.Abort() }, true, false},
		"listener-dialer": {func(_, holder link, listener net.Listener) { _, _ = listener.Close(), holder.Close() }, true, false},
		"listener-holder": {func(_, _ link, listener net.Listener) { _ = listener.Close() }, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			listener := listenFor(t, b, name, always)
			dialer, holder := linkPair(t, b, name, listener)
			writer, reader := dialer, holder
			if test.dialerReads {
				writer, reader = holder, dialer
			}
			sent := bytes.Repeat([]byte("x"), 30_000)
			_, err := writer.Write(sent)
			must.Succeed(t, err)
			test.end(dialer, holder, listener)
			got, err := io.ReadAll(reader)
			if test.cleanEnd && (err != nil || !bytes.Equal(got, sent)) || !test.cleanEnd && !errors.Is(err, broker.ErrLinkBroken) {
				t.Errorf("got %d bytes, then %v", len(got), err)
			}
			testenv.Eventually(t, "writing fails", func() bool {
				_, err := reader.Write(sent[:1])
				return err != nil
			})
		})
	}
}

func TestALinkKeepsDeadlinesAndItsWindow(t *testing.T) {
	b, _ := connect(t)
	dialer, holder := linkPair(t, b, "a", listenFor(t, b, "a", always))
	for _, ends := range [][2]link{{dialer, holder}, {holder, dialer}} {
		near, far := ends[0], ends[1]
		time.AfterFunc(20*time.Millisecond, func() { _ = near.SetReadDeadline(time.Unix(1, 0)) })
		if _, err := near.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("read: %v", err)
		}
		must.Succeed(t, near.SetDeadline(time.Now().Add(300*time.Millisecond)))
		n, err := near.Write(make([]byte, 8<<20))
		if !errors.Is(err, os.ErrDeadlineExceeded) || n > 2<<20 {
			t.Fatalf("with no reader, wrote %d bytes: %v", n, err)
		}
		must.Succeed(t, near.SetDeadline(time.Time{}))
		_, err = io.ReadFull(far, make([]byte, n))
		must.Succeed(t, err)
	}
}

func TestAListenerThatIsNotServingSaysNothingAndMovesNothing(t *testing.T) {
	b, _ := connect(t)
	var frozen atomic.Bool
	dialer, holder := linkPair(t, b, "a", listenFor(t, b, "a", func() bool { return !frozen.Load() }))
	frozen.Store(true)
	for _, end := range []link{dialer, holder} {
		_, err := end.Write([]byte("x"))
		must.Succeed(t, err)
	}
	for _, end := range []link{dialer, holder} {
		must.Succeed(t, end.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
		if n, err := end.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("read %d bytes: %v", n, err)
		}
		must.Succeed(t, end.SetReadDeadline(time.Time{}))
	}
	if _, err := b.DialSandbox(t.Context(), "q", "a"); !errors.Is(err, broker.ErrNoHolder) {
		t.Errorf("dial: %v", err)
	}
	frozen.Store(false)
	for _, end := range []link{dialer, holder} {
		_, err := io.ReadFull(end, make([]byte, 1))
		must.Succeed(t, err)
	}
}

func TestLinksAreCountedForEachSandboxAndForTheWorker(t *testing.T) {
	b, conn := connect(t)
	const spare = 3
	limits := broker.NewLinkLimits(broker.LinksPerSandbox-broker.LinksAssured+spare, 0, testenv.Patience)
	for _, sandbox := range []struct {
		id   string
		room int
	}{{"a", broker.LinksPerSandbox}, {"b", broker.LinksAssured + spare}, {"c", broker.LinksAssured}} {
		listener, err := limits.Listen(b, sandbox.id)
		must.Succeed(t, err)
		defer listener.Close()
		var reply *nats.Msg
		for i := range sandbox.room {
			reply, err = conn.Request("sandpit.io.q."+sandbox.id, broker.OpenRequest(byte(i)), testenv.Patience)
			must.Succeed(t, err)
		}
		if _, err := dialLink(t, b, sandbox.id); reply.Data[0] != 0 || !errors.Is(err, sandboxio.ErrTooMany) {
			t.Errorf("%s: the last that fits got the flags %d, and one more %v", sandbox.id, reply.Data[0], err)
		}
	}
}

func TestAListenerWithstandsADialerThatKeepsNoRules(t *testing.T) {
	b, conn := connect(t, "theirs")
	const pages = 4
	limits := broker.NewLinkLimits(0, pages, testenv.Patience)
	listener, err := limits.Listen(b, "a")
	must.Succeed(t, err)
	defer listener.Close()
	ask := func(request []byte) {
		_, err := conn.Request("sandpit.io.q.a", request, testenv.Patience)
		must.Succeed(t, err)
	}
	open := func(id byte) net.Conn {
		ask(broker.OpenRequest(id))
		accepted, err := listener.Accept()
		must.Succeed(t, err)
		t.Cleanup(func() { _ = accepted.Close() })
		return accepted
	}

	for _, junk := range [][]byte{nil, []byte("{}"), bytes.Repeat([]byte{0xff}, 100), broker.ReadRequest(1, -1)} {
		must.Succeed(t, conn.PublishRequest("sandpit.io.q.a", "nobody", junk))
	}
	must.Succeed(t, conn.PublishRequest("sandpit.io.q.a", "sandpit.cancel.theirs.b", broker.OpenRequest(9)))

	flooded := open(1)
	for range 3 {
		ask(broker.WriteRequest(1, 0, bytes.Repeat([]byte("x"), 900<<10)))
	}
	if _, used := limits.Used(); used != pages {
		t.Errorf("a flood took %d pages", used)
	}
	ask(broker.WriteRequest(1, 1<<40, []byte("gap")))
	misread := open(2)
	ask(broker.ReadRequest(2, 1<<40))
	for _, accepted := range []net.Conn{flooded, misread} {
		if _, err := io.ReadAll(accepted); !errors.Is(err, broker.ErrLinkBroken) {
			t.Errorf("after an impossible offset: %v", err)
		}
	}
	if cancelled, err := b.Cancelled(t.Context(), "theirs", "b"); err != nil || cancelled {
		t.Errorf("a reply landed in a queue: %v, %v", cancelled, err)
	}
}

func TestAnAbandonedLinkIsDropped(t *testing.T) {
	b, conn := connect(t)
	listener, err := broker.NewLinkLimits(0, 0, 50*time.Millisecond).Listen(b, "a")
	must.Succeed(t, err)
	defer listener.Close()
	must.Succeed(t, conn.PublishRequest("sandpit.io.q.a", "nobody", broker.OpenRequest(1)))
	accepted, err := listener.Accept()
	must.Succeed(t, err)
	defer accepted.Close()
	testenv.Await(t, "it is gone", accepted.(interface{ Gone() <-chan struct{} }).Gone())
	if _, err := io.ReadAll(accepted); !strings.Contains(fmt.Sprint(err), "stopped asking") {
		t.Errorf("read: %v", err)
	}
}
