package egress

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/fuzzing"
)

// FuzzAllowList holds that a target has one spelling, and that a list allows all that an entry which it covers does.
func FuzzAllowList(f *testing.F) {
	f.Add("*.example.com", "*.a.example.com:443", "b.A.example.com.:443")
	f.Add("[::ffff:192.0.2.1]:80", "192.0.2.1:80", "0xc0.0.2.1")
	f.Add("bücher.example", "https://user:word@bücher.example/", "xn--bcher-kva.example")
	plain := regexp.MustCompile(`^[a-z0-9_.:-]{1,253}$`)
	f.Fuzz(func(t *testing.T, operators, asked, request string) {
		list := []string{operators}
		if valid := CheckEntry(operators) == nil; Covers(list, operators) != valid {
			t.Fatalf("valid is %t, unlike whether it covers itself", valid)
		}
		covered := Covers(list, asked)
		to, err := parseTarget(request, httpsPort)
		if err != nil {
			return
		}
		if again, err := parseTarget(to.String(), 0); err != nil || again != to || !plain.MatchString(to.host) {
			t.Fatalf("%q became %q, %v", to, again, err)
		}
		if allowed := parseList(list).allows(to); allowed && strings.HasPrefix(operators, "*") && isAddress(to.host) ||
			!allowed && covered && parseList([]string{asked}).allows(to) {
			t.Fatalf("for %q, allowed is %t", to, allowed)
		}
	})
}

// FuzzTunnel holds that all which a tunnel to a web port passes on names its host, in a ClientHello or in each request.
func FuzzTunnel(f *testing.F) {
	for _, name := range []string{"example.com", "example.org"} {
		f.Add(clientHello(name), uint8(255))
		f.Add(splitRecords(clientHello(name)), uint8(9))
		f.Add([]byte("POST / HTTP/1.1\r\nHost: example.com\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\nGET http://"+name+"/ HTTP/1.1\r\nHost: example.com\r\n\r\n"), uint8(0))
	}
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		x := &exchange{client: newClientConn(helloConn{}), to: target{"example.com", httpsPort}}
		tracker := newResponseTracker()
		close(tracker.done)
		var passed bytes.Buffer
		err := x.upload(&passed, bufio.NewReader(fuzzing.Pieces(data, size)), tracker)
		if passed.Len() > 0 && data[0] >= firstTLSRecordType && data[0] <= lastTLSRecordType {
			if names := serverNames(passed.Bytes()); err != nil || !bytes.Equal(passed.Bytes(), data) || len(names) != 1 || !x.isServerName(names[0]) {
				t.Fatalf("a hello for %q was passed on: %v", names, err)
			}
			return
		}
		for requests := bufio.NewReader(&passed); ; {
			request, err := http.ReadRequest(requests)
			if err != nil {
				return
			}
			if named, err := parseTarget(request.Host, 0); err != nil || named.host != x.to.host {
				t.Fatalf("a request for %q was passed on", request.Host)
			}
			if _, err := io.Copy(io.Discard, request.Body); err != nil {
				return
			}
		}
	})
}

// serverNames is a second reading of a ClientHello, which owes nothing to crypto/tls.
func serverNames(records []byte) (names []string) {
	// take skips some bytes, and cuts off a field whose length comes first.
	take := func(from *[]byte, skip, lengthBytes int) (field []byte) {
		if len(*from) < skip+lengthBytes {
			*from = nil
			return nil
		}
		length := binary.BigEndian.Uint32(slices.Concat(make([]byte, 4-lengthBytes), (*from)[skip:skip+lengthBytes]))
		rest := (*from)[skip+lengthBytes:]
		field, *from = rest[:min(int(length), len(rest))], rest[min(int(length), len(rest)):]
		return field
	}
	var handshake []byte
	for len(records) > 0 {
		kind := records[0]
		if content := take(&records, 3, 2); kind == 0x16 {
			handshake = append(handshake, content...)
		}
	}
	hello := take(&handshake, 1, 3)
	take(&hello, 34, 1) // The version, the random and the session.
	take(&hello, 0, 2)  // The ciphers.
	take(&hello, 0, 1)  // The compression methods.
	for extensions := take(&hello, 0, 2); len(extensions) >= 2; {
		kind, content := binary.BigEndian.Uint16(extensions), take(&extensions, 2, 2)
		for list := take(&content, 0, 2); kind == 0 && len(list) > 0; {
			isHost := list[0] == 0
			if name := take(&list, 1, 2); isHost {
				names = append(names, string(name))
			}
		}
	}
	return names
}
