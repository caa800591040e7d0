//go:build linux

package agent

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

func newJournals() *journals { return &journals{tick: time.Second, byID: map[uint32]*journal{}} }

func fill(j *journal, bytes int) {
	for range bytes / wire.ChunkBytes {
		j.write(wire.Stdout, make([]byte, wire.ChunkBytes))
	}
	j.finish()
	j.end(wire.Reply{})
}

// readAll gives how many bytes came, and pauses before each part.
func readAll(t *testing.T, j *journal, r *reader, pause time.Duration) (total int) {
	for {
		time.Sleep(pause)
		frames, news := j.take(r)
		for _, frame := range frames {
			_, _, data, err := frame.Chunk()
			if total += len(data); err != nil {
				t.Fatal(err)
			}
		}
		if news != nil {
			<-news
		} else if len(frames) == 0 {
			return total
		}
	}
}

func TestACommandWaitsOnlyForReadersThatRead(t *testing.T) {
	const written = 4 * journalBytes
	for name, test := range map[string]struct {
		// The reader comes after late, and then takes nothing for stalls.
		late, stalls, pause time.Duration
		want                int
	}{
		"slow":     {pause: 20 * time.Second, want: written},
		"delayed":  {late: 4 * time.Second, want: written},
		"too late": {late: 6 * time.Second, want: journalBytes - wire.ChunkBytes},
		"stalled":  {stalls: 32 * time.Second, want: journalBytes - wire.ChunkBytes},
	} {
		synctest.Test(t, func(t *testing.T) {
			j := newJournals().add(wire.Launched{ID: 1})
			go fill(j, written)
			time.Sleep(test.late)
			r := j.join(0)
			time.Sleep(test.stalls)
			if got := readAll(t, j, r, test.pause); got != test.want {
				t.Errorf("%s: read %d bytes, not %d", name, got, test.want)
			}
		})
	}
}

func TestJournalsAreBoundedTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := newJournals()
		for id := range uint32(2 * wire.MaxEnded) {
			fill(all.add(wire.Launched{ID: id}), journalBytes)
		}
		total := 0
		for _, about := range all.list() {
			j := all.find(about.ID)
			kept := readAll(t, j, j.join(0), 0)
			if total += kept; kept < leastJournalBytes || about.ID < wire.MaxEnded {
				t.Errorf("command %d has %d bytes", about.ID, kept)
			}
		}
		if total > allJournalsBytes || total < allJournalsBytes/2 {
			t.Errorf("together they hold %d bytes", total)
		}
	})
}
