package batch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// These bound the results that wait behind one slow job. Past the first limit they go to a temporary
// file, and past either of the others no more jobs are submitted.
const (
	maxHeldBytes    = 16 << 20
	maxSpilledBytes = 1 << 30
	maxAhead        = 100_000
)

// order takes lines as they come, and writes them by their index.
type order struct {
	mutex   sync.Mutex
	changed sync.Cond
	held    map[int]heldLine
	next    int
	// total is -1 until close.
	total int
	err   error

	// memory bounds heldBytes.
	memory, heldBytes int
	spill             *os.File
	spilledBytes      int64
}

type heldLine struct {
	io.Reader
	inMemory int
}

func newOrder(memory int) *order {
	o := &order{held: map[int]heldLine{}, total: -1, memory: memory}
	o.changed.L = &o.mutex
	return o
}

// awaitCapacity returns once the job with this index may be submitted.
func (o *order) awaitCapacity(index int) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for o.err == nil && index > o.next && (index-o.next >= maxAhead || o.spilledBytes >= maxSpilledBytes) {
		o.changed.Wait()
	}
}

// put keeps a line until its turn. It never waits for the output.
func (o *order) put(index int, line []byte, failure error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	defer o.changed.Broadcast()
	switch {
	case o.err != nil:
	case failure != nil:
		o.err = failure
	case index == o.next || o.heldBytes+len(line) <= o.memory:
		o.held[index] = heldLine{bytes.NewReader(line), len(line)}
		o.heldBytes += len(line)
	default:
		if err := o.spillToDisk(index, line); err != nil {
			o.err = fmt.Errorf("keep a result until its turn: %w; set TMPDIR to a folder with room", err)
		}
	}
}

func (o *order) spillToDisk(index int, line []byte) (err error) {
	if o.spill == nil {
		if o.spill, err = os.CreateTemp("", "sandpit-batch-"); err != nil {
			return err
		}
		if err := os.Remove(o.spill.Name()); err != nil {
			return err
		}
	}
	if _, err := o.spill.WriteAt(line, o.spilledBytes); err != nil {
		return err
	}
	o.held[index] = heldLine{Reader: io.NewSectionReader(o.spill, o.spilledBytes, int64(len(line)))}
	o.spilledBytes += int64(len(line))
	return nil
}

// close says how many lines there are in all.
func (o *order) close(total int) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.total = total
	o.changed.Broadcast()
}

// writeTo returns after the last line, or at the first fault.
func (o *order) writeTo(out io.Writer) error {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for o.err == nil && o.next != o.total {
		line, ready := o.held[o.next]
		if !ready {
			o.changed.Wait()
			continue
		}
		o.mutex.Unlock()
		_, err := io.Copy(out, line.Reader)
		o.mutex.Lock()
		delete(o.held, o.next)
		o.next, o.heldBytes, o.err = o.next+1, o.heldBytes-line.inMemory, errors.Join(o.err, err)
		if len(o.held) == 0 {
			o.spilledBytes = 0
		}
		o.changed.Broadcast()
	}
	if o.spill != nil {
		_ = o.spill.Close() // it has no name, and nothing more is read from it
	}
	return o.err
}
