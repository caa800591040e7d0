package kernels

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

const (
	maxDisplays     = 256
	maxDisplayBytes = 8 << 20
	// maxTypes is for one display.
	maxTypes = 32

	maxErrorNameBytes  = 256
	maxErrorValueBytes = 8 << 10
	maxTracebackBytes  = 64 << 10
)

// capture keeps a stream as a job's is kept: all of it, or its first and last halves.
type capture struct {
	limit      int
	head, tail []byte
	written    int64
}

// write returns the part that is within the limit.
func (c *capture) write(data []byte) (live []byte) {
	c.written += int64(len(data))
	live = data[:min(len(data), c.limit-len(c.head))]
	c.head, c.tail = append(c.head, live...), append(c.tail, data[len(live):]...)
	if len(c.tail) > c.limit {
		c.tail = slices.Delete(c.tail, 0, len(c.tail)-c.limit/2)
	}
	return live
}

func (c *capture) captured() runtimes.Captured {
	data := c.head
	if len(c.tail) > 0 {
		half := c.limit / 2
		rest := slices.Concat(c.head[c.limit-half:], c.tail)
		data = slices.Concat(c.head[:c.limit-half], rest[len(rest)-half:])
	}
	return runtimes.Captured{Data: data, Dropped: c.written - int64(len(data))}
}

// gallery holds a cell's displays to their limits.
type gallery struct {
	displays []jobs.Display
	bytes    int
	value    *int
	dropped  int
}

func (g *gallery) add(message []byte, isValue bool) {
	var display jobs.Display
	size := 0
	if len(g.displays) < maxDisplays {
		display, size = parseDisplay(message)
	}
	if len(display) == 0 || g.bytes+size > maxDisplayBytes {
		g.dropped++
		return
	}
	if isValue {
		g.value = new(len(g.displays))
	}
	g.displays, g.bytes = append(g.displays, display), g.bytes+size
}

var isMediaType = regexp.MustCompile(`^[a-z0-9][a-z0-9.+-]{0,63}/[a-z0-9][a-z0-9._+-]{0,127}$`).MatchString

// parseDisplay leaves out each entry that is not what its type says.
func parseDisplay(message []byte) (display jobs.Display, size int) {
	// A map of countless small entries would take many times their size, so entries are read one by one.
	decoder := json.NewDecoder(bytes.NewReader(message))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return nil, 0
	}
	display = jobs.Display{}
	for entries := 0; decoder.More() && entries < maxTypes; entries++ {
		key, err := decoder.Token()
		mediaType, _ := key.(string)
		var content string
		if err != nil || decoder.Decode(&content) != nil {
			return nil, 0
		}
		if isBinary(mediaType) {
			raw, err := base64.StdEncoding.DecodeString(content)
			if err != nil {
				continue
			}
			content = base64.StdEncoding.EncodeToString(raw)
		}
		if isMediaType(mediaType) {
			display[mediaType] = plain(content)
			size += len(mediaType) + len(display[mediaType])
		}
	}
	return display, size
}

func isBinary(mediaType string) bool {
	return mediaType == "application/pdf" || (strings.HasPrefix(mediaType, "image/") && mediaType != "image/svg+xml")
}

// plain is text that Postgres can store.
func plain(text string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", "\uFFFD")
}

var colours = regexp.MustCompile("\x1b\\[[0-9;]*m")

// shorten gives plain text without colours. Past the limit, it keeps the start and the end.
func shorten(text string, limit int) string {
	const gap = " ... "
	if text = plain(colours.ReplaceAllString(text, "")); len(text) <= limit {
		return text
	}
	half := (limit - len(gap)) / 2
	return strings.ToValidUTF8(text[:half]+gap+text[len(text)-half:], "")
}
