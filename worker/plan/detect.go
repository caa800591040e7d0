package plan

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/sandpit-run/sandpit/jobs"
)

const (
	// maxScriptBytes bounds the parser's time and stack. A longer script is a run step.
	maxScriptBytes = 128 << 10
	// maxSearchedBytes bounds the time for a whole job. A script within a script counts again.
	maxSearchedBytes = 2 * maxScriptBytes
	// maxShellDepth bounds `bash -c "bash -c ..."`.
	maxShellDepth = 4
)

// searchBudget is how many more bytes of a job's commands may be read.
type searchBudget int

func (b *searchBudget) spend(size int) bool {
	if size > int(*b) {
		return false
	}
	*b -= searchBudget(size)
	return true
}

// detector sums up the commands of one step.
type detector struct {
	policy *Policy
	budget *searchBudget
	// rule is the first that matched.
	rule string
	// runs is set once a command is neither a build nor one of the policy's Chores.
	runs bool
}

// detect names the rule that makes the command a build, if one does, and says whether it also runs something.
func (p *Policy) detect(command jobs.Command, budget *searchBudget) (rule string, alsoRuns bool) {
	d := detector{policy: p, budget: budget}
	if command.Argv == nil {
		d.script(command.Shell, 0)
	} else if budget.spend(len(strings.Join(command.Argv, " "))) {
		d.command(command.Argv, 0)
	}
	return d.rule, d.rule != "" && d.runs
}

func parseBash(text string) (*syntax.File, error) {
	return syntax.NewParser(syntax.Variant(syntax.LangBash)).Parse(strings.NewReader(text), "")
}

func (d *detector) script(text string, depth int) {
	if len(text) > maxScriptBytes || depth > maxShellDepth || !d.budget.spend(len(text)) {
		d.runs = true
		return
	}
	file, err := parseBash(text)
	if err != nil {
		d.runs = true
		return
	}
	syntax.Walk(file, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.CallExpr:
			argv := make([]string, len(node.Args))
			for i, word := range node.Args {
				argv[i] = literal(word.Parts, false)
			}
			d.command(argv, depth)
		case *syntax.WhileClause, *syntax.CStyleLoop:
			// A loop of nothing but builtins is a program too.
			d.runs = true
		}
		return true
	})
}

func (d *detector) command(argv []string, depth int) {
	argv = unwrap(argv)
	if len(argv) == 0 {
		return
	}
	if script, ok := inlineScript(argv); ok {
		d.script(script, depth+1)
		return
	}
	for _, rule := range d.policy.BuildRules {
		if !rule.Command.matches(argv) {
			continue
		}
		if !asksAboutTool(argv[1:], rule.AlsoRuns) {
			d.rule = cmp.Or(d.rule, rule.Name, string(rule.Command))
			d.runs = d.runs || rule.AlsoRuns
		}
		return
	}
	isChore := slices.ContainsFunc(d.policy.Chores, func(chore Pattern) bool { return chore.matches(argv) })
	d.runs = d.runs || !isChore || !isInstalled(argv[0])
}

// asksAboutTool reports a --help or --version that is the tool's own. One after -- is passed on,
// and so is one after what a tool is to run, as in `go run . --help`.
func asksAboutTool(args []string, runs bool) bool {
	operands := 0
	for _, arg := range args {
		switch {
		case arg == "--" || runs && operands > 1:
			return false
		case arg == "--help" || arg == "--version":
			return true
		case !isOption(arg):
			operands++
		}
	}
	return false
}

// unknown stands for text that only running the script would give. It parses as such again.
const unknown = "${_}"

