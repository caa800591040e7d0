package guest_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

var (
	emptyReply = wire.Message(wire.KindReply, wire.Reply{})
	command    = runtimes.Exec{Argv: []string{"true"}, Timeout: time.Second, OutputBytes: 8, Stdin: []byte("input")}
)

// connectTo gives a client whose guest starts well, and then answers the first request with misbehave.
func connectTo(t *testing.T, misbehave func(stream net.Conn)) *guest.Client {
	ours, theirs := net.Pipe()
	go func() {
		reader := wire.NewReader(theirs, wire.MaxFromHost)
		_, _ = reader.Next()
		_ = wire.NewWriter(theirs).Send(emptyReply)
		if _, err := reader.Next(); err == nil {
			misbehave(theirs)
		}
	}()
	client, err := guest.Connect(t.Context(), ours, guest.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

func sends(frames ...wire.Frame) func(net.Conn) {
	return func(stream net.Conn) {
		go func() { _, _ = io.Copy(io.Discard, stream) }()
		_ = wire.NewWriter(stream).Send(frames...)
	}
}

func repeats(frame wire.Frame) func(net.Conn) {
	return func(stream net.Conn) {
		for wire.NewWriter(stream).Send(frame) == nil {
			time.Sleep(time.Second)
		}
	}
}

func writes(data string) func(net.Conn) {
	return func(stream net.Conn) { _, _ = stream.Write([]byte(data)) }
}

func ends(outcome wire.Outcome) wire.Frame {
	return wire.Message(wire.KindReply, wire.Reply{Outcome: &outcome})
}

func stdout(text string) wire.Frame {
	return wire.Frame{Kind: wire.KindOutput, Payload: append([]byte{wire.Stdout}, text...)}
}

// The clock in these tests is synctest's, which also fails a test that leaves a goroutine behind.
func TestABrokenGuestCostsOneCommand(t *testing.T) {
	for name, test := range map[string]struct {
		guest func(net.Conn)
		want  error
	}{
		"garbage":             {writes("Segmentation fault\n"), wire.ErrProtocol},
		"a huge frame":        {writes("\x09\xff\xff\xff\xff"), wire.ErrProtocol},
		"nothing":             {func(net.Conn) {}, guest.ErrSilent},
		"half a frame":        {writes("\x09\x00\x00\x00\x09a"), guest.ErrSilent},
		"chatter without end": {repeats(wire.Frame{Kind: wire.KindPressure}), guest.ErrSilent},
		"a closed stream":     {func(stream net.Conn) { _ = stream.Close() }, guest.ErrLost},
		"output past the cap": {sends(stdout("12345"), stdout("6789")), wire.ErrProtocol},
		"a third stream":      {sends(wire.Frame{Kind: wire.KindOutput, Payload: []byte("\x02a")}), wire.ErrProtocol},
		"network not allowed": {sends(wire.Frame{Kind: wire.KindOpen, Payload: []byte{0, 0, 0, 1}}), wire.ErrProtocol},
		"no outcome":          {sends(emptyReply), wire.ErrProtocol},
		"a false count":       {sends(stdout("abc"), ends(wire.Outcome{Written: [2]int64{1}})), wire.ErrProtocol},
		"an unknown limit":    {sends(ends(wire.Outcome{Limit: "<b>"})), wire.ErrProtocol},
		"an impossible code":  {sends(ends(wire.Outcome{ExitCode: 256})), wire.ErrProtocol},
		"a negative time":     {sends(ends(wire.Outcome{CPU: -1})), wire.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client, started := connectTo(t, test.guest), time.Now()
				if _, err := client.Exec(t.Context(), command); !errors.Is(err, test.want) || time.Since(started) > 17*time.Second {
					t.Fatalf("got %v after %v", err, time.Since(started))
				}
				<-client.Done()
				time.Sleep(time.Second)
			})
		})
	}
}

func TestACancelledCommandKeepsItsOutput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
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
	client := connectTo(t, sends(emptyReply, ends(wire.Outcome{})))
	if err := client.Scrub(t.Context()); err != nil {
		t.Fatal(err)
	}
	<-client.Done()
	if _, err := client.Exec(t.Context(), command); !errors.Is(err, wire.ErrProtocol) {
		t.Fatalf("a reply sent in advance gave %v", err)
	}
}

func TestLoadFindsThatTheGuestHasDied(t *testing.T) {
	for _, load := range []runtimes.Load{{}, {Files: []runtimes.File{{Path: "main.py", Content: []byte("1")}}}} {
		client := connectTo(t, func(stream net.Conn) { _ = stream.Close() })
		if err := client.Load(t.Context(), load); !errors.Is(err, guest.ErrLost) {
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
		client := connectTo(t, sends(append(wire.BodyFrames(archive.Bytes()), wire.Frame{Kind: wire.KindBody}, emptyReply)...))
		taken := 0
		_, err := client.Collect(t.Context(), runtimes.Collect{Globs: []string{"**/*.txt"}, MaxFiles: 2, MaxBytes: 10},
			func(string, int64, io.Reader) error { taken++; return nil })
		if !errors.Is(err, wire.ErrProtocol) || taken != len(headers)-1 {
			t.Errorf("%s: took %d, %v", name, taken, err)
		}
	}
}

func TestAnExportIsBoundedInSizeAndTime(t *testing.T) {
	for size, want := range map[int]error{1: guest.ErrSilent, wire.ChunkBytes: wire.ErrProtocol} {
		synctest.Test(t, func(t *testing.T) {
			var exported bytes.Buffer
			err := connectTo(t, repeats(wire.Frame{Kind: wire.KindBody, Payload: make([]byte, size)})).Export(t.Context(), &exported, 100_000)
			if !errors.Is(err, want) || exported.Len() > 100_000 {
				t.Errorf("%d bytes a second: took %d, %v", size, exported.Len(), err)
			}
			time.Sleep(time.Second)
		})
	}
}

// FuzzExec holds that no answer crashes the worker, hangs it, or gets output past the cap.
func FuzzExec(f *testing.F) {
	for _, frames := range [][]wire.Frame{
		{stdout("abc"), ends(wire.Outcome{Written: [2]int64{3}})},
		{stdout("12345678"), {Kind: wire.KindTail, Payload: []byte("\x00xy")}, ends(wire.Outcome{Written: [2]int64{10}, Signal: 40})},
		{{Kind: wire.KindCredit, Payload: []byte("\x00\x00\x00\x00\xff\xff\xff\xff")}, {Kind: wire.KindData, Payload: make([]byte, 9)}, {Kind: wire.KindStop}},
	} {
		var seed bytes.Buffer
		_ = wire.NewWriter(&seed).Send(frames...)
		f.Add(seed.String())
	}
	f.Fuzz(func(t *testing.T, answer string) {
		outcome, _ := connectTo(t, func(stream net.Conn) { writes(answer)(stream); _ = stream.Close() }).Exec(t.Context(), command)
		for _, output := range []runtimes.Captured{outcome.Stdout, outcome.Stderr} {
			if len(output.Data) > command.OutputBytes || output.Dropped < 0 {
				t.Fatalf("%+v", outcome)
			}
		}
	})
}
