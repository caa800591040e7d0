package plan

import (
	"cmp"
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
	// runs is set once something is neither a build nor a chore.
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

func (d *detector) script(text string, depth int) {
	if len(text) > maxScriptBytes || depth > maxShellDepth || !d.budget.spend(len(text)) {
		d.runs = true
		return
	}
	file, err := syntax.NewParser(syntax.Variant(syntax.LangBash)).Parse(strings.NewReader(text), "")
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
