package plan

import (
	"bytes"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

// maxPreambleBytes is how much of a main file is searched for imports.
const maxPreambleBytes = 64 << 10

// implied gives the module that another always imports. Naming both keeps the sets of modules few.
var implied = map[string]string{"pandas": "numpy"}

// harmless matches the statements, other than imports, that cannot change or watch the loading of a module.
var harmless = regexp.MustCompile(`^(?:` + strings.Join([]string{
	`[rRuU]?""`,
	`(?:sys\.)?(?:setrecursionlimit|set_int_max_str_digits) ?\([\d_ *+<()-]+\)`,
	`\w+ ?= ?(?:sys\.)?std(?:in|out)(?:\.buffer)?\.(?:read|readline|readlines|write)`,
	`\w+ ?= ?[\d_ *+<.()-]+`,
}, "|") + `)$`)

// imports lists the preloadable modules that a step surely imports, before it can do anything that they would notice.
func (p planner) imports(step Step, files []runtimes.File) []string {
	// A kept workspace may hold modules of any name.
	if step.Ahead == nil || p.job.From != "" || !slices.Equal(step.Argv, step.Ahead.Argv) {
		return nil
	}
	script := path.Clean(step.Argv[len(step.Argv)-1])
	main := slices.IndexFunc(files, func(file runtimes.File) bool { return file.Path == script })
	if main < 0 {
		return nil
	}
	source := files[main].Content
	cut := len(source) > maxPreambleBytes
	source = source[:min(len(source), maxPreambleBytes)]
	if !slices.ContainsFunc(p.profile.Preloadable, func(module string) bool { return bytes.Contains(source, []byte(module)) }) {
		return nil
	}
	own := ownModules(files)
	var found []string
	for _, module := range leadingImports(string(source), cut) {
		top, _, _ := strings.Cut(module, ".")
		if top == "" || own[top] {
			break
		}
		for _, name := range p.profile.Preloadable {
			if strings.HasPrefix(module+".", name+".") || implied[top] == name && slices.Contains(p.profile.Preloadable, top) && !own[name] {
				found = append(found, name)
			}
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// ownModules holds every name by which one of the job's files might be imported. Such a module may do anything.
func ownModules(files []runtimes.File) map[string]bool {
	own := map[string]bool{}
	for _, file := range files {
		for part := range strings.SplitSeq(file.Path, "/") {
			name, _, _ := strings.Cut(part, ".")
			own[name] = true
		}
	}
	return own
}

// leadingImports lists the modules that Python source imports before its first statement that is not known to be harmless.
// If the source was cut, its last statement may be incomplete.
func leadingImports(source string, cut bool) (modules []string) {
	source = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(source, "\ufeff"))
	if !cut {
		source += "\n"
	}
	for {
		line, rest, ok := cutLogicalLine(source)
		if source = rest; !ok {
			return modules
		}
		indented := strings.HasPrefix(line, " ") || strings.HasPrefix(line, "\t")
		for statement := range strings.SplitSeq(line, ";") {
			switch words := strings.Fields(statement); {
			case len(words) == 0:
			case indented:
				return modules
			case words[0] == "import":
				for item := range strings.SplitSeq(strings.Join(words[1:], " "), ",") {
					module, _, _ := strings.Cut(strings.TrimSpace(item), " ")
					modules = append(modules, module)
				}
			case words[0] == "from" && len(words) > 2:
				modules = append(modules, words[1])
			case !harmless.MatchString(strings.Join(words, " ")):
				return modules
			}
		}
	}
}

// cutLogicalLine joins continued lines, drops comments and empties strings. It fails if the line does not end.
func cutLogicalLine(source string) (line, rest string, ok bool) {
	var text strings.Builder
	for i, depth := 0, 0; i < len(source); i++ {
		switch c := source[i]; {
		case c == '\n' && depth <= 0:
			return text.String(), source[i+1:], true
		case c == '#':
			for i+1 < len(source) && source[i+1] != '\n' {
				i++
			}
		case strings.HasPrefix(source[i:], "\\\n"):
			text.WriteByte(' ')
			i++
		case c == '"' || c == '\'':
			text.WriteString(`""`)
			i += stringLength(source[i:]) - 1
		case c == '(':
			depth++
			text.WriteByte(c)
		case c == ')':
			depth--
			text.WriteByte(c)
		default:
			text.WriteByte(c)
		}
	}
	return "", "", false
}

// stringLength measures the string literal that source begins with. One that is never closed takes all of it.
func stringLength(source string) int {
	quote := source[:1]
	if triple := strings.Repeat(quote, 3); strings.HasPrefix(source, triple) {
		quote = triple
	}
	for i := len(quote); i < len(source); i++ {
		if source[i] == '\\' {
			i++
		} else if strings.HasPrefix(source[i:], quote) {
			return i + len(quote)
		}
	}
	return len(source)
}
