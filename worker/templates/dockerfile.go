// Package templates builds a queue's templates from Dockerfiles.
//
// A client checks the Dockerfile with Parse, stores its folder with Pack and Upload, and publishes a job. On a worker,
// a Build turns the Dockerfile into steps, runs each in a sandbox unless an earlier build has, and records the new version.
package templates

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// maxDockerfileBytes keeps any RUN under the kernel's 128 KiB for one argument. It holds for a .dockerignore too.
	maxDockerfileBytes = 100 << 10
	// maxLineBytes is below what the parsers take.
	maxLineBytes = 60 << 10
	// maxSteps bounds the RUN, COPY and WORKDIR instructions together.
	maxSteps = 100
	// maxVariablesBytes bounds all of ENV and ARG, and what is put into one word.
	maxVariablesBytes = 64 << 10
)

// Dockerfile has only instructions that a template can have.
type Dockerfile struct {
	// From is the base as FROM names it.
	From     string
	fromLine int

	lexer *shell.Lex
	// given are the build's arguments, and global the ARGs that come before FROM.
	given, global map[string]string
	instructions  []*parser.Node
	// declared has the name of every ARG.
	declared []string
}

// ReadText reads a Dockerfile or a .dockerignore as editors save them, and gives it in UTF-8 with plain line ends.
func ReadText(name string, file io.Reader) (string, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxDockerfileBytes+1))
	if err != nil {
		return "", err
	}
	if len(text) > maxDockerfileBytes {
		return "", &jobs.InvalidError{Field: name, Problem: fmt.Sprintf("is larger than the limit of %d KiB", maxDockerfileBytes>>10)}
	}
	clean := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))
	for i, line := range strings.Split(clean, "\n") {
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return "", &jobs.InvalidError{Field: name, Problem: fmt.Sprintf("line %d: is not text in UTF-8; save the file as that", i+1)}
		}
		if len(line) > maxLineBytes {
			return "", &jobs.InvalidError{Field: name, Problem: fmt.Sprintf("line %d: is longer than %d KiB", i+1, maxLineBytes>>10)}
		}
	}
	return clean, nil
}

// atLine blames a line of the Dockerfile.
func atLine(line int, format string, values ...any) error {
	return &jobs.InvalidError{Field: "Dockerfile", Problem: fmt.Sprintf("line %d: ", line) + fmt.Sprintf(format, values...)}
}

// Parse checks all that does not depend on the base or the context. An error is a *jobs.InvalidError that names the line.
func Parse(text string, args map[string]string) (*Dockerfile, error) {
	text, err := ReadText("Dockerfile", strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	parsed, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		line := 1
		if located, ok := errors.AsType[*parser.LocationError](err); ok && len(located.Locations) > 0 && len(located.Locations[0]) > 0 {
			line = max(line, located.Locations[0][0].Start.Line)
		}
		return nil, atLine(line, "%.300v", err)
	}
	d := &Dockerfile{lexer: shell.NewLex(parsed.EscapeToken), given: args, global: map[string]string{}}
	steps := 0
	for _, node := range parsed.AST.Children {
		node.Value = strings.ToUpper(node.Value)
		if err := d.add(node); err != nil {
			return nil, atLine(node.StartLine, "%.400v", err)
		}
		if node.Value == "RUN" || node.Value == "COPY" || node.Value == "WORKDIR" {
			if steps++; steps > maxSteps {
				return nil, atLine(node.StartLine, "the limit is %d of RUN, COPY and WORKDIR together", maxSteps)
			}
		}
	}
	if d.From == "" {
		return nil, atLine(parsed.AST.EndLine, "there is no FROM, such as FROM sandpit/python")
	}
	return d, nil
}

// advice says what to write in place of an instruction that a template cannot have.
var advice = map[string]string{
	"ADD":        "use COPY, or RUN with curl and tar",
	"CMD":        "each job brings its own command",
	"ENTRYPOINT": "each job brings its own command",
	"SHELL":      `write RUN ["bash", "-c", "..."]`,
}

