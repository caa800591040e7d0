package egress

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Secret is a value that goes in one header of the requests to some hosts.
type Secret struct {
	Name, Header string
	// Hosts are entries as in an allow list.
	Hosts     []string
	PlainHTTP bool
	Value     string
	// Problem, if set, says why there is no Value just now. The sandbox may see it.
	Problem string
}

// Secrets are those that one job has named. The methods are called concurrently.
type Secrets interface {
	// Current is asked for each request, so that a change reaches a job that runs.
	Current(ctx context.Context) []Secret
	Authority() *Authority
}

// Placeholder is what a program has in the place of a secret. No name has a dot, so none is a part of another.
func Placeholder(name string) string { return "sandpit-secret." + name + ".placeholder" }

// CheckHeader refuses a header that cannot carry a secret.
func CheckHeader(name string) error {
	const maxBytes = 128
	ofConnection := []string{"Host", "Connection", "Content-Length", "Expect", "Keep-Alive", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "Forwarded"}
	switch canonical := http.CanonicalHeaderKey(name); {
	case !httpguts.ValidHeaderFieldName(name) || len(name) > maxBytes:
		// The text is not repeated, as it may be a whole header, with the value.
		return fmt.Errorf("give only the header's name, such as Authorization or X-Api-Key, in at most %d characters", maxBytes)
	case slices.Contains(ofConnection, canonical) || strings.HasPrefix(canonical, "Proxy-") || strings.HasPrefix(canonical, "X-Forwarded-"):
		return fmt.Errorf("%s belongs to the connection, and cannot carry a secret", canonical)
	}
	return nil
}

// addSecrets gives a request the secrets that are bound to its host. A header with a credential of the program's own stays as it is.
func addSecrets(request *http.Request, bound []Secret, overTLS bool) *verdict {
	for _, secret := range bound {
		lines := request.Header.Values(secret.Header)
		index, filled := secret.fill(lines)
		switch method := strings.ToUpper(request.Method); {
		case !overTLS && !secret.PlainHTTP:
			if index >= 0 {
				return denied(ReasonSecretRefused, "the secret %s is not sent over plain HTTP; use https://", secret.Name)
			}
		case method == http.MethodTrace || method == "TRACK":
			return denied(ReasonSecretRefused, "%s is not sent to a host that has a secret, as the answer repeats the request", method)
		case !httpguts.ValidHostHeader(request.Host):
			// net/http would encode it without the mapping that the check of the host used, and so name another.
			return malformed("a request to a host that has a secret must spell its name in ASCII")
		case secret.Problem != "":
			return failed(ReasonSecretUnavailable, "the secret %s %s", secret.Name, secret.Problem)
		case index >= 0:
			lines[index] = filled
		case len(lines) == 0:
			request.Header.Set(secret.Header, secret.Value)
		}
	}
	return nil
}

// fill finds the first of a header's lines that has the placeholder, or gives -1. It puts the value in only once, which bounds the growth.
func (s Secret) fill(lines []string) (index int, filled string) {
	placeholder, credential := Placeholder(s.Name), s.Value
	// A value may be a whole header, for requests that have none. Beside the program's own scheme, only the rest of it counts.
	if scheme, rest, found := strings.Cut(s.Value, " "); found && (strings.EqualFold(scheme, "Bearer") || strings.EqualFold(scheme, "Token")) {
		credential = rest
	}
	for i, line := range lines {
		if line == placeholder {
			return i, s.Value
		}
		if strings.Contains(line, placeholder) {
			return i, strings.Replace(line, placeholder, credential, 1)
		}
		if scheme, encoded, _ := strings.Cut(line, " "); strings.EqualFold(scheme, "Basic") {
			if pair, err := base64.StdEncoding.DecodeString(encoded); err == nil && strings.Contains(string(pair), placeholder) {
				return i, scheme + " " + base64.StdEncoding.EncodeToString([]byte(strings.Replace(string(pair), placeholder, credential, 1)))
			}
		}
	}
	return -1, ""
}
