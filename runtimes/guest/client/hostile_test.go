package client_test

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var (
	emptyReply = wire.Message(wire.KindReply, wire.Reply{})
	started    = wire.Frame{Kind: wire.KindStarted}
	toProxy    = wire.Message(wire.KindProxy, wire.Control{ID: 1})
	command    = runtimes.Exec{Argv: []string{"true"}, Timeout: time.Second, OutputBytes: 8, Stdin: []byte("input")}
)

// peer is the guest's end of a request.
type peer struct {
	*wire.Stream
	session *wire.Session
	conn    net.Conn
}

// connectTo gives a client whose guest starts well, and then answers the first request with misbehave.
func connectTo(t *testing.T, misbehave func(peer)) *client.Client {
	ours, theirs := net.Pipe()
	session := wire.GuestEnd(theirs)
	go func() {
		for _, answer := range []func(peer){sends(emptyReply), misbehave} {
			stream, err := session.Accept()
			if err == nil {
				_, err = stream.Next()
			}
			if err != nil {
				return
			}
			answer(peer{stream, session, theirs})
		}
	}()
	connected, err := client.Connect(t.Context(), ours, client.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { connected.Close(); session.Close() })
	return connected
}

// withFakeClock runs a test on synctest's clock, which also fails one that leaves a goroutine behind.
func withFakeClock(t *testing.T, test func(*testing.T)) {
	// yamux keeps timers in a pool, and no timer may pass between clocks. Two collections empty a pool.
	emptyPools := func() { runtime.GC(); runtime.GC() }
	emptyPools()
	defer emptyPools()
	synctest.Test(t, test)
}

func sends(frames ...wire.Frame) func(peer) {
	return func(guest peer) {
		guest.Discard()
		_ = guest.Send(frames...)
	}
}

func repeats(frame wire.Frame) func(peer) {
	return func(guest peer) {
		for guest.Send(frame) == nil {
			time.Sleep(time.Second)
		}
	}
}

// writes puts bytes on the connection itself.
func writes(data string) func(peer) {
	return func(guest peer) { _, _ = guest.conn.Write([]byte(data)) }
}

// The first request after Setup has this stream.
const requestStream = 3

// segment is a header of yamux's.
func segment(kind byte, flags uint16, stream uint32, length int) string {
	header := binary.BigEndian.AppendUint16([]byte{0, kind}, flags)
	return string(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(header, stream), uint32(length)))
}

// onStream wraps bytes so that they arrive on the request's stream.
func onStream(data string) (segments string) {
	for part := range slices.Chunk([]byte(data), wire.ChunkBytes) {
		segments += segment(0, 0, requestStream, len(part)) + string(part)
	}
	return segments
}

func hangsUp(guest peer) { _ = guest.conn.Close() }

// opens makes streams of the guest's own.
func opens(count int, first wire.Frame) func(peer) {
	return func(guest peer) {
		for range count {
			if stream, err := guest.session.Open(); err == nil {
				_ = stream.Send(first)
			}
		}
	}
}

func ends(outcome wire.Outcome) wire.Frame {
	return wire.Message(wire.KindReply, wire.Reply{Outcome: &outcome})
}

func stdout(text string) wire.Frame {
	return wire.Frame{Kind: wire.KindOutput, Payload: append([]byte{wire.Stdout}, text...)}
}

func TestABrokenGuestCostsOneCommand(t *testing.T) {
	for name, test := range map[string]struct {
		guest func(peer)
		want  error
	}{
		"garbage":             {writes("Segmentation fault\n"), wire.ErrProtocol},
		"a huge frame":        {writes(onStream("\x09\xff\xff\xff\xff")), wire.ErrProtocol},
		"garbage on a stream": {writes(onStream("Segmentation fault\n")), wire.ErrProtocol},
		"a huge segment":      {writes(segment(0, 0, requestStream, 1<<20)), wire.ErrProtocol},
		"half a segment":      {writes(segment(0, 0, requestStream, 9) + "a"), client.ErrSilent},
		"a ping":              {writes(segment(2, 1, 0, 0)), wire.ErrProtocol},
		"a reset":             {writes(segment(1, 8, requestStream, 0)), wire.ErrProtocol},
		"an unopened stream":  {writes(segment(0, 0, 99, 1) + "a"), wire.ErrProtocol},
		"one of our numbers":  {writes(segment(1, 1, 5, 0)), wire.ErrProtocol},
		"no reply":            {func(guest peer) { guest.Close() }, wire.ErrProtocol},
		"a step that started": {sends(started), wire.ErrProtocol},
		"nothing":             {func(peer) {}, client.ErrSilent},
		"half a frame":        {writes(onStream("\x09\x00\x00\x00\x09a")), client.ErrSilent},
		"chatter without end": {repeats(wire.Frame{Kind: wire.KindNearLimit}), client.ErrSilent},
		"a closed stream":     {hangsUp, client.ErrLost},
		"output past the cap": {sends(stdout("12345"), stdout("6789")), wire.ErrProtocol},
		"a third stream":      {sends(wire.Frame{Kind: wire.KindOutput, Payload: []byte("\x02a")}), wire.ErrProtocol},
		"network not allowed": {opens(1, toProxy), wire.ErrProtocol},
		"no outcome":          {sends(emptyReply), wire.ErrProtocol},
		"a false count":       {sends(stdout("abc"), ends(wire.Outcome{Written: [2]int64{1}})), wire.ErrProtocol},
		"an unknown limit":    {sends(ends(wire.Outcome{Limit: "<b>"})), wire.ErrProtocol},
		"an impossible code":  {sends(ends(wire.Outcome{ExitCode: 256})), wire.ErrProtocol},
		"a negative time":     {sends(ends(wire.Outcome{CPU: -1})), wire.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			withFakeClock(t, func(t *testing.T) {
				connected, began := connectTo(t, test.guest), time.Now()
				if _, err := connected.Exec(t.Context(), command); !errors.Is(err, test.want) || time.Since(began) > 17*time.Second {
					t.Fatalf("got %v after %v", err, time.Since(began))
				}
				<-connected.Done()
				time.Sleep(time.Second)
			})
		})
	}
}