func (d *Dockerfile) add(node *parser.Node) error {
	if !slices.Contains([]string{"FROM", "RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"}, node.Value) {
		if instead, ok := advice[node.Value]; ok {
			return fmt.Errorf("%s is not supported; %s", node.Value, instead)
		}
		return fmt.Errorf("%.40q is not supported; a template has FROM, RUN, COPY, ENV, ARG, WORKDIR and USER", node.Value)
	}
	for _, flag := range node.Flags {
		name, value, _ := strings.Cut(flag, "=")
		if node.Value != "COPY" || (name != "--chown" && name != "--chmod") {
			return fmt.Errorf("%s %.40s is not supported; the only flags are --chown and --chmod of COPY", node.Value, name)
		}
		if value == "" {
			return fmt.Errorf("COPY %s needs a value, as in --chown=sandpit or --chmod=755", name)
		}
	}
	words := wordsOf(node)
	if node.Value == "ARG" {
		for _, word := range words {
			name, _, _ := strings.Cut(word, "=")
			d.declared = append(d.declared, name)
		}
	}
	switch {
	case len(words) == 0 || words[0] == "" && node.Value != "ENV":
		return fmt.Errorf("%s needs an argument", node.Value)
	case strings.ContainsRune(strings.Join(words, ""), 0):
		return fmt.Errorf("%s has a NUL character", node.Value)
	case node.Value == "COPY" && len(words) < 2:
		return errors.New("COPY needs a source and a destination")
	case node.Value == "FROM":
		return d.setBase(node, words)
	case d.From == "" && node.Value == "ARG":
		return d.declare(words, d.global, nil, nil)
	case d.From == "":
		return fmt.Errorf("%s comes before FROM, where only ARG may", node.Value)
	}
	d.instructions = append(d.instructions, node)
	return nil
}

func wordsOf(node *parser.Node) (words []string) {
	for word := node.Next; word != nil; word = word.Next {
		words = append(words, word.Value)
	}
	return words
}

func (d *Dockerfile) setBase(node *parser.Node, words []string) (err error) {
	if d.From != "" {
		return errors.New("a second FROM is not supported; a template has one stage")
	}
	if len(words) != 1 && (len(words) != 3 || !strings.EqualFold(words[1], "AS")) {
		return errors.New("FROM takes one name, such as sandpit/python")
	}
	d.fromLine = node.StartLine
	if d.From, err = expand(d.lexer, words[0], d.global); err == nil && d.From == "" {
		return fmt.Errorf("FROM %s is empty; its ARG needs a value", words[0])
	}
	return err
}

// declare adds the variables of an ARG to args. Each has the build's value, or else its own, or else that from before FROM.
func (d *Dockerfile) declare(words []string, args, env, imageEnv map[string]string) error {
	for _, word := range words {
		name, own, hasOwn := strings.Cut(word, "=")
		own, err := expand(d.lexer, own, env, args, imageEnv)
		if err != nil {
			return err
		}
		if value, given := d.given[name]; given {
			args[name] = value
		} else if hasOwn {
			args[name] = own
		} else if value, global := d.global[name]; global {
			args[name] = value
		}
		if err := checkVariables(name, args, env); err != nil {
			return err
		}
	}
	return nil
}

// checkVariables checks the name of a variable that has just been set, and the size of all.
func checkVariables(name string, sets ...map[string]string) error {
	if name == "" || strings.Contains(name, "=") {
		return fmt.Errorf("%.64q is not the name of a variable", name)
	}
	total := 0
	for _, set := range sets {
		for name, value := range set {
			total += len(name) + len(value) + 2
		}
	}
	if total > maxVariablesBytes {
		return fmt.Errorf("the variables come to more than the limit of %d KiB", maxVariablesBytes>>10)
	}
	return nil
}

// replacing matches ${name/old/new}, which could multiply a word's length many times over within one call of the lexer.
var replacing = regexp.MustCompile(`\$\{[\pL\pN_]+/`)

// expand takes the quotes out of a word, and puts the variables in. The first set that has a name wins.
func expand(lexer *shell.Lex, word string, sets ...map[string]string) (string, error) {
	if replacing.MatchString(word) {
		return "", errors.New("${name/old/new} is supported only within RUN")
	}
	values := &variables{sets: sets}
	word, _, err := lexer.ProcessWord(word, values)
	if values.given > maxVariablesBytes {
		return "", fmt.Errorf("its variables come to more than the limit of %d KiB", maxVariablesBytes>>10)
	}
	return word, err
}

// variables is the lexer's view of ENV and ARG. It stops giving values once they pass the limit.
type variables struct {
	sets  []map[string]string
	given int
}

func (v *variables) Get(name string) (string, bool) {
	for _, set := range v.sets {
		if value, ok := set[name]; ok {
			if v.given += len(value); v.given > maxVariablesBytes {
				return "", true
			}
			return value, true
		}
	}
	return "", false
}

func (v *variables) Keys() []string { return nil }

// UnusedArgs names the build's arguments that no ARG declares, which may be misspelt.
func (d *Dockerfile) UnusedArgs() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(d.given)), func(name string) bool { return slices.Contains(d.declared, name) })
}

// ReadsContext reports whether a COPY takes files from the context.
func (d *Dockerfile) ReadsContext() bool {
	return slices.ContainsFunc(d.instructions, func(node *parser.Node) bool {
		return node.Value == "COPY" && len(wordsOf(node))-1 > len(node.Heredocs)
	})
}
