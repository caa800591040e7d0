package runner

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestEarlierOutputFitsItsRoomAndCountsWhatIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		stream := func(name string) runtimes.Captured {
			return runtimes.Captured{Data: rapid.SliceOfN(rapid.Byte(), 0, 40).Draw(t, name), Dropped: 3}
		}
		stdout, stderr, room := stream("stdout"), stream("stderr"), rapid.IntRange(0, 90).Draw(t, "room")
		gotOut, gotErr := captures(fitOutput(newOutput(stdout, stderr), room))
		if kept := len(gotOut.Data) + len(gotErr.Data); kept != min(room, len(stdout.Data)+len(stderr.Data)) {
			t.Fatalf("kept %d bytes", kept)
		}
		half := len(gotOut.Data) / 2
		if !bytes.HasPrefix(stdout.Data, gotOut.Data[:half]) || !bytes.HasSuffix(stdout.Data, gotOut.Data[half:]) ||
			int(gotOut.Dropped)+len(gotOut.Data) != 3+len(stdout.Data) {
			t.Fatalf("stdout became %+v", gotOut)
		}
	})
}
