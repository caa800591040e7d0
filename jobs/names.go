package jobs

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"time"
)

const (
	maxIDLength    = 128
	maxQueueLength = 64
)

// NewID makes an id that is unique, and sorts by the millisecond in which it was made.
func NewID() string {
	var id [16]byte
	binary.BigEndian.PutUint64(id[:], uint64(time.Now().UnixMilli())<<16)
	_, _ = rand.Read(id[6:]) // It never fails.
	return hex.EncodeToString(id[:])
}

// CheckID returns an *InvalidError unless id is 1 to 128 of A-Z, a-z, 0-9, _ and -.
func CheckID(id string) error { return checkName("id", id, maxIDLength) }

// CheckQueue returns an *InvalidError unless name is 1 to 64 of A-Z, a-z, 0-9, _ and -.
func CheckQueue(name string) error { return checkName("queue", name, maxQueueLength) }

func checkName(field, name string, maxLength int) error {
	ok := name != "" && len(name) <= maxLength
	for _, c := range name {
		ok = ok && (c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '_' || c == '-')
	}
	if !ok {
		return invalid(field, "must be 1 to %d of A-Z a-z 0-9 _ -, not %.140q", maxLength, name)
	}
	return nil
}

func checkOptionalName(field, name string, maxLength int) error {
	if name == "" {
		return nil
	}
	return checkName(field, name, maxLength)
}
