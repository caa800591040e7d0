//go:build linux

package agent

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

const (
	// A journal keeps up to journalBytes. Past allJournalsBytes the fullest ones give way, down to leastJournalBytes.
	journalBytes, allJournalsBytes, leastJournalBytes = 1 << 20, 12 << 20, 64 << 10
	// pieceBytes is the size up to which small writes are joined, and pieceCost is what a piece takes beside its data.
	pieceBytes, pieceCost = 32 << 10, 64
	// A command waits readerTicks for a reader that takes nothing, and firstReaderTicks from its start for its first one.
	// Ticks are counted, as the clock leaps over a checkpoint.
	readerTicks, firstReaderTicks = 30, 5
)

// journals hold the recent output of launched commands. Their one mutex guards each journal and reader too.
type journals struct {
	tick time.Duration

	mutex sync.Mutex
	byID  map[uint32]*journal
	// ended is in the order of their ends.
	ended []*journal
	bytes int
}

// journal is all that is known of one launched command.
type journal struct {
	all *journals
	// writing lets one of the two streams wait at a time.
	writing sync.Mutex

	about   wire.Launched
	pieces  []piece
	bytes   int
	readers map[*reader]bool
	// expected keeps the start of the output for the first who wants it, who comes a round trip after the launch.
	expected *reader
	// news, if anyone has asked for it, is closed at the next change.
	news chan struct{}
	// finishing is set once the command is over, and so its last output waits for nobody.
	finishing bool
	// reply is set once done is closed.
	reply wire.Reply
	done  chan struct{}
}

type piece struct {
	offset int64
	stream byte
	data   []byte
}

func (p piece) end() int64 { return p.offset + int64(len(p.data)) }

type reader struct {
	next int64
	// patience is how many more ticks the command waits for it.
	patience int
}

func (all *journals) add(about wire.Launched) *journal {
	j := &journal{all: all, about: about, expected: &reader{patience: readerTicks}, done: make(chan struct{})}
	j.readers = map[*reader]bool{j.expected: true}
	time.AfterFunc(firstReaderTicks*all.tick, func() { j.leave(j.expected) })
	all.mutex.Lock()
	defer all.mutex.Unlock()
	all.byID[about.ID] = j
	return j
}

func (all *journals) find(id uint32) *journal {
	all.mutex.Lock()
	defer all.mutex.Unlock()
	return all.byID[id]
}

// list is in the order of the commands' numbers.
func (all *journals) list() (listed []wire.Launched) {
	all.mutex.Lock()
	defer all.mutex.Unlock()
	for _, id := range slices.Sorted(maps.Keys(all.byID)) {
		listed = append(listed, all.byID[id].about)
	}
	return listed
}

// write drops no output that a reader still wants, but waits for that reader.
func (j *journal) write(stream byte, data []byte) {
	if len(data) == 0 {
		return
	}
	j.writing.Lock()
	defer j.writing.Unlock()
	j.all.mutex.Lock()
	defer j.all.mutex.Unlock()
	if !j.makeRoom(len(data)) {
		j.awaitRoom(len(data))
	}
	cost := len(data)
	if last := len(j.pieces) - 1; last >= 0 && j.pieces[last].stream == stream && len(j.pieces[last].data)+len(data) <= pieceBytes {
		j.pieces[last].data = append(j.pieces[last].data, data...)
	} else {
		j.pieces, cost = append(j.pieces, piece{j.about.Written, stream, slices.Clone(data)}), cost+pieceCost
	}
	j.bytes, j.all.bytes, j.about.Written = j.bytes+cost, j.all.bytes+cost, j.about.Written+int64(len(data))
	j.announce()
}

