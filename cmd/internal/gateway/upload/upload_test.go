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
)

func newDock(t *testing.T, memoryBytes int64) *Dock {
	t.Helper()
	dock, err := NewDock(memoryBytes, time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	return dock
}

func TestOnlyRealBracketsCountAsNesting(t *testing.T) {
	dock := newDock(t, 1<<20)
	rapid.Check(t, func(t *rapid.T) {
		depth := rapid.IntRange(MaxDepth-2, MaxDepth+2).Draw(t, "depth")
		text := rapid.StringOf(rapid.SampledFrom([]rune(`[]{}"\é`)))
		var value any = text.Draw(t, "leaf")
		for range depth {
			value = map[string]any{text.Draw(t, "key"): value}
		}
		body, _ := json.Marshal(value)
		received, err := dock.Receive(context.Background(), "a", iotest.OneByteReader(strings.NewReader(string(body))), -1, 1<<20)
		if errors.Is(err, ErrTooDeep) != (depth > MaxDepth) {
			t.Fatalf("depth %d gave %v", depth, err)
		}
		if err == nil {
			defer received.Close()
			if err := iotest.TestReader(received.Content, body); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestHalvesOfUTF16LettersAreNoBrackets(t *testing.T) {
	body := "\xff\xfe\"\x00" + "\x22\x4e" + strings.Repeat("\x5b\x5b", MaxDepth) + "\"\x00"
	if _, err := newDock(t, 1<<20).Receive(t.Context(), "a", strings.NewReader(body), -1, 1<<20); err != nil {
		t.Fatal(err)
	}
}

type spaces struct{}

func (spaces) Read(p []byte) (int, error) { return copy(p, blank), nil }

var blank = strings.Repeat(" ", 32<<10)

func TestAnEndlessBodyIsNotHeldInMemory(t *testing.T) {
	const limit = 16 << 20
	dock := newDock(t, limit)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := dock.Receive(t.Context(), "a", spaces{}, -1, limit)
	runtime.ReadMemStats(&after)
	if taken := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrTooLarge) || taken > limit/8 {
		t.Fatalf("got %v, with %d bytes allocated", err, taken)
	}
}

func TestLargeBodiesTakeTurnsAndSmallOnesPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const memory = 1 << 20
		dock := newDock(t, memory)
		receive := func(size int64) (release func()) {
			body, err := dock.Receive(t.Context(), "a", io.LimitReader(spaces{}, size), size, 2*memory)
			if err != nil {
				t.Error(err)
			} else if read, err := io.Copy(io.Discard, body.Content); read != size {
				t.Errorf("got %d of %d bytes: %v", read, size, err)
			}
			return body.Close
		}
		release := receive(2 * memory)
		second := make(chan func(), 1)
		go func() { second <- receive(smallBytes + 1) }()
		synctest.Wait()
		receive(smallBytes)()
		if len(second) > 0 {
			t.Error("a body went past the bound")
		}
		release()
		(<-second)()
	})
}

func TestDiskIsBoundedAndGivenBack(t *testing.T) {
	const left = 1 << 20
	dock := newDock(t, 1)
	dock.disk.TryAcquire(leastDiskBytes - left)
	if _, err := dock.Receive(t.Context(), "a", io.LimitReader(spaces{}, left+1), -1, 2*left); !errors.Is(err, ErrBusy) {
		t.Fatalf("got %v", err)
	}
	if _, err := dock.Receive(t.Context(), "a", io.LimitReader(spaces{}, left), -1, left); err != nil {
		t.Fatal(err)
	}
}

func TestABurstOfSmallBodiesTakesTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dock, bodies := newDock(t, 1<<20), make(chan Body, turns+1)
		for range turns + 1 {
			go func() {
				body, _ := dock.Receive(t.Context(), "a", strings.NewReader("{}"), 2, 2)
				bodies <- body
			}()
		}
		synctest.Wait()
		if len(bodies) != turns {
			t.Fatalf("%d bodies have a turn", len(bodies))
		}
		first := <-bodies
		first.Close()
		synctest.Wait()
		if len(bodies) != turns {
			t.Fatal("a turn that was given up went to nobody")
		}
	})
}

func TestOnlyRealCommasCountAsValues(t *testing.T) {
	commas := strings.Repeat("0,", MaxValues)
	for body, want := range map[string]error{"[" + commas + "0]": ErrTooMany, "[" + commas[2:] + "0]": nil, `"` + commas + `"`: nil} {
		if _, err := newDock(t, 1<<20).Receive(t.Context(), "a", strings.NewReader(body), -1, 1<<20); !errors.Is(err, want) {
			t.Errorf("%.9s of %d bytes: got %v, want %v", body, len(body), err, want)
		}
	}
}

func TestOneHolderCannotFillARoomAndNobodyWaitsForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		room := NewRoom(size, time.Minute)
		reserve := func(holder string, want error) (release func()) {
			release, err := room.Reserve(t.Context(), holder, 2*size)
			if !errors.Is(err, want) {
				t.Fatalf("%s got %v, want %v", holder, err, want)
			}
			return release
		}
		first := reserve("a", nil)
		reserve("a", ErrBusy)
		second := reserve("b", nil)
		reserve("c", ErrBusy)
		first()
		reserve("c", nil)()
		second()
		if len(room.holders) > 0 {
			t.Errorf("%d holders are remembered", len(room.holders))
		}
	})
}