// literal gives a word as the shell would pass it on, as far as that can be known.
func literal(parts []syntax.WordPart, quoted bool) string {
	var text strings.Builder
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			text.WriteString(unescape(part.Value, quoted))
		case *syntax.SglQuoted:
			if part.Dollar {
				text.WriteString(ansiEscapes.Replace(part.Value))
			} else {
				text.WriteString(part.Value)
			}
		case *syntax.DblQuoted:
			text.WriteString(literal(part.Parts, true))
		case *syntax.ParamExp:
			// ${CC:-gcc} is most likely gcc.
			if exp := part.Exp; exp != nil && exp.Word != nil && (exp.Op == syntax.DefaultUnset || exp.Op == syntax.DefaultUnsetOrNull) {
				text.WriteString(cmp.Or(exp.Word.Lit(), unknown))
			} else {
				text.WriteString(unknown)
			}
		default:
			text.WriteString(unknown)
		}
	}
	return text.String()
}

var ansiEscapes = strings.NewReplacer(`\n`, "\n", `\t`, "\t", `\'`, `'`, `\\`, `\`)

func unescape(text string, quoted bool) string {
	var plain strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' && i+1 < len(text) && (!quoted || strings.IndexByte("$`\"\\", text[i+1]) >= 0) {
			i++
		}
		plain.WriteByte(text[i])
	}
	return plain.String()
}

// Rule recognises a build command.
type Rule struct {
	// Name is what results show. Empty means Command.
	Name    string  `json:"name,omitempty"`
	Command Pattern `json:"command"`
	// AlsoRuns is for commands such as `go test`, which run what they build.
	AlsoRuns bool `json:"also_runs,omitempty"`
}

// Pattern matches the start of a command. Its first word stands for the program's name, and the
// others for the arguments that are not options. A word is one or more globs with | between them.
// "..." stands for any arguments, and "$" for their end.
type Pattern string

// Check reports a pattern that could never match.
func (p Pattern) Check() error {
	words := strings.Fields(string(p))
	if len(words) == 0 {
		return errors.New("is empty")
	}
	for i, word := range words {
		for glob := range strings.SplitSeq(word, "|") {
			if _, err := path.Match(glob, ""); err != nil || glob == "" {
				return fmt.Errorf("%q is not a valid glob", word)
			}
			if isOption(glob) {
				return fmt.Errorf("%q is an option, and options are skipped: leave it out", glob)
			}
			if i == 0 && strings.Contains(glob, "/") {
				return fmt.Errorf("%q has a folder, and a program is matched by its name alone", glob)
			}
		}
	}
	return nil
}

func (p Pattern) matches(argv []string) bool {
	program, rest, _ := strings.Cut(strings.TrimSpace(string(p)), " ")
	return matchesWord(program, path.Base(argv[0])) && matchesArguments(strings.Fields(rest), argv[1:])
}

func matchesArguments(words, args []string) bool {
	var skipAny, afterOption, skipped bool
	for _, arg := range args {
		for len(words) > 0 && words[0] == "..." {
			skipAny, words = true, words[1:]
		}
		// Among any arguments, `--target=test` counts as `--target test` does.
		if _, value, joined := strings.Cut(arg, "="); skipAny && joined && strings.HasPrefix(arg, "--") {
			arg = value
		}
		switch {
		case len(words) == 0:
			return true
		case isOption(arg):
			afterOption = arg[0] == '-' && !strings.Contains(arg, "=")
			continue
		case matchesWord(words[0], arg):
			skipAny, skipped, words = false, false, words[1:]
		case skipAny || afterOption:
			// After an option, as in `npm --prefix app install`, it may be the option's value.
			skipped = true
		default:
			return false
		}
		afterOption = false
	}
	if len(words) == 0 || words[0] == "..." && len(words) == 1 {
		return true
	}
	// What was skipped may have been no value: `yarn --silent test` is not a bare `yarn`.
	return !skipped && slices.Contains(strings.Split(words[0], "|"), "$")
}

// isOption counts cargo's +toolchain too.
func isOption(arg string) bool { return len(arg) > 1 && (arg[0] == '-' || arg[0] == '+') }

