package queue_test

import (
	"bytes"
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
)

// releasedAPI lists what jobs and jobs/queue exported at commit 14233cb.
const releasedAPI = "testdata/api-14233cb.txt"

var listAPI = flag.String("list-api", "", "rewrite "+releasedAPI+" from the checkout in this folder")

// New names may be added, but each released one must keep its type, value and struct tag.
func TestThePublicPackagesKeepTheirReleasedAPI(t *testing.T) {
	public := []string{"./jobs", "./jobs/queue"}
	if *listAPI != "" {
		must.Succeed(t, os.WriteFile(releasedAPI, []byte(strings.Join(apiOf(t, *listAPI, public...), "")), 0o644))
	}
	listing, err := os.ReadFile(releasedAPI)
	must.Succeed(t, err)
	if len(listing) == 0 {
		t.Fatal(releasedAPI, "is empty")
	}
	for _, line := range missing(slices.Collect(strings.Lines(string(listing))), apiOf(t, "../..", public...)) {
		t.Errorf("this is gone or has changed: %s", line)
	}
}

func TestTheAPICheckFindsEachKindOfBreak(t *testing.T) {
	const released = "package p; const C = 1; var V error; func F(a int) {}; " +
		"type T struct{ A int `json:\"a\"` }; func (T) M() {}; type I interface{ M() }"
	apiOfSource := func(source string) []string {
		dir := t.TempDir()
		must.Succeed(t, os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module p\n"), 0o600))
		must.Succeed(t, os.WriteFile(filepath.Join(dir, "p.go"), []byte(source), 0o600))
		return apiOf(t, dir, ".")
	}
	before := apiOfSource(released)
	for _, change := range []struct{ name, old, new, want string }{
		{"a renamed parameter is no break", "a int", "b int", ""},
		{"a new field is no break", "struct{", "struct{ B int;", ""},
		{"a removed name", "var V", "var v", "var p.V error\n"},
		{"another value", "C = 1", "C = 2", "const p.C untyped int = 1\n"},
		{"another signature", "a int", "a ...int", "func p.F(int)\n"},
		{"another JSON name", `"a"`, `"b"`, "field p.T.A int `json:\"a\"`\n"},
		{"a pointer receiver", "(T)", "(*T)", "method (p.T).M()\n"},
		{"a struct that == no longer takes", "struct{", "struct{ b []int;", "comparable p.T\n"},
		{"a wider interface", "{ M() }", "{ M(); N() }", "type p.I interface{M()}\n"},
	} {
		t.Run(change.name, func(t *testing.T) {
			after := apiOfSource(strings.Replace(released, change.old, change.new, 1))
			if got := strings.Join(missing(before, after), ""); got != change.want {
				t.Errorf("got %q, want %q", got, change.want)
			}
		})
	}
}

func missing(before, after []string) []string {
	return slices.DeleteFunc(slices.Clone(before), func(line string) bool { return slices.Contains(after, line) })
}

// apiOf gives a line for each fact about the packages that a program which imports them can depend on.
// It is text, as the compiler's own export data cannot be read by later versions of Go.
func apiOf(t *testing.T, dir string, patterns ...string) (lines []string) {
	t.Helper()
	var problems bytes.Buffer
	list := exec.Command("go", append([]string{"list", "-trimpath", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, patterns...)...)
	list.Dir, list.Env, list.Stderr = dir, append(os.Environ(), "CGO_ENABLED=0"), &problems
	compiled, err := list.Output()
	if err != nil {
		t.Fatalf("go list: %v: %s", err, &problems)
	}
	for line := range strings.Lines(string(compiled)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(file) }).Import(path)
		must.Succeed(t, err)
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				lines = append(lines, describe(pkg.Name()+"."+name, pkg.Scope().Lookup(name))...)
			}
		}
	}
	return lines
}

func describe(name string, object types.Object) (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format+"\n", args...)) }
	switch object := object.(type) {
	case *types.Const:
		add("const %s %s = %s", name, typeName(object.Type()), object.Val().ExactString())
	case *types.Var:
		add("var %s %s", name, typeName(object.Type()))
	case *types.Func:
		add("func %s%s", name, signature(object))
	case *types.TypeName:
		if fields, ok := object.Type().Underlying().(*types.Struct); ok {
			add("type %s struct", name)
			for i := range fields.NumFields() {
				if field := fields.Field(i); field.Exported() {
					kind := map[bool]string{false: "field", true: "embedded"}[field.Embedded()]
					add("%s %s.%s %s `%s`", kind, name, field.Name(), typeName(field.Type()), fields.Tag(i))
				}
			}
		} else {
			add("type %s %s", name, typeName(object.Type().Underlying()))
		}
		if types.Comparable(object.Type()) {
			add("comparable %s", name)
		}
		for _, receiver := range []types.Type{object.Type(), types.NewPointer(object.Type())} {
			for selection := range types.NewMethodSet(receiver).Methods() {
				if method := selection.Obj().(*types.Func); method.Exported() {
					add("method (%s).%s%s", typeName(receiver), method.Name(), signature(method))
				}
			}
		}
	}
	return lines
}

func typeName(typ types.Type) string { return types.TypeString(typ, (*types.Package).Name) }

// signature leaves out the names of parameters and results, on which no caller depends.
func signature(function *types.Func) string {
	unnamed := func(tuple *types.Tuple) *types.Tuple {
		var variables []*types.Var
		for variable := range tuple.Variables() {
			variables = append(variables, types.NewParam(token.NoPos, nil, "", variable.Type()))
		}
		return types.NewTuple(variables...)
	}
	named := function.Signature()
	plain := types.NewSignatureType(nil, nil, nil, unnamed(named.Params()), unnamed(named.Results()), named.Variadic())
	return strings.TrimPrefix(typeName(plain), "func")
}
