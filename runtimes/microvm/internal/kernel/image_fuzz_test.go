package kernel

import (
	"bytes"
	"testing"
)

// FuzzPayload holds that a bzImage's header can name nothing but a part of the image.
func FuzzPayload(f *testing.F) {
	f.Add(byte(1), []byte("\x00\x00\x00\x00\x08\x00\x00\x00"), []byte(gzipMagic+"kernel"))
	f.Fuzz(func(t *testing.T, sectors byte, place, payload []byte) {
		image := append(make([]byte, 1024), payload...)
		image[setupSectorsAt] = sectors
		copy(image[headerMagicAt:], "HdrS")
		copy(image[payloadOffsetAt:headerEnd], place)
		if got := payloadOf(image[:len(image):len(image)]); !bytes.Contains(image, got) {
			t.Fatalf("got %q", got)
		}
	})
}
