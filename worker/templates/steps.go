package templates

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// settings are what ENV, WORKDIR and USER have set, here or in the template that this one is made from.
type settings struct {
	env       map[string]string
	dir, user string
}

// baseImage is what the image below all templates brings to a build.
type baseImage struct {
	env map[string]string
	// buildEnv lies over env while RUN runs, so that tools install for every user.
	buildEnv map[string]string
	// dir is the working folder until a WORKDIR.
	dir string
}

// step is an instruction that changes files, with its variables put in. It either runs a command or copies.
type step struct {
	line int
	// text is the instruction on one line, for people.
	text string

	argv, env []string
	dir, user string
	copy      *copying
	// digest covers all that the step brings to its sandbox, but not where it stands in the Dockerfile.
	digest []byte
}

func (s *step) setDigest() (err error) {
	hash := sha256.New()
	_, _ = fmt.Fprintf(hash, "%q %q %q %q", s.argv, s.env, s.dir, s.user)
	if s.copy != nil {
		err = s.copy.describe(hash)
	}
	s.digest = hash.Sum(nil)
	return err
}

// walker follows the instructions in order.
type walker struct {
	*Dockerfile
	settings
	image baseImage
	files *entry
	args  map[string]string
	// sources counts those of all steps, which are held until the build ends.
	sources int
}

// steps gives what is to be done, and the settings at the end. An error is a *jobs.InvalidError that names the line.
func (d *Dockerfile) steps(ctx context.Context, image baseImage, inherited settings, files *entry) (steps []step, _ settings, _ error) {
	w := walker{Dockerfile: d, settings: inherited, image: image, files: files, args: map[string]string{}}
	w.env = merged(inherited.env)
	for _, node := range d.instructions {
		next, err := w.follow(ctx, node)
		if err == nil && next != nil {
			err = next.setDigest()
		}
		if ctx.Err() != nil {
			return nil, settings{}, context.Cause(ctx)
		}
		if err != nil {
			return nil, settings{}, atLine(node.StartLine, "%.400v", err)
		}
		if next != nil {
			next.line, next.text = node.StartLine, shorten(node.Original)
			steps = append(steps, *next)
		}
	}
	return steps, w.settings, nil
}

func shorten(instruction string) string {
	const most = 100
	letters := []rune(strings.Join(strings.Fields(instruction), " "))
	if len(letters) > most {
		return string(letters[:most-3]) + "..."
	}
	return string(letters)
}

func (w *walker) follow(ctx context.Context, node *parser.Node) (_ *step, err error) {
	words := wordsOf(node)
	switch node.Value {
	case "RUN":
		return w.run(node, words), nil
	case "COPY":
		return w.copy(ctx, node, words)
	case "WORKDIR":
		return w.workdir(words[0])
	case "ARG":
		return nil, w.declare(words, w.args, w.env, w.image.env)
	case "ENV":
		return nil, w.setEnv(words)
	}
	if w.user, err = w.expand(words[0]); err != nil {
		return nil, err
	}
	return nil, checkUser("USER", w.user)
}

// expand has ENV win over ARG, as in Docker.
func (w *walker) expand(word string) (string, error) {
	return expand(w.lexer, word, w.env, w.args, w.image.env)
}

func checkUser(what, user string) error {
	if user == "" || (jobs.Job{Language: "bash", Code: ":", User: user}).Validate() != nil {
		return fmt.Errorf("%s must be a name or a number, perhaps with a colon and a group, not %.64q", what, user)
	}
	return nil
}

// setEnv takes a name, a value and a separator for each variable. No value sees another of the same instruction.
func (w *walker) setEnv(words []string) error {
	env := merged(w.env)
	for variable := range slices.Chunk(words, 3) {
		name, nameErr := w.expand(variable[0])
		value, valueErr := w.expand(variable[1])
		env[name] = value
		if err := cmp.Or(nameErr, valueErr, checkVariables(name, env, w.args)); err != nil {
			return err
		}
	}
	w.env = env
	return nil
}

func (w *walker) absolute(name string) (string, error) {
	if !path.IsAbs(name) {
		name = cmp.Or(w.dir, w.image.dir) + "/" + name
	}
	if name = path.Clean(name); len(name) > maxPathBytes {
		return "", fmt.Errorf("the path is longer than %d bytes", maxPathBytes)
	}
	for _, mounted := range []string{"/dev", "/proc", "/sys", runtimes.CachesDir} {
		if within(name, mounted) {
			return "", fmt.Errorf("%s is no part of a template, as each sandbox has its own", mounted)
		}
	}
	return name, nil
}

