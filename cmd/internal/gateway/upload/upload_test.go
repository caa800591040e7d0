package upload

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/memory"
)

func newReceiver(t *testing.T, memoryBytes int64) *Receiver {
	t.Helper()
	receiver, err := NewReceiver(memoryBytes, time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	return receiver
}

func TestOnlyRealBracketsCountAsNesting(t *testing.T) {
	receiver := newReceiver(t, 1<<20)
	rapid.Check(t, func(t *rapid.T) {
		depth := rapid.IntRange(maxDepth-2, maxDepth+2).Draw(t, "depth")
		text := rapid.StringOf(rapid.SampledFrom([]rune(`[]{}"\é`)))
		var value any = text.Draw(t, "leaf")
		for range depth {
			value = map[string]any{text.Draw(t, "key"): value}
		}
		body, _ := json.Marshal(value)
		received, err := receiver.Receive(context.Background(), "a", iotest.OneByteReader(strings.NewReader(string(body))), -1, 1<<20)
		if errors.Is(err, ErrTooDeep) != (depth > maxDepth) {
			t.Fatalf("depth %d gave %v", depth, err)
		}
		if err == nil {
			defer received.Close()
			if err := iotest.TestReader(received.SectionReader, body); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestHalvesOfUTF16LettersAreNoBrackets(t *testing.T) {
	body := "\xff\xfe\"\x00" + "\x22\x4e" + strings.Repeat("\x5b\x5b", maxDepth) + "\"\x00"
	if _, err := newReceiver(t, 1<<20).Receive(t.Context(), "a", strings.NewReader(body), -1, 1<<20); err != nil {
		t.Fatal(err)
	}
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) { return copy(p, blank), nil }

var blank = strings.Repeat(" ", 32<<10)

func TestAnEndlessBodyIsNotHeldInMemory(t *testing.T) {
	const limit = 16 << 20
	receiver := newReceiver(t, limit)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := receiver.Receive(t.Context(), "a", spaces{}, -1, limit)
	runtime.ReadMemStats(&after)
	if taken := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrTooLarge) || taken > limit/8 {
		t.Fatalf("got %v, with %d bytes allocated", err, taken)
	}
}

func TestLargeBodiesWaitAndSmallOnesPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const budget = 1 << 20
		receiver := newReceiver(t, budget)
		receive := func(size int64) (release func()) {
			body, err := receiver.Receive(t.Context(), "a", io.LimitReader(spaces{}, size), size, 2*budget)
			if err != nil {
				t.Error(err)
			} else if read, err := io.Copy(io.Discard, body.SectionReader); read != size {
				t.Errorf("got %d of %d bytes: %v", read, size, err)
			}
			return body.Close
		}
		release := receive(2 * budget)
		second := make(chan func(), 1)
		go func() { second <- receive(memory.FreeBytes + 1) }()
		synctest.Wait()
		receive(memory.FreeBytes)()
		if len(second) > 0 {
			t.Error("a body went past the bound")
		}
		release()
		(<-second)()
	})
}

func TestDiskIsBoundedAndGivenBack(t *testing.T) {
	const left = 1 << 20
	receiver := newReceiver(t, 1)
	receiver.disk.TryAcquire(minDiskBytes - left)
	if _, err := receiver.Receive(t.Context(), "a", io.LimitReader(spaces{}, left+1), -1, 2*left); !errors.Is(err, memory.ErrBusy) {
		t.Fatalf("got %v", err)
	}
	if _, err := receiver.Receive(t.Context(), "a", io.LimitReader(spaces{}, left), -1, left); err != nil {
		t.Fatal(err)
	}
}

func TestOnlySoManySmallBodiesAreOpenAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		receiver, bodies := newReceiver(t, 1<<20), make(chan Body, maxOpenBodies+1)
		for range maxOpenBodies + 1 {
			go func() {
				body, _ := receiver.Receive(t.Context(), "a", strings.NewReader("{}"), 2, 2)
				bodies <- body
			}()
		}
		synctest.Wait()
		if len(bodies) != maxOpenBodies {
			t.Fatalf("%d bodies are open", len(bodies))
		}
		first := <-bodies
		first.Close()
		synctest.Wait()
		if len(bodies) != maxOpenBodies {
			t.Fatal("closing a body let no other in")
		}
	})
}

func TestOnlyRealCommasCountAsValues(t *testing.T) {
	commas := strings.Repeat("0,", maxValues)
	for body, want := range map[string]error{"[" + commas + "0]": ErrTooMany, "[" + commas[2:] + "0]": nil, `"` + commas + `"`: nil} {
		if _, err := newReceiver(t, 1<<20).Receive(t.Context(), "a", strings.NewReader(body), -1, 1<<20); !errors.Is(err, want) {
			t.Errorf("%.9s of %d bytes: got %v, want %v", body, len(body), err, want)
		}
	}
}
