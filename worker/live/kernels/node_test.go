package kernels_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker/live/kernels"
)

func TestNode(t *testing.T) {
	t.Parallel()
	node := start(t, runtimes.Docker, "node")

	t.Run("keeps declarations", func(t *testing.T) {
		for _, cell := range [][2]string{
			{"const a = 1, {b, c: [d = 3], ...e} = {b: 2, c: []}\nlet f\nconsole.log(a)\n;[b, d, e, f]", "1\n[ 2, 3, {}, undefined ]"},
			{"let a = await Promise.resolve(5); a + b // five and two", "7"},
			{"twice(); function one() { return 1 }\nfunction twice() { return 2 * one() }\nclass K { static n = 4 }", ""},
			{"function one() { return 10 }; twice() + K.n", "24"},
			{"for (var i = 0; i < 3; i++) { let inner }\nfor (var key in {k: 1});", ""},
			{"[i, key, typeof inner]", "[ 3, 'k', 'undefined' ]"},
			{"{a, text: `${await 1}`}", "{ a: 5, text: '1' }"},
			{"const crypto = require('crypto'); typeof crypto.createHash", "'function'"},
			{"import fs, {writeFileSync as write} from 'node:fs'\nimport * as os from 'os'\nwrite('m.mjs', 'export const m = 1'); write('c.js', 'exports.c = 2')", ""},
			{"import {m} from './m.mjs'; import {c} from './c'; export const sum = m + c; [sum, os.EOL, (await import('path')).sep]", `[ 3, '\n', '/' ]`},
			{"(async () => { await 1; console.log('waited') })()", "waited\n"},
			{"require('child_process').execSync('echo child', {stdio: 'inherit'}); undefined", "child\n"},
		} {
			node.want(t, cell[0], cell[1])
		}
		shows(t, node.run(t, "display({'image/png': Buffer.from('abc')}, {raw: true})"), "image/png", "YWJj")
	})

	t.Run("reports errors", func(t *testing.T) {
		got := node.in("errors").ends(t, "\nfunction fail() {\n  throw new RangeError('far') }\nfail()", 1, "", "RangeError: far\n    at fail (<cell 1>:3:9)\n    at <cell 1>:4:")
		if got.Cell.ErrorName != "RangeError" || got.Cell.ErrorValue != "far" || got.Cell.TracebackBytes != len(got.Stderr.Data) || strings.Count(string(got.Stderr.Data), " at ") != 2 {
			t.Errorf("got %+v and %q", got.Cell, got.Stderr.Data)
		}
		node.ends(t, "let = = 1", 1, "", "SyntaxError")
		node.ends(t, "throw 'text'", 1, "", "Uncaught 'text'")
		node.ends(t, "import 'absent'", 1, "", "Cannot find package 'absent'")
		node.ends(t, "process.exit(3); console.log('never')", 3, "", "")
		node.ends(t, "await new Promise(done => setTimeout(() => { setTimeout(done); throw new Error('late') }))", 0, "", "Error: late")
	})

	t.Run("takes settings for one cell", func(t *testing.T) {
		lent := node.with(kernels.Cell{Stdin: []byte("in"), Env: []string{"BASE=lent"}, Dir: "/tmp"})
		lent.want(t, "for await (const data of process.stdin) console.log(`${data}`)\nprocess.env.BASE", "in\n'lent'")
		node.want(t, "process.cwd() + process.env.BASE + fs.readFileSync(0)", "'/tmpbase'")
		node.with(kernels.Cell{Dir: "/absent"}).refuses(t, "cwd")
	})

	t.Run("is interrupted", func(t *testing.T) {
		node.timesOut(t, "for (;;);")
		for _, endless := range []string{
			"await 1; console.log(); for (;;);",
			"console.log(); for (;;) await null",
			"for (;;) console.log(1)",
			"await new Promise(() => setTimeout(() => { console.log(); for (;;); }))",
			"require('child_process').execSync('echo; sleep 1003', {stdio: 'inherit'})",
			"await new Promise((go) => { globalThis.go = go; console.log() }); a = 0",
		} {
			node.cancels(t, endless)
			node.want(t, "await new Promise((done) => setTimeout(done)); console.log(a)", "5\n")
		}
		node.want(t, "go(); await new Promise(setImmediate); a", "5")
	})

	t.Run("reseeds", func(t *testing.T) { node.forks(t, "Math.random = () => 0.5", "Math.random()") })

	t.Run("takes TypeScript", func(t *testing.T) {
		typed := node.with(kernels.Cell{Language: "typescript"})
		typed.want(t, "import {writeFileSync, Stats} from 'fs'\ninterface P { x: number }\nenum E { A = 2 }\nconst p: P = {x: 'unchecked'}", "")
		typed.want(t, "writeFileSync('u.ts', 'export const u: number = 3'); import {u} from './u'; [p.x as string, E.A, await u]", "[ 'unchecked', 2, 3 ]")
		typed.ends(t, "let x: = 1", 1, "", "SyntaxError")
	})
}
