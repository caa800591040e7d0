package frames

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

func TestFramesCarryEveryByteAndKeepTextWhole(t *testing.T) {
	pieces := []string{"a", "€", "😀", "\x00", strings.Repeat("é€", 9000), "\xff", "\xe2\x82"}
	rapid.Check(t, func(t *rapid.T) {
		got, binary := map[string][]byte{}, map[string]bool{}
		live := NewWriter(jobs.Frame{}, func(frame jobs.Frame) {
			key := fmt.Sprint(frame.Step, frame.Type)
			got[key] = append(append(got[key], frame.Data...), frame.Base64...)
			binary[key] = binary[key] || frame.Base64 != nil || len(frame.Data) > broker.MaxFrameBytes
		})
		want := map[string][]byte{}
		for step := range 2 {
			var left [2][]byte
			for i, kind := range []string{jobs.FrameStdout, jobs.FrameStderr} {
				left[i] = []byte(strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 5).Draw(t, kind), ""))
				want[fmt.Sprint(step, kind)] = left[i]
			}
			for len(left[0])+len(left[1]) > 0 {
				i := rapid.IntRange(0, 1).Draw(t, "stream")
				size := min(rapid.SampledFrom([]int{1, 2, 5, 1 << 20}).Draw(t, "size"), len(left[i]))
				live.Write(step, i == 1, left[i][:size])
				if left[i] = left[i][size:]; rapid.Bool().Draw(t, "flush") {
					live.flush(false)
				}
			}
		}
		live.Close()
		for key, data := range want {
			if !bytes.Equal(got[key], data) || binary[key] == utf8.Valid(data) {
				t.Fatalf("%s: %d of %d bytes arrived; as base64: %v", key, len(got[key]), len(data), binary[key])
			}
		}
	})
}
