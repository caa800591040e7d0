package egress

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"net/http"
	"strings"
	"testing"
)

// FuzzSecretRequest holds that a value enters only its own header, once, and only over TLS, and that no refusal repeats it.
func FuzzSecretRequest(f *testing.F) {
	placeholder := Placeholder("KEY")
	for _, line := range []string{placeholder, "Bearer " + placeholder, "basic " + base64.StdEncoding.EncodeToString([]byte("me:"+placeholder)), "own"} {
		f.Add("POST /"+placeholder+" HTTP/1.1\r\nHost: example.com\r\nX-Other: "+placeholder+"\r\nauthorization: "+line+"\r\nAuthorization: "+line+"\r\n\r\n", true)
	}
	f.Add("TRACE / HTTP/1.0\r\n\r\n", false)
	f.Fuzz(func(t *testing.T, text string, overTLS bool) {
		request, err := http.ReadRequest(bufio.NewReader(strings.NewReader(text)))
		if err != nil || countValues(request.Header) > 0 || strings.Contains(strings.ToLower(text), secretValue) {
			return
		}
		before := request.Header.Clone()
		refusal := addSecrets(request, []Secret{{Name: "KEY", Header: "Authorization", Value: "Bearer " + secretValue}}, overTLS)
		added := countValues(request.Header)
		if added > 1 || added == 1 && (!overTLS || refusal != nil || strings.EqualFold(request.Method, http.MethodTrace)) {
			t.Fatalf("got %q, and the refusal %v", request.Header, refusal)
		}
		if refusal != nil && strings.Contains(refusal.message, secretValue) {
			t.Fatalf("the refusal says %q", refusal.message)
		}
		if asked := strings.Join(before["Authorization"], "\n"); added == 0 && overTLS && refusal == nil && strings.Contains(asked, placeholder) {
			t.Fatalf("%q got no value", asked)
		}
		var was, is bytes.Buffer
		own := map[string]bool{"Authorization": true}
		if _, _ = before.WriteSubset(&was, own), request.Header.WriteSubset(&is, own); was.String() != is.String() {
			t.Fatalf("%q became %q", &was, &is)
		}
	})
}

// countValues also counts those in the encoded part of a line.
func countValues(header http.Header) (count int) {
	for _, lines := range header {
		for _, line := range lines {
			_, encoded, _ := strings.Cut(line, " ")
			decoded, _ := base64.StdEncoding.DecodeString(encoded)
			count += strings.Count(line, secretValue) + strings.Count(string(decoded), secretValue)
		}
	}
	return count
}
