package plan_test

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func lastImports(t *testing.T, job jobs.Job) string {
	t.Helper()
	job.Language = "python"
	made := mustMake(t, job, offer())
	return strings.Join(made.Spec(made.Steps[len(made.Steps)-1], 0).Imports, " ")
}

func TestOnlyLeadingImportsArePreloaded(t *testing.T) {
	const numpy, both = "numpy", "numpy pandas"
	for _, test := range []struct{ source, want string }{
		{"import numpy", numpy},
		{"import os, numpy as np # it's fast\nprint(1)", numpy},
		{"from numpy.linalg import det", numpy},
		{"import pandas as pd", both},
		{"import pandas\nimport numpy\nimport numpy.fft", both},
		{"\ufeffimport os\r\n\r\nimport numpy\r\n", numpy},
		{"#!/usr/bin/python3\n  # note\nr'''It's \\''' a\ndoc.'''\nimport numpy", numpy},
		{"from math import (\n  pi, # )\n  e,\n)\nimport os, \\\n  numpy", numpy},
		{"import sys; sys.setrecursionlimit(10 ** 6)\ninput = sys.stdin.buffer.readline\nMOD = 10**9 + 7\nimport numpy", numpy},
		{"import numpy, os\nos.environ['A'] = '1'\nimport pandas", numpy},
		{"import numpy\n" + strings.Repeat("#\n", 40000), numpy},

		{"print(1)", ""},
		{"import numpyro, os as numpy\nfrom os import numpy", ""},
		{"# import numpy", ""},
		{"'''\nimport numpy\n'''", ""},
		{"'''\nimport numpy\n", ""},
		{"'a; import numpy'", ""},
		{"f'{print(1)}'\nimport numpy", ""},
		{"if False:\n  import numpy", ""},
		{"if False: pass; import numpy", ""},
		{" import numpy", ""},
		{"import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport numpy", ""},
		{"import os; os.putenv('A', '1'); import numpy", ""},
		{"# a\rprint(1)\nimport numpy", ""},
		{"import sys\nsys.path.insert(0, 'lib')\nimport numpy", ""},
		{"import sys\nbefore = len(sys.modules)\nimport numpy", ""},
		{"import sys\nsys.setrecursionlimit(setup())\nimport numpy", ""},
		{"import warnings\nwarnings.simplefilter('error')\nimport numpy", ""},
		{"from . import a\nimport numpy", ""},
		{strings.Repeat("#\n", 40000) + "import numpy", ""},
		{strings.Repeat("\n", 64<<10-len("import numpy")) + "import numpyro", ""},
	} {
		for _, job := range []jobs.Job{{Code: test.source}, {Files: []jobs.File{{Path: "main.py", Content: test.source}}}} {
			if got := lastImports(t, job); got != test.want {
				t.Errorf("%.90q: got %q, want %q", test.source, got, test.want)
			}
		}
	}
}

func TestNothingIsPreloadedWhereOtherCodeComesFirst(t *testing.T) {
	const code = "import setup\nimport numpy"
	run := jobs.Command{Argv: []string{"python3", "main.py"}}
	if got := lastImports(t, jobs.Job{Code: code, Command: run}); got != "numpy" {
		t.Errorf("the profile's own command: got %q", got)
	}
	for name, job := range map[string]jobs.Job{
		"own module":      {Files: []jobs.File{{Path: "setup.py", Content: "pass"}}},
		"own package":     {Files: []jobs.File{{Path: "setup/__init__.py", Content: "pass"}}},
		"kept workspace":  {From: "earlier"},
		"another command": {Command: jobs.Command{Argv: []string{"python3", "other.py"}}},
		"a later step":    {Steps: []jobs.Step{{Command: jobs.Command{Shell: "true"}}, {Command: run}}},
		"build only":      {BuildOnly: true},
	} {
		job.Code = code
		if got := lastImports(t, job); got != "" {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestASpecNamesItsJobsQueue(t *testing.T) {
	for queue, want := range map[string]string{"": jobs.DefaultQueue, "evals": "evals"} {
		made := mustMake(t, jobs.Job{Language: "python", Code: "pass", Queue: queue}, offer())
		if got := made.Spec(made.Steps[0], 0).Queue; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