// awaitRoom needs the mutex, and lets go of it meanwhile.
func (j *journal) awaitRoom(bytes int) {
	ticks := time.NewTicker(j.all.tick)
	defer ticks.Stop()
	for !j.finishing && !j.makeRoom(bytes) {
		news, ticked := j.nextNews(), false
		j.all.mutex.Unlock()
		select {
		case <-news:
		case <-ticks.C:
			ticked = true
		}
		j.all.mutex.Lock()
		for r := range j.readers {
			if ticked && j.isHeldBy(r) {
				r.patience--
			}
		}
	}
}

// makeRoom reports whether it could.
func (j *journal) makeRoom(bytes int) bool {
	for j.bytes+bytes > journalBytes && j.mayDrop() {
		j.dropOldest()
	}
	for j.all.bytes+bytes > allJournalsBytes {
		var fullest *journal
		for _, other := range j.all.byID {
			if other.mayDrop() && (fullest == nil || other.bytes > fullest.bytes) {
				fullest = other
			}
		}
		if fullest == nil {
			return j.bytes <= leastJournalBytes
		}
		fullest.dropOldest()
	}
	return j.bytes+bytes <= journalBytes
}

func (j *journal) mayDrop() bool {
	for r := range j.readers {
		if j.isHeldBy(r) {
			return false
		}
	}
	return j.bytes > leastJournalBytes
}

func (j *journal) isHeldBy(r *reader) bool {
	return r.patience > 0 && len(j.pieces) > 0 && r.next < j.pieces[0].end()
}

func (j *journal) dropOldest() {
	cost := len(j.pieces[0].data) + pieceCost
	j.pieces[0] = piece{}
	j.pieces, j.bytes, j.all.bytes = j.pieces[1:], j.bytes-cost, j.all.bytes-cost
}

func (j *journal) nextNews() <-chan struct{} {
	if j.news == nil {
		j.news = make(chan struct{})
	}
	return j.news
}

func (j *journal) announce() {
	if j.news != nil {
		close(j.news)
		j.news = nil
	}
}

// finish comes before the last writes, and end after them.
func (j *journal) finish() {
	j.all.mutex.Lock()
	defer j.all.mutex.Unlock()
	j.finishing = true
	j.announce()
}

func (j *journal) end(reply wire.Reply) {
	all := j.all
	all.mutex.Lock()
	defer all.mutex.Unlock()
	j.reply, j.about.Ended = reply, true
	close(j.done)
	j.announce()
	// Those who are reading the one that is forgotten can finish.
	if all.ended = append(all.ended, j); len(all.ended) > wire.MaxEnded {
		delete(all.byID, all.ended[0].about.ID)
		all.bytes -= all.ended[0].bytes
		all.ended = slices.Delete(all.ended, 0, 1)
	}
}

func (j *journal) join(from int64) *reader {
	j.all.mutex.Lock()
	defer j.all.mutex.Unlock()
	r := &reader{next: from, patience: readerTicks}
	if j.readers[r] = true; from == 0 {
		delete(j.readers, j.expected)
	}
	return r
}

func (j *journal) leave(r *reader) {
	j.all.mutex.Lock()
	defer j.all.mutex.Unlock()
	delete(j.readers, r)
	j.announce()
}

// take gives a reader's next frames. If there are none yet, it gives a channel to wait on, and after the last ones, neither.
func (j *journal) take(r *reader) (frames []wire.Frame, news <-chan struct{}) {
	j.all.mutex.Lock()
	defer j.all.mutex.Unlock()
	first, _ := slices.BinarySearchFunc(j.pieces, r.next, func(p piece, next int64) int { return cmp.Compare(p.end()-1, next) })
	bytes := 0
	for _, p := range j.pieces[first:] {
		from := max(r.next, p.offset)
		frames, r.next = append(frames, wire.ChunkFrame(from, p.stream, p.data[from-p.offset:])), p.end()
		if bytes += int(p.end()-from) + pieceCost; bytes >= pieceBytes {
			break
		}
	}
	switch r.patience = readerTicks; {
	case len(frames) > 0:
		j.announce()
	case !j.about.Ended:
		news = j.nextNews()
	}
	return frames, news
}