func TestACancelledCommandKeepsItsOutput(t *testing.T) {
	withFakeClock(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second/2)
		defer cancel()
		outcome, err := connectTo(t, sends(stdout("so far"))).Exec(ctx, command)
		if !errors.Is(err, context.DeadlineExceeded) || string(outcome.Stdout.Data) != "so far" {
			t.Fatalf("got %+v, %v", outcome, err)
		}
	})
}

func TestAGuestsWordsAreMadePrintable(t *testing.T) {
	fault := wire.Message(wire.KindReply, wire.Reply{Fault: "bad\x1b[2J\x00\n" + strings.Repeat("x", 9000)})
	err := connectTo(t, sends(fault)).Scrub(t.Context())
	if err == nil || strings.ContainsAny(err.Error(), "\x1b\x00\n") || len(err.Error()) > 600 {
		t.Fatalf("got %q", err)
	}
}

func TestAnIdleGuestThatSpeaksIsDone(t *testing.T) {
	connected := connectTo(t, sends(emptyReply, ends(wire.Outcome{})))
	if err := connected.Scrub(t.Context()); err != nil {
		t.Fatal(err)
	}
	<-connected.Done()
	if _, err := connected.Exec(t.Context(), command); !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("a reply sent in advance gave %v", err)
	}
}

func TestLoadFindsThatTheGuestHasDied(t *testing.T) {
	for _, load := range []runtimes.Load{{}, {Files: []runtimes.File{{Path: "main.py", Content: []byte("1")}}}} {
		connected := connectTo(t, hangsUp)
		if err := connected.Load(t.Context(), load); !errors.Is(err, client.ErrLost) {
			t.Errorf("with %d files: got %v", len(load.Files), err)
		}
	}
}

func TestOnlyTheArtifactsAskedForAreTaken(t *testing.T) {
	for name, headers := range map[string][]tar.Header{
		"climbing":  {{Name: "../a.txt"}},
		"absolute":  {{Name: "/a.txt"}},
		"no match":  {{Name: "a.key"}},
		"a link":    {{Name: "a.txt", Typeflag: tar.TypeSymlink, Linkname: "/etc/passwd"}},
		"twice":     {{Name: "a.txt"}, {Name: "a.txt"}},
		"too many":  {{Name: "a.txt"}, {Name: "b.txt"}, {Name: "c.txt"}},
		"too large": {{Name: "a.txt", Size: 1 << 40}},
	} {
		var archive bytes.Buffer
		writer := tar.NewWriter(&archive)
		for _, header := range headers {
			if err := writer.WriteHeader(&header); err != nil {
				t.Fatal(err)
			}
		}
		connected := connectTo(t, sends(append(wire.BodyFrames(archive.Bytes()), wire.Frame{Kind: wire.KindBody}, emptyReply)...))
		taken := 0
		_, err := connected.Collect(t.Context(), runtimes.Collect{Globs: []string{"**/*.txt"}, MaxFiles: 2, MaxBytes: 10},
			func(string, int64, io.Reader) error { taken++; return nil })
		if !errors.Is(err, wire.ErrProtocol) || taken != len(headers)-1 {
			t.Errorf("%s: took %d, %v", name, taken, err)
		}
	}
}

