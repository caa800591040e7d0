package batch

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
)

const memory = 1024

func TestLinesComeOutInOrderWithLittleInMemory(t *testing.T) {
	const count = 40
	line := func(index int) []byte { return bytes.Repeat([]byte{byte(index)}, memory/16+index) }
	o := newOrder(memory)
	for _, index := range rand.New(rand.NewPCG(1, 2)).Perm(count - 1) {
		o.put(index+1, line(index+1), nil)
	}
	if o.heldBytes > memory || o.spilledBytes == 0 {
		t.Errorf("%d bytes are in memory, and %d on disk", o.heldBytes, o.spilledBytes)
	}
	var got, want bytes.Buffer
	written := make(chan error)
	go func() { written <- o.writeTo(&got) }()
	o.put(0, line(0), nil)
	o.close(count)
	for index := range count {
		want.Write(line(index))
	}
	if err := <-written; err != nil || !bytes.Equal(got.Bytes(), want.Bytes()) {
		t.Errorf("got %d bytes, %v; want %d in order", got.Len(), err, want.Len())
	}
}

func TestAFailedOutputEndsTheWaitForCapacity(t *testing.T) {
	reader, writer := io.Pipe()
	_ = reader.Close()
	o := newOrder(memory)
	o.put(0, []byte("line"), nil)
	written := make(chan error)
	go func() { written <- o.writeTo(writer) }()
	o.awaitCapacity(2 * maxAhead)
	if err := <-written; !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}
