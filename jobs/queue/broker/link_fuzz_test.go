package broker

import (
	"bytes"
	"testing"
)

// FuzzLink gives a holder requests in any order. It must read each offset's byte once and in order, and give back all pages.
func FuzzLink(f *testing.F) {
	request := func(code byte, offset int64, data string) []byte {
		return append(append(linkMessage{code: code, offset: offset, room: 9}.encode(nil, 0), data...), '|')
	}
	f.Add(bytes.Join([][]byte{request(opWrite, 0, "ab"), request(opWrite, 1, "bcd"), request(opRead, 3, ""), request(opWriteLast, 4, "e"), request(opClose, 0, "")}, nil))
	f.Add(append(request(opWrite, 7, "a"), request(opRead, 1<<40, "")...))
	f.Fuzz(func(t *testing.T, requests []byte) {
		pages := &allowance{most: 2}
		link := &heldLink{linkEnd: linkEnd{in: linkBuffer{budget: pages}, out: linkBuffer{budget: pages}}, gone: make(chan struct{})}
		link.changed.L = &link.mu
		link.out.add(make([]byte, linkPageBytes+1))
		for encoded := range bytes.SplitSeq(requests, []byte("|")) {
			message, ok := decodeLinkMessage(encoded)
			if !ok {
				continue
			}
			if again, _ := decodeLinkMessage(message.encode(nil, 0)); message.room > linkChunkBytes || again.offset != message.offset || again.room != message.room {
				t.Fatalf("%+v became %+v", message, again)
			}
			// The id stretches the data, so that it can fill pages. Each byte tells its offset.
			message.data = make([]byte, len(message.data)+int(message.id[0])<<8)
			for i := range message.data {
				message.data[i] = byte((message.offset + int64(i)) % 251)
			}
			link.take(message, "reply")
			read := make([]byte, int(message.id[1])<<7+1)
			n := link.in.peek(read)
			for i, c := range read[:n] {
				if offset := link.in.start + int64(i); c != byte(offset%251) {
					t.Fatalf("the byte at %d is %d", offset, c)
				}
			}
			link.in.drop(n)
		}
		link.Abort()
		if used := pages.used.Load(); used != 0 {
			t.Fatalf("%d pages are not given back", used)
		}
	})
}
