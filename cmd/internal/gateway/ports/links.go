package ports

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"regexp"
	"strconv"
	"time"
)

// LinkRoot starts the path of every link. The credential is in the path, so that a page's relative URLs have it too.
const LinkRoot = "/v1/links/"

// Link opens one port of one sandbox until it expires, or the token that made it is revoked.
type Link struct {
	Queue, Sandbox string
	Port           uint16
	Expires        time.Time
	TokenID        string
}

// Sign gives the link as one segment of a path. The key is the sandbox's secret.
func (l Link) Sign(key []byte) string {
	claim := fmt.Sprintf("%s.%s.%d.%d.%s", l.Queue, l.Sandbox, l.Port, l.Expires.Unix(), l.TokenID)
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte("link " + claim))
	return claim + "." + base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// Signed reports whether the segment is this link, signed with the key.
func (l Link) Signed(segment string, key []byte) bool {
	return len(key) > 0 && hmac.Equal([]byte(l.Sign(key)), []byte(segment))
}

var linkForm = regexp.MustCompile(`^([\w-]{1,128})\.([\w-]{1,128})\.(\d{1,5})\.(\d{1,12})\.(\w{1,32})\.[\w-]{43}$`)

// ParseLink reads what a segment claims. Only Signed tells whether that is true.
func ParseLink(segment string) (link Link, ok bool) {
	parts := linkForm.FindStringSubmatch(segment)
	if parts == nil {
		return link, false
	}
	port, err := strconv.ParseUint(parts[3], 10, 16)
	expires, _ := strconv.ParseInt(parts[4], 10, 64) // Twelve digits fit.
	return Link{Queue: parts[1], Sandbox: parts[2], Port: uint16(port), Expires: time.Unix(expires, 0), TokenID: parts[5]}, err == nil
}
