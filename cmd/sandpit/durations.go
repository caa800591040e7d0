package main

import (
	"reflect"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
)

// durationsInDays lets any duration be given in days too, as in 30d.
func durationsInDays() kong.Option {
	return kong.TypeMapper(reflect.TypeFor[time.Duration](), kong.MapperFunc(func(decoding *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := decoding.Scan.PopValueInto("duration", &text); err != nil {
			return err
		}
		length, err := search.Duration(text)
		target.SetInt(int64(length))
		return err
	}))
}
