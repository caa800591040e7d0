package e2b

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"encoding/hex"
	"strings"
)

// A sandbox's id is random letters and then a digest of those and its queue. Requests to a sandbox name no queue,
// and the digest keeps another queue from catching them with a sandbox of the same id.
const randomLetters, digestLetters = 16, 12

func newID(queue string) string { return sealID(queue, strings.ToLower(rand.Text()[:randomLetters])) }

func sealID(queue, random string) string {
	sum := sha256.Sum256([]byte(queue + ":" + random))
	return random + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:digestLetters])
}

func wellFormed(id string) bool {
	return len(id) == randomLetters+digestLetters && strings.Trim(id, "abcdefghijklmnopqrstuvwxyz234567") == ""
}

func belongsTo(queue, id string) bool {
	return wellFormed(id) && id == sealID(queue, id[:randomLetters])
}

// accessToken opens a sandbox's files and processes, and trafficToken its ports and its interpreter.
func accessToken(secret []byte) string  { return derive(secret, "e2b access") }
func trafficToken(secret []byte) string { return derive(secret, "e2b traffic") }

func derive(secret []byte, purpose string) string {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte(purpose))
	return hex.EncodeToString(mac.Sum(nil))
}

func same(given, wanted string) bool { return hmac.Equal([]byte(given), []byte(wanted)) }

// What E2B knows of a sandbox, and Sandpit does not, is kept in these labels. All others are its metadata.
const (
	labelPrefix = "e2b/"
	// labelDoor marks the sandboxes that were made here.
	labelDoor = labelPrefix + "api"
	// labelKey is the signature of the token that made it, with which its own tokens lapse.
	labelKey        = labelPrefix + "key"
	labelTemplate   = labelPrefix + "template"
	labelUser       = labelPrefix + "user"
	labelWorkdir    = labelPrefix + "workdir"
	labelSudo       = labelPrefix + "sudo"
	labelAutoResume = labelPrefix + "auto-resume"
	labelFilesOnly  = labelPrefix + "pause-files-only"
	labelPublic     = labelPrefix + "public"
	labelMaskHost   = labelPrefix + "mask-host"

	yes = "true"
)
