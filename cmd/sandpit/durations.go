package main

import (
	"fmt"
	"math"
	"reflect"
	"strings"
	"time"

	"github.com/alecthomas/kong"
)

// durationsInDays lets any duration be given in days too, as in 30d.
func durationsInDays() kong.Option {
	return kong.TypeMapper(reflect.TypeFor[time.Duration](), kong.MapperFunc(func(decoding *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := decoding.Scan.PopValueInto("duration", &text); err != nil {
			return err
		}
		length, err := parseDuration(text)
		target.SetInt(int64(length))
		return err
	}))
}

func parseDuration(text string) (time.Duration, error) {
	length, err := time.ParseDuration(text)
	if days, found := strings.CutSuffix(text, "d"); found && strings.Trim(days, "0123456789.") == "" {
		if length, err = time.ParseDuration(days + "h"); length > math.MaxInt64/24 {
			return 0, fmt.Errorf("%q is too long a time", text)
		}
		length *= 24
	}
	if err != nil {
		return 0, fmt.Errorf("expected a duration such as 90s, 12h or 30d, not %q", text)
	}
	return length, nil
}
