package plan

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// shellForArguments changes an argv that ends in `SHELL -c LINE`, so that words added to it reach the program.
func shellForArguments(argv []string) ([]string, error) {
	line, err := passArguments(argv[len(argv)-1])
	// The word after the line is $0, which is otherwise the shell's name.
	return slices.Concat(argv[:len(argv)-1], []string{line, argv[len(argv)-3]}), err
}

// passArguments gives "$@" to the last command of a line, unless the line reads its arguments itself.
func passArguments(line string) (string, error) {
	if len(line) > maxScriptBytes {
		return "", fmt.Errorf("it is longer than %d KiB", maxScriptBytes>>10)
	}
	file, err := parseBash(line)
	if err != nil {
		return "", fmt.Errorf("it does not parse as bash: %.200q", err.Error())
	}
	if readsArguments(file) {
		return line, nil
	}
	if call := lastCall(file); call != nil {
		// The parser counts the CR of a CRLF as part of the last word.
		end := len(strings.TrimRight(line[:min(int(call.End().Offset()), len(line))], "\r"))
		changed := line[:end] + ` "$@"`
		if strings.TrimSpace(line[end:]) != "" {
			changed += line[end:]
		}
		// A backslash at the very end would join the new word to the one before.
		if file, err = parseBash(changed); err == nil && lastCall(file) != nil && len(lastCall(file).Args) == len(call.Args)+1 {
			return changed, nil
		}
	}
	return "", errors.New(`it neither uses $1 or "$@" nor ends in a simple command; write "$@" where they belong`)
}

func readsArguments(file *syntax.File) (reads bool) {
	syntax.Walk(file, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.FuncDecl:
			return false // A function has arguments of its own.
		case *syntax.ParamExp:
			reads = reads || node.Param != nil && strings.IndexAny(node.Param.Value, "123456789@*#") == 0
		case *syntax.WordIter:
			reads = reads || !node.InPos.IsValid() // `for x; do` goes through them.
		case *syntax.CallExpr:
			reads = reads || len(node.Args) == 3 && node.Args[0].Lit() == "getopts"
		}
		return !reads
	})
	return reads
}

// lastCall finds the simple command that a script ends in. It is nil for one that would run added words as code.
func lastCall(file *syntax.File) *syntax.CallExpr {
	if len(file.Stmts) == 0 {
		return nil
	}
	for stmt := file.Stmts[len(file.Stmts)-1]; stmt != nil; {
		switch command := stmt.Cmd.(type) {
		case *syntax.BinaryCmd:
			stmt = command.Y
		case *syntax.TimeClause:
			stmt = command.Stmt
		case *syntax.CallExpr:
			if len(command.Args) == 0 || command.Args[0].Lit() == "eval" {
				return nil
			}
			return command
		default:
			return nil
		}
	}
	return nil
}
