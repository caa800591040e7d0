package main

import (
	"fmt"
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
		length, err := time.ParseDuration(text)
		if days, found := strings.CutSuffix(text, "d"); found && strings.Trim(days, "0123456789.") == "" {
			length, err = time.ParseDuration(days + "h")
			if whole := length * 24; whole/24 == length {
				length = whole
			} else {
				return fmt.Errorf("%q is too long a time", text)
			}
		}
		if err != nil {
			return fmt.Errorf("expected a duration such as 90s, 12h or 30d, not %q", text)
		}
		target.SetInt(int64(length))
		return nil
	}))
}