func TestAnExportIsBoundedInSizeAndTime(t *testing.T) {
	for size, want := range map[int]error{1: client.ErrSilent, wire.ChunkBytes: wire.ErrProtocol} {
		withFakeClock(t, func(t *testing.T) {
			var exported bytes.Buffer
			err := connectTo(t, repeats(wire.Frame{Kind: wire.KindBody, Payload: make([]byte, size)})).Export(t.Context(), &exported, 100_000)
			if !errors.Is(err, want) || exported.Len() > 100_000 {
				t.Errorf("%d bytes a second: took %d, %v", size, exported.Len(), err)
			}
			time.Sleep(time.Second)
		})
	}
}

func TestConnectionsToTheProxyAreBounded(t *testing.T) {
	for name, guest := range map[string]func(peer){
		"too many":      opens(2*wire.MaxProxied+1, toProxy),
		"other request": opens(1, wire.Message(wire.KindDial, wire.Dial{Port: 1})),
	} {
		networked := command
		networked.Timeout = time.Hour
		networked.Proxy = func(net.Conn) { <-t.Context().Done() }
		if _, err := connectTo(t, guest).Exec(t.Context(), networked); !errors.Is(err, wire.ErrProtocol) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAGuestThatIgnoresAKillIsDone(t *testing.T) {
	withFakeClock(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		long := command
		long.Timeout = time.Hour
		connected, began := connectTo(t, sends()), time.Now()
		if _, err := connected.Exec(ctx, long); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) > 2*time.Second {
			t.Fatalf("got %v after %v", err, time.Since(began))
		}
		if <-connected.Done(); time.Since(began) > 17*time.Second {
			t.Fatalf("it was given %v", time.Since(began))
		}
	})
}

func TestEveryOtherRequestIsBounded(t *testing.T) {
	list := func(c *client.Client) error { _, err := c.List(context.Background(), "."); return err }
	stat := func(c *client.Client) error { _, err := c.Stat(context.Background(), "a"); return err }
	read := func(c *client.Client) error { return c.ReadFile(context.Background(), "a", io.Discard, 4) }
	write := func(c *client.Client) error {
		return c.WriteFile(context.Background(), "a", 0, bytes.NewReader(make([]byte, 1<<20)))
	}
	dial := func(c *client.Client) error { _, err := c.Dial(context.Background(), 80); return err }
	wait := func(c *client.Client) error {
		process, err := c.Start(context.Background(), runtimes.Command{Exec: command})
		if err == nil {
			_, err = process.Wait(context.Background())
		}
		return err
	}
	attach := func(c *client.Client) error {
		_, err := c.Attach(context.Background(), 1, 0, func(runtimes.Chunk) error { return nil })
		return err
	}
	waitLaunched := func(c *client.Client) error { _, err := c.Process(1).Wait(context.Background()); return err }
	launch := func(c *client.Client) error {
		_, err := c.Launch(context.Background(), runtimes.Command{Exec: command}, "")
		return err
	}
	launched := func(c *client.Client) error { _, err := c.Launched(context.Background()); return err }
	usage := func(c *client.Client) error { _, err := c.Usage(context.Background()); return err }
	watch := func(c *client.Client) error {
		return c.FilesAs("").Watch(context.Background(), ".", true, nil, func(runtimes.FileEvent) error { return nil })
	}
	chunk := wire.ChunkFrame(0, wire.Stdout, []byte("x"))
	stranger := wire.Message(wire.KindEntries, wire.Launched{ID: 7, Argv: [][]byte{{'x'}}})
	climbs := wire.Message(wire.KindEntries, []wire.Event{{Name: []byte("../a"), Op: wire.OpWrite}})
	endless := func(guest peer) {
		for next := 0; ; {
			names := make([]string, 500)
			for i := range names {
				names[i], next = fmt.Sprintf("%09d", next), next+1
			}
			if guest.Send(entries(names...)) != nil {
				return
			}
		}
	}
	for name, test := range map[string]struct {
		request func(*client.Client) error
		guest   func(peer)
		want    error
	}{
		"a name that climbs":      {list, sends(entries("..")), wire.ErrProtocol},
		"a name with a slash":     {list, sends(entries("a/b")), wire.ErrProtocol},
		"a name twice":            {list, sends(entries("a"), entries("a")), wire.ErrProtocol},
		"a listing without end":   {list, endless, wire.ErrProtocol},
		"no file":                 {stat, sends(emptyReply), wire.ErrProtocol},
		"more than was asked for": {read, sends(wire.BodyFrames([]byte("12345"))...), wire.ErrProtocol},
		"half a file":             {read, func(guest peer) { sends(wire.BodyFrames([]byte("12"))...)(guest); hangsUp(guest) }, client.ErrLost},
		"a file that is not read": {write, func(peer) {}, client.ErrSilent},
		"no connection":           {dial, sends(), client.ErrSilent},
		"no start":                {wait, sends(), client.ErrSilent},
		"an end with no start":    {wait, sends(ends(wire.Outcome{})), wire.ErrProtocol},
		"starts without end":      {wait, repeats(started), wire.ErrProtocol},
		"no end":                  {wait, sends(started), client.ErrSilent},
		"output twice":            {attach, sends(chunk, chunk), wire.ErrProtocol},
		"output for a wait":       {waitLaunched, sends(chunk), wire.ErrProtocol},
		"no outcome":              {attach, sends(emptyReply), wire.ErrProtocol},
		"no launch":               {launch, sends(emptyReply), wire.ErrProtocol},
		"a command of nobody's":   {launched, sends(stranger), wire.ErrProtocol},
		"no usage":                {usage, sends(emptyReply), wire.ErrProtocol},
		"a change that climbs":    {watch, sends(started, climbs), wire.ErrProtocol},
		"a rest without cause":    {usage, func(guest peer) { _, _ = guest.conn.Write([]byte{1: 0x7f, 11: 0}) }, wire.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			withFakeClock(t, func(t *testing.T) {
				connected, began := connectTo(t, test.guest), time.Now()
				if err := test.request(connected); !errors.Is(err, test.want) || time.Since(began) > 20*time.Second {
					t.Fatalf("got %v after %v", err, time.Since(began))
				}
				<-connected.Done()
				time.Sleep(time.Second)
			})
		})
	}
}

