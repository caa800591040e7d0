package main

import (
	"encoding"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/sandpit-run/sandpit/jobs"
)

// FuzzFlagValues holds that each flag with a form of its own takes only a value that a command can use.
func FuzzFlagValues(f *testing.F) {
	for _, text := range []string{"a=b=c", "1m30s", "0.5d", "1e3", "NaN", "2130-01-31 12:00", "dev:/a:b", "./a:b", ":80", "15432:5432", "none, a.example"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var (
			label   labels
			length  seconds
			share   cores
			expires expiry
			path    place
			ports   portPair
			allowed allowFlag
		)
		began := time.Now()
		check := func(flag encoding.TextUnmarshaler, usable func() bool) {
			if err := flag.UnmarshalText([]byte(text)); err == nil && !usable() {
				t.Fatalf("%T took %q as %+[1]v", flag, text)
			} else if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("%T gave the unfit error %q", flag, err)
			}
		}
		check(&label, func() bool {
			name, value, _ := strings.Cut(text, "=")
			return len(label) == 1 && name != "" && label[name] == value
		})
		check(&length, func() bool { return length > 0 && length <= math.MaxFloat64 })
		check(&share, func() bool { return share > 0 && share <= math.MaxFloat64 })
		check(&expires, func() bool { return expires.at.After(began) })
		check(&path, func() bool {
			return path.path != "" && (path == place{path: text} || jobs.CheckID(string(path.sandbox)) == nil && !strings.HasPrefix(text, "./"))
		})
		check(&ports, func() bool {
			var again portPair
			return ports.inside > 0 && again.UnmarshalText(fmt.Append(nil, ports.local, ":", ports.inside)) == nil && again == ports
		})
		check(&allowed, func() bool {
			return len(allowed) > 0 && !slices.Contains(allowed, "") && (len(allowed) == 1 || !slices.Contains(allowed, "none"))
		})
	})
}
