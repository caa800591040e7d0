package ports

import (
	"testing"
	"time"
)

// FuzzLink holds that a link survives a round trip, and that no other segment passes for one that was signed.
func FuzzLink(f *testing.F) {
	key := []byte("key")
	signed := Link{Queue: "queue", Sandbox: "sandbox", Port: 80, Expires: time.Unix(2e9, 0), TokenID: "token"}.Sign(key)
	f.Add(signed)
	f.Add("other" + signed)
	f.Fuzz(func(t *testing.T, segment string) {
		link, ok := ParseLink(segment)
		if (ok && link.Signed(segment, key)) != (segment == signed) || link.Signed(link.Sign(nil), nil) {
			t.Fatalf("it is read as %+v, %t", link, ok)
		}
		if again, parsed := ParseLink(link.Sign(key)); ok && (!parsed || again != link) {
			t.Fatalf("%+v became %+v", link, again)
		}
	})
}
