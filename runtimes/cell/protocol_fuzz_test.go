package cell_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes/cell"
)

// FuzzConnection reads a body and then a reply, as after Changes. Neither may take a part for the whole, or a byte of what follows.
func FuzzConnection(f *testing.F) {
	var seed bytes.Buffer
	must.Succeed(f, cell.Send(&seed, cell.Reply{Error: "a", State: &cell.State{LastWords: []byte("b")}, Cells: []cell.Entry{{Cell: "c"}}}))
	f.Add(append([]byte("\x00\x00\x00\x02ab\xff\xff\xff\xff\x00\x00\x00\x01c\x00\x00\x00\x00"), seed.Bytes()...), uint8(2))
	f.Add([]byte("\x00\x00\x00\x09ab"), uint8(0))
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		var want []byte
		rest, whole := data, false
		for !whole && len(rest) >= 4 {
			length := int(binary.BigEndian.Uint32(rest))
			if rest, whole = rest[4:], length == 0; length != math.MaxUint32 {
				length = min(length, len(rest))
				want, rest = append(want, rest[:length]...), rest[length:]
			}
		}
		conn := fuzzing.Pieces(data, size)
		got, err := io.ReadAll(cell.ReadBody(conn))
		if !bytes.Equal(got, want) || (err == nil) != whole || errors.Is(err, cell.ErrCutShort) == whole {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
		var reply cell.Reply
		if cell.Receive(conn, &reply) != nil {
			return
		}
		if left, _ := io.ReadAll(conn); !whole || !bytes.Equal(left, rest[4+binary.BigEndian.Uint32(rest):]) {
			t.Fatalf("%q is left of %q", left, rest)
		}
	})
}
