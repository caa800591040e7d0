package main

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

func TestTheJobThatACommandLineMakes(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, content := range map[string]string{
		"script": "#!/usr/bin/env python3\n", "mac.sh": "#!/bin/sh\rls\r", "a.txt": "a", "job.json": `{"code":"1","limits":{"cpus":2,"pids":9},"labels":{"a":"1"}}`,
		"own.json": `{"language":"py","code":"1","stdin":"own"}`, "py/main.py": "1\r\n", "py/lib/b.py": "2", "c/solve.c": "3", "c/a.h": "4",
		"in.json": `{"language":"c","command":"ls","template":"t","user":"1"}`, "repo/.git/HEAD": "5",
	} {
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	const files = `"files":[{"path":"lib/b.py","content":"2"},{"path":"main.py","content":"1\r\n"}]`
	for line, want := range map[string]string{
		"script":                      `{"language":"python","code":"#!/usr/bin/env python3\n","stdin":"piped"}`,
		"-n -c 1 a.txt -f in/b=a.txt": `{"language":"python","code":"1","files":[{"path":"a.txt","content":"a"},{"path":"in/b","content":"a"}]}`,
		"-n mac.sh":                   `{"language":"bash","code":"#!/bin/sh\nls\n"}`,
		"-l bash -":                   `{"language":"bash","code":"piped"}`,
		"-n --command ls":             `{"language":"bash","command":"ls"}`,
		"-n py":                       `{"language":"python",` + files + `}`,
		"-n py/lib --command pytest":  `{"language":"python","command":"pytest","files":[{"path":"b.py","content":"2"}]}`,
		"-n -p py py/main.py":         `{"language":"python",` + strings.Replace(files, `\r`, "", 1) + `}`,
		"-n -p py lib/b.py":           `{"language":"python","command":["python3","./lib/b.py"],` + files + `}`,
		"-n -p c solve.c":             `{"language":"c","code":"3","files":[{"path":"a.h","content":"4"}]}`,
		"-n -p py lib/b.py --template t:2 --user root --writable-root": `{"language":"python","command":["python3","/workspace/lib/b.py"],` +
			`"template":"t:2","user":"root","writable_root":true,` + files + `}`,
		"-n in.json --image a --cwd /b": `{"language":"c","command":"ls","image":"a","cwd":"/b","user":"1"}`,
		"-n --git repo --command ls":    `{"language":"bash","command":"ls","files":[{"path":".git/HEAD","content":"5"}]}`,
		"own.json":                      `{"language":"py","code":"1","stdin":"own"}`,
		"job.json -l node --pids 5 --cpu-s 1.5 --build-timeout 1m --label b=2,3 --allow a.example,b.example": `{"language":"node","code":"1","stdin":"piped",` +
			`"limits":{"cpus":2,"pids":5,"cpu_s":1.5},"build_limits":{"timeout_s":60},"network":{"allow":["a.example","b.example"]},"labels":{"a":"1","b":"2,3"}}`,
	} {
		var parsed commandLine
		if _, err := newParser(&parsed).Parse(strings.Fields("run " + line)); err != nil {
			t.Fatalf("%s: %v", line, err)
		}
		p := &app.Process{Console: terminal.Console{Stdin: strings.NewReader("piped"), Stderr: io.Discard}}
		draft, err := parsed.Run.read(t.Context(), p)
		if err != nil {
			t.Fatalf("%s: %v", line, err)
		}
		submission, err := draft.Submission(t.Context())
		draft.Close()
		if got, _ := json.Marshal(submission.Job); string(got) != want || err != nil {
			t.Errorf("%s:\ngot  %s, %v\nwant %s", line, got, err, want)
		}
	}
}
