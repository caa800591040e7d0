//go:build linux

package agent

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const megabyte = 1 << 20

// scriptedMeter gives its readings in turn, and then the last one for ever.
type scriptedMeter struct {
	unconfinedMeter
	readings []reading
}

func (m *scriptedMeter) read(int64) (reading, error) {
	next := m.readings[0]
	m.readings = m.readings[min(1, len(m.readings)-1):]
	return next, nil
}

func TestOutOfMemoryNeedsEvidence(t *testing.T) {
	afterBuild := func(r reading) []reading {
		r.highWater, r.peakIsStale = 500*megabyte, true
		return []reading{r}
	}
	for name, test := range map[string]struct {
		readings   []reading
		largestRSS int64
		want       runtimes.Limit
		isFault    bool
	}{
		"seen above the limit":        {readings: []reading{{}, {programs: 101 * megabyte}}, want: runtimes.LimitMemory},
		"one stray reading":           {readings: []reading{{}, {programs: 101 * megabyte}, {programs: 50 * megabyte}}},
		"killed at the sandbox's cap": {readings: []reading{{}, {oomKills: 1, capHits: 1}}, want: runtimes.LimitMemory},
		"killed by the host":          {readings: []reading{{}, {oomKills: 1}}, isFault: true},
		"a peak between samples":      {readings: []reading{{}, {highWater: 120 * megabyte}}, largestRSS: 120 * megabyte, want: runtimes.LimitMemory},
		"a large mapped file":         {readings: []reading{{}, {highWater: 120 * megabyte, charged: 90 * megabyte}}, largestRSS: 120 * megabyte},
		"a large deleted file":        {readings: []reading{{}, {highWater: 120 * megabyte}}, largestRSS: 9 * megabyte},
		"an earlier command's peak":   {readings: []reading{{highWater: 120 * megabyte}}, largestRSS: 120 * megabyte},
		"a peak below a build's":      {readings: afterBuild(reading{mapped: 5 * megabyte}), largestRSS: 120 * megabyte, want: runtimes.LimitMemory},
		"mapped files after a build":  {readings: afterBuild(reading{mapped: 30 * megabyte}), largestRSS: 120 * megabyte},
		"never seen after a build":    {readings: afterBuild(reading{}), largestRSS: 120 * megabyte},
		"the guest's peak, inherited": {readings: afterBuild(reading{mapped: megabyte, guestPeak: 120 * megabyte}), largestRSS: 120 * megabyte},
	} {
		a := &agent{meter: &scriptedMeter{readings: test.readings}, storage: &storage{}, children: &children{}}
		a.setup.Size.MemoryMB = 100
		var outcome wire.Outcome
		watch, err := a.startWatch()
		if err == nil {
			err = watch.conclude(&outcome, reapedUsage{largestRSS: test.largestRSS})
		}
		if outcome.Limit != test.want || (err != nil) != test.isFault {
			t.Errorf("%s: limit %q, error %v", name, outcome.Limit, err)
		}
	}
}

func TestCgroupV2IsReadAndChecked(t *testing.T) {
	sound := map[string]string{
		"cgroup.controllers": "cpu memory pids\n", "memory.max": "1073741824\n", "pids.max": "140\n", "cpu.max": "50000 100000\n",
		"memory.stat":    "anon 900000000\nfile 7\nshmem 50000000\nanon_thp 3\nshmem_thp 4\n",
		"memory.current": "960000000\n", "pids.events": "max 5\n",
		"memory.events": "low 0\nhigh 0\nmax 9\noom 2\noom_kill 1\noom_group_kill 0\n",
		"cpu.stat":      "usage_usec 7000000\nnr_throttled 3\nthrottled_usec 2000\n",
	}
	open := func(changes map[string]string) (*cgroupMeter, error) {
		dir, files := t.TempDir(), maps.Clone(sound)
		maps.Copy(files, changes)
		for name, content := range files {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		m := openCgroup(dir)
		return m, m.expect(wire.SetSize{MemoryCap: 1 << 30, Size: runtimes.Size{Pids: 128}})
	}
	meter, err := open(nil)
	if err != nil {
		t.Fatal(err)
	}
	got, err := meter.read(50_000_000)
	if err != nil || got.programs >= 900_000_000 || got.programs < 500_000_000 || got.oomKills != 1 || got.capHits != 2 ||
		got.refusedForks != 5 || got.throttled != 2*time.Millisecond || got.highWater != 0 {
		t.Errorf("%+v, %v", got, err)
	}
	if meter, err = open(map[string]string{"memory.peak": "990000000\n"}); err != nil {
		t.Fatal(err)
	}
	for limit, stale := range map[int]bool{900: true, 1000: false} {
		expectErr := meter.expect(wire.SetSize{MemoryCap: 1 << 30, Size: runtimes.Size{Pids: 128, MemoryMB: limit}})
		if got, err := meter.read(0); expectErr != nil || err != nil || got.peakIsStale != stale || (got.guestPeak > 0) != stale {
			t.Errorf("under %d MB: %+v, %v, %v", limit, got, expectErr, err)
		}
	}
	for _, change := range []map[string]string{{"memory.max": "max\n"}, {"pids.max": "141\n"}, {"cpu.max": "max 100000\n"}} {
		if _, err := open(change); err == nil || !strings.Contains(err.Error(), "does not enforce") {
			t.Errorf("%v: %v", change, err)
		}
	}
}

func TestAStandardStreamWaitsWhetherOrNotItCameBlocking(t *testing.T) {
	for _, flags := range []int{0, unix.O_NONBLOCK} {
		var ends [2]int
		if err := unix.Pipe2(ends[:], flags|unix.O_CLOEXEC); err != nil {
			t.Fatal(err)
		}
		standard := os.NewFile(uintptr(ends[0]), "stdin")
		file, err := polled(standard, ends[0])
		if err == nil {
			err = file.SetDeadline(time.Now().Add(time.Millisecond))
		}
		if err == nil {
			_, err = file.Read(make([]byte, 1))
		}
		if !os.IsTimeout(err) || errors.Is(err, unix.EAGAIN) {
			t.Errorf("with the flags %#o, a read gave %v", flags, err)
		}
		_, _, _ = file.Close(), standard.Close(), unix.Close(ends[1])
	}
}

func TestRingKeepsTheLastBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tail, all := ring{size: rapid.IntRange(0, 20).Draw(t, "size")}, []byte{}
		for _, chunk := range rapid.SliceOf(rapid.SliceOf(rapid.Byte())).Draw(t, "chunks") {
			tail.write(chunk)
			all = append(all, chunk...)
		}
		if got, want := slices.Concat(tail.data[tail.oldest:], tail.data[:tail.oldest]), all[max(0, len(all)-tail.size):]; !bytes.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