func within(name, folder string) bool { return strings.HasPrefix(name+"/", folder+"/") }

// workdir makes the folder, as a COPY of nothing would.
func (w *walker) workdir(word string) (*step, error) {
	dir, err := w.expand(word)
	if err != nil {
		return nil, err
	}
	if w.dir, err = w.absolute(dir); err != nil {
		return nil, err
	}
	return &step{copy: &copying{to: w.dir, intoFolder: true, owner: w.user}}, nil
}

// runScript runs $1 with the interpreter that its first line names.
const runScript = `printf %s "$1" >/dev/shm/script && chmod +x /dev/shm/script && exec /dev/shm/script`

func (w *walker) run(node *parser.Node, words []string) *step {
	next := &step{argv: words, dir: cmp.Or(w.dir, w.image.dir), user: cmp.Or(w.user, "root")}
	next.env = listed(merged(w.image.env, w.image.buildEnv, w.args, w.env))
	if node.Attributes["json"] {
		return next
	}
	command := words[0]
	if len(node.Heredocs) == 1 && parser.MustParseHeredoc(command) != nil {
		if command = contentOf(node.Heredocs[0]); strings.HasPrefix(command, "#!") {
			next.argv = []string{"/bin/sh", "-c", runScript, "sh", command}
			return next
		}
	} else {
		for _, document := range node.Heredocs {
			command += "\n" + document.Content + document.Name
		}
	}
	next.argv = []string{"/bin/sh", "-c", command}
	return next
}

func contentOf(document parser.Heredoc) string {
	if document.Chomp {
		return parser.ChompHeredocContent(document.Content)
	}
	return document.Content
}

func (w *walker) copy(ctx context.Context, node *parser.Node, words []string) (*step, error) {
	c := &copying{}
	for _, flag := range node.Flags {
		if err := w.setCopyFlag(c, flag); err != nil {
			return nil, err
		}
	}
	last := words[len(words)-1]
	if len(node.Heredocs) > 0 && parser.MustParseHeredoc(last) != nil {
		return nil, errors.New("a here-document cannot be COPY's destination")
	}
	documents := node.Heredocs
	for _, word := range words[:len(words)-1] {
		var found []source
		var err error
		if len(documents) > 0 && parser.MustParseHeredoc(word) != nil {
			found, err = w.document(documents[0])
			documents = documents[1:]
		} else if word, err = w.expand(word); err == nil {
			found, err = w.files.find(ctx, word)
		}
		if c.sources = append(c.sources, found...); err != nil {
			return nil, err
		}
		if w.sources += len(found); w.sources > maxEntries {
			return nil, fmt.Errorf("the sources of COPY come to more than %d; name folders instead", maxEntries)
		}
	}
	to, err := w.expand(last)
	if err != nil {
		return nil, err
	}
	c.intoFolder = len(c.sources) != 1 || c.sources[0].isFolder() || strings.HasSuffix(to, "/") || path.Base(to) == "."
	c.to, err = w.absolute(to)
	return &step{copy: c}, err
}

func (w *walker) setCopyFlag(c *copying, flag string) error {
	name, value, _ := strings.Cut(flag, "=")
	value, err := w.expand(value)
	if err != nil {
		return err
	}
	if name == "--chown" {
		c.owner = value
		return checkUser(name, value)
	}
	mode, err := strconv.ParseUint(value, 8, 12)
	if err != nil {
		return fmt.Errorf("--chmod must be an octal mode such as 755, not %.32q", value)
	}
	c.mode, c.setsMode = int64(mode), true
	return nil
}

// document makes a file of a here-document.
func (w *walker) document(document parser.Heredoc) (_ []source, err error) {
	content := contentOf(document)
	if document.Expand {
		keepsQuotes := *w.lexer
		keepsQuotes.SkipProcessQuotes = true
		content, err = expand(&keepsQuotes, content, w.env, w.args, w.image.env)
	}
	return []source{{path.Base(document.Name), textFile(content)}}, err
}

// merged lays each set of variables over those before it.
func merged(sets ...map[string]string) map[string]string {
	all := map[string]string{}
	for _, set := range sets {
		maps.Copy(all, set)
	}
	return all
}

func listed(variables map[string]string) (list []string) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		list = append(list, name+"="+variables[name])
	}
	return list
}

func byName(list []string) map[string]string {
	variables := map[string]string{}
	for _, entry := range list {
		if name, value, found := strings.Cut(entry, "="); found && name != "" {
			variables[name] = value
		}
	}
	return variables
}
