package main

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
)

func newParser(line *commandLine, options ...kong.Option) *kong.Kong {
	variables := variables{}
	return kong.Must(line, append(options,
		kong.Name("sandpit"), kong.Description(description),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true, NoExpandSubcommands: true, WrapUpperBound: 120}),
		kong.PostBuild(variables.adopt), kong.Resolvers(variables), kong.WithBeforeResolve(variables.check),
		kong.WithAfterApply(checkNumbers), durationsInDays(),
	)...)
}

// usualSpelling accepts the ways in which other programs are asked for help and for their version.
func usualSpelling(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return append(args[1:len(args):len(args)], "--help")
	case args[0] == "--version":
		return []string{"version"}
	}
	return args
}

// fullName returns a command as it is typed, such as "token create". It is empty at the top level.
func fullName(command *kong.Node) string {
	if command == nil || command.Parent == nil {
		return ""
	}
	return strings.TrimSpace(fullName(command.Parent) + " " + command.Name)
}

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

// variables reads the flags' env tags in the parser's place. Unlike the parser, it takes an empty
// variable as unset, as Compose and systemd pass those on, and ignores the settings of other commands.
type variables map[*kong.Flag]string

// adopt takes the env tags away from the parser, and names each variable in its flag's help.
func (v variables) adopt(parser *kong.Kong) error {
	return kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if flag, ok := node.(*kong.Flag); ok && len(flag.Tag.Envs) > 0 {
			v[flag] = flag.Tag.Envs[0]
			flag.Help += " $" + v[flag]
			flag.Tag.Envs, flag.Envs = nil, nil
		}
		return next(nil)
	})
}

// value returns the variable, without the carriage return that a settings file from Windows leaves.
func (v variables) value(flag *kong.Flag) string { return strings.TrimSpace(os.Getenv(v[flag])) }

// check parses each variable that no flag overrides, so that a mistake is reported under the variable's name.
func (v variables) check(parsed *kong.Context) error {
	for _, flag := range parsed.Flags() {
		text := v.value(flag)
		if text == "" || slices.ContainsFunc(parsed.Path, func(given *kong.Path) bool { return given.Flag == flag }) {
			continue
		}
		scan := kong.ScanFromTokens(kong.Token{Type: kong.FlagValueToken, Value: text})
		err := flag.Mapper.Decode(&kong.DecodeContext{Value: flag.Value, Scan: scan}, reflect.New(flag.Target.Type()).Elem())
		if err == nil && flag.Enum != "" && !flag.EnumMap()[text] {
			err = fmt.Errorf("must be one of %s, not %q", strings.Join(flag.EnumSlice(), ", "), text)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", v[flag], err)
		}
	}
	return nil
}

// Resolve implements kong.Resolver.
func (v variables) Resolve(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	if text := v.value(flag); text != "" {
		return text, nil
	}
	return nil, nil
}

// Validate implements kong.Resolver.
func (variables) Validate(*kong.Application) error { return nil }

// checkNumbers checks each number that was given against its min and max tags. None may be negative.
func checkNumbers(parsed *kong.Context) error {
	for _, given := range parsed.Path {
		flag := given.Flag
		if flag == nil || !flag.Target.CanInt() {
			continue
		}
		name := "--" + flag.Name
		if given.Resolved {
			name = flag.Tag.Get("env")
		}
		if least, text := bound(flag, "min"); flag.Target.Int() < least {
			return fmt.Errorf("%s: must be at least %s, not %v", name, text, flag.Target)
		}
		if most, text := bound(flag, "max"); most > 0 && flag.Target.Int() > most {
			return fmt.Errorf("%s: must be at most %s, not %v", name, text, flag.Target)
		}
	}
	return nil
}

func bound(flag *kong.Flag, tag string) (value int64, text string) {
	if text = flag.Tag.Get(tag); text == "" {
		return 0, "0"
	}
	if duration, err := time.ParseDuration(text); err == nil {
		return int64(duration), text
	}
	_, _ = fmt.Sscan(text, &value) // the tags are ours
	return value, text
}