func matchesWord(word, text string) bool {
	for glob := range strings.SplitSeq(word, "|") {
		if matched, _ := path.Match(glob, text); matched {
			return true
		}
	}
	return false
}

// wrapper is a program that runs the rest of its arguments as a command.
type wrapper struct {
	// valueOptions take the next argument as their value.
	valueOptions []string
	// operands come between the options and the command.
	operands int
}

var wrappers = map[string]wrapper{
	"ccache":   {},
	"command":  {},
	"corepack": {},
	"env":      {valueOptions: []string{"-u", "--unset", "-C", "--chdir"}},
	"exec":     {valueOptions: []string{"-a"}},
	"nice":     {valueOptions: []string{"-n", "--adjustment"}},
	"nohup":    {},
	"npx":      {valueOptions: []string{"-p", "--package"}},
	"stdbuf":   {valueOptions: []string{"-i", "-o", "-e"}},
	"sudo":     {valueOptions: []string{"-u", "-g"}},
	"time":     {valueOptions: []string{"-f", "--format", "-o", "--output"}},
	"timeout":  {valueOptions: []string{"-s", "--signal", "-k", "--kill-after"}, operands: 1},
	"xargs":    {valueOptions: []string{"-a", "-d", "-I", "-L", "-n", "-P"}},
}

// unwrap finds the command that argv comes down to, such as pip in `env A=1 python -m pip`.
// It is empty if there is none.
func unwrap(argv []string) []string {
	for len(argv) > 0 {
		program := path.Base(argv[0])
		if matchesWord("python|python[0-9]*", program) {
			return pythonModule(argv)
		}
		if program == "command" && len(argv) > 1 && strings.EqualFold(argv[1], "-v") {
			return nil // It only looks the program up.
		}
		w, ok := wrappers[program]
		if !ok || !isInstalled(argv[0]) {
			break
		}
		argv = w.command(argv[1:])
	}
	return argv
}

// isInstalled tells the system's `test` or `time` from a job's own `./test` or `./time`.
func isInstalled(program string) bool {
	return !strings.Contains(program, "/") || strings.HasPrefix(program, "/bin/") || strings.HasPrefix(program, "/usr/")
}

func (w wrapper) command(args []string) []string {
	for len(args) > 0 && (strings.HasPrefix(args[0], "-") || strings.Contains(args[0], "=")) {
		if slices.Contains(w.valueOptions, args[0]) && len(args) > 1 {
			args = args[1:]
		}
		args = args[1:]
	}
	return args[min(w.operands, len(args)):]
}

// pythonModule turns `python -m NAME ...` into `NAME ...`, and leaves any other use as it is.
func pythonModule(argv []string) []string {
	for i := 1; i < len(argv) && isOption(argv[i]); i++ {
		option := strings.TrimLeft(argv[i][1:], "bBdEIOPqsSuv")
		switch {
		case option == "m" && i+1 < len(argv):
			return argv[i+1:]
		case len(option) > 1 && option[0] == 'm':
			return append([]string{option[1:]}, argv[i+1:]...)
		case option == "W" || option == "X":
			i++
		case strings.HasPrefix(option, "c"):
			return argv
		}
	}
	return argv
}

// inlineScript finds the script of `bash -c SCRIPT` or `eval SCRIPT`.
func inlineScript(argv []string) (script string, ok bool) {
	if argv[0] == "eval" {
		return strings.Join(argv[1:], " "), true
	}
	if !matchesWord("bash|sh|dash|ash|zsh", path.Base(argv[0])) {
		return "", false
	}
	inline := false
	for i := 1; i < len(argv); i++ {
		switch arg := argv[i]; {
		case !isOption(arg):
			return arg, inline
		case !strings.HasPrefix(arg, "--"):
			inline = inline || strings.Contains(arg, "c")
			i += strings.Count(strings.ToLower(arg), "o") // -o pipefail
		}
	}
	return "", false
}
