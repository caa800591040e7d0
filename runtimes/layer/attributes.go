package layer

import (
	"archive/tar"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	// attributeRecord begins the key of the PAX record with an extended attribute. The rest is its name without "user.",
	// escaped, as a key cannot hold "=".
	attributeRecord = "SANDPIT.user."
	userPrefix      = "user."
	maxNameBytes    = 255
	// attributeRoom is what one block of ext4 has for a file's attributes, so that every host can unpack them.
	attributeRoom = 4060
)

// recordKey takes the name of an attribute without its prefix, which attributeName gives back.
func recordKey(name string) string { return attributeRecord + url.QueryEscape(name) }

// attributeName refuses those that would tell an overlay what to show.
func attributeName(key string) (name string, ok bool) {
	name, err := url.QueryUnescape(strings.TrimPrefix(key, attributeRecord))
	return name, err == nil && key == recordKey(name) && name != "" && len(userPrefix+name) <= maxNameBytes &&
		!strings.ContainsRune(name, 0) && !strings.HasPrefix(name, "overlay.")
}

func (o Options) hasAttributes(header *tar.Header) bool {
	return o.Tree == runtimes.TreeRoot && (header.Typeflag == tar.TypeReg || header.Typeflag == tar.TypeDir)
}

// keepAttributes gives the records of those that fit, taken in order.
func keepAttributes(records map[string]string) (kept map[string]string) {
	const entryBytes = 16
	padded := func(text string) int { return (len(text) + 3) &^ 3 }
	room := attributeRoom
	for _, key := range slices.Sorted(maps.Keys(records)) {
		name, ok := attributeName(key)
		if size := entryBytes + padded(name) + padded(records[key]); ok && size <= room {
			if kept == nil {
				kept = map[string]string{}
			}
			kept[key], room = records[key], room-size
		}
	}
	return kept
}