func entries(names ...string) wire.Frame {
	var list []wire.Entry
	for _, name := range names {
		list = append(list, wire.Entry{Name: []byte(name)})
	}
	return wire.Message(wire.KindEntries, list)
}

func encode(frames ...wire.Frame) string {
	var encoded bytes.Buffer
	_ = wire.NewWriter(&encoded).Send(frames...)
	return encoded.String()
}

// answering sends bytes on the request's stream, and then hangs up.
func answering(answer string) func(peer) {
	return func(guest peer) { writes(onStream(answer))(guest); hangsUp(guest) }
}

// FuzzExec holds that no answer crashes the worker, hangs it, or gets output past the cap.
func FuzzExec(f *testing.F) {
	f.Add(encode(stdout("abc"), ends(wire.Outcome{Written: [2]int64{3}})))
	f.Add(encode(stdout("12345678"), wire.Frame{Kind: wire.KindTail, Payload: []byte("\x00xy")}, ends(wire.Outcome{Written: [2]int64{10}, Signal: 40})))
	f.Add(encode(wire.Frame{Kind: wire.KindNearLimit, Payload: []byte("memory")}, started, wire.EndOfBody))
	f.Fuzz(func(t *testing.T, answer string) {
		outcome, _ := connectTo(t, answering(answer)).Exec(t.Context(), command)
		for _, output := range []runtimes.Captured{outcome.Stdout, outcome.Stderr} {
			if len(output.Data) > command.OutputBytes || output.Dropped < 0 {
				t.Fatalf("%+v", outcome)
			}
		}
	})
}

// FuzzFiles holds that no answer gives a name that leaves its folder, or more bytes than were asked for.
func FuzzFiles(f *testing.F) {
	f.Add(encode(entries("a", "b"), entries("c"), emptyReply))
	f.Add(encode(wire.Frame{Kind: wire.KindBody, Payload: []byte("1234")}, wire.EndOfBody, emptyReply))
	f.Fuzz(func(t *testing.T, answer string) {
		listed, _ := connectTo(t, answering(answer)).List(t.Context(), ".")
		for _, info := range listed {
			if path.Dir(path.Join("/folder", info.Name)) != "/folder" {
				t.Fatalf("listed %q", info.Name)
			}
		}
		var content bytes.Buffer
		if _ = connectTo(t, answering(answer)).ReadFile(t.Context(), "a", &content, 4); content.Len() > 4 {
			t.Fatalf("read %q", content.Bytes())
		}
	})
}

// stalled is a caller's reader that gives nothing for an hour.
type stalled struct{}

func (stalled) Read([]byte) (int, error) {
	time.Sleep(time.Hour)
	return 0, io.ErrUnexpectedEOF
}

func TestACallersStalledReaderIsNotTheGuestsFault(t *testing.T) {
	withFakeClock(t, func(t *testing.T) {
		guest := connectTo(t, func(guest peer) { <-guest.Discard(); guest.Close() })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := guest.WriteFile(ctx, "a", 0, stalled{})
		time.Sleep(time.Hour)
		select {
		case <-guest.Done():
			t.Errorf("the sandbox ended, with %v", err)
		default:
		}
	})
}

func TestAGuestThatNeverEndsACancelledRequestIsDone(t *testing.T) {
	withFakeClock(t, func(t *testing.T) {
		guest := connectTo(t, func(guest peer) { guest.Discard() })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := guest.Stat(ctx, "a"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		select {
		case <-guest.Done():
		case <-time.After(time.Hour):
			t.Error("the request still holds its place")
		}
	})
}
