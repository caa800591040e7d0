package e2b

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"
)

var errSignature = refuse(http.StatusUnauthorized, "the signature fits no sandbox")

func isSigned(request *http.Request) bool {
	return request.URL.Path == "/files" && request.URL.Query().Has("signature")
}

// fits reports whether a URL's signature is the one that the SDKs make from an access token.
func fits(method string, query url.Values, token string) bool {
	parts := []string{query.Get("path"), "read", query.Get("username"), token}
	if method == http.MethodPost {
		parts[1] = "write"
	}
	if query.Has("signature_expiration") {
		parts = append(parts, query.Get("signature_expiration"))
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	return same(query.Get("signature"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
}

func checkSignature(request *http.Request, token string) error {
	query := request.URL.Query()
	// The parts are only joined, so a name with a colon could take over the end of another URL's path.
	if strings.Contains(query.Get("username"), ":") || !fits(request.Method, query, token) {
		return errSignature
	}
	if query.Has("signature_expiration") {
		if until, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64); err != nil || time.Now().Unix() > until {
			return refuse(http.StatusUnauthorized, "signature is already expired")
		}
	}
	return nil
}

// signers has the ids of the sandboxes that were open at one time, by access token.
type signers struct {
	// mutex also keeps a flood of guesses to one core and one connection to the database.
	mutex sync.Mutex
	began time.Time
	ids   map[string]string
}

// findSigner tries every sandbox's token, as the SDKs put no id in a signed URL.
func (a *API) findSigner(ctx context.Context, request *http.Request) (id string, err error) {
	arrived, query, s := time.Now(), request.URL.Query(), &a.signers
	if len(request.URL.RawQuery) > 4<<10 {
		return "", invalid("a signed URL's query may have up to 4 KiB")
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for ctx.Err() == nil {
		for token, id := range s.ids {
			if fits(request.Method, query, token) {
				return id, nil
			}
		}
		if s.began.After(arrived) {
			return "", errSignature
		}
		began := time.Now()
		brief, cancel := context.WithTimeout(ctx, 5*time.Second)
		found, err := a.Store.SandboxSecrets(brief, labelDoor)
		if cancel(); err != nil {
			return "", err
		}
		s.began, s.ids = began, map[string]string{}
		for _, sandbox := range found {
			s.ids[accessToken(sandbox.Secret)] = sandbox.ID
		}
	}
	return "", ctx.Err()
}
