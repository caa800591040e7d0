package docker

import (
	"testing"

	"github.com/sandpit-run/sandpit/runtimes"
)

func TestOnlyADefaultImagesOwnPythonRunsOutsideACell(t *testing.T) {
	data, wheels := []runtimes.Mount{{Target: "/data/sets"}}, []runtimes.Cache{{Name: "wheels"}}
	for name, test := range map[string]struct {
		custom bool
		spec   runtimes.Spec
		env    string
		want   bool
	}{
		"a default image":                 {want: true},
		"another image":                   {custom: true},
		"another image with a mount":      {custom: true, spec: runtimes.Spec{Mounts: data}},
		"a mount that Python cannot know": {spec: runtimes.Spec{Mounts: data}, want: true},
		"a mount on Python's path":        {spec: runtimes.Spec{Mounts: data}, env: "PYTHONPATH=/data"},
		"a mount among its libraries":     {spec: runtimes.Spec{Mounts: []runtimes.Mount{{Target: "/usr/local/lib"}}}},
		"a cache that Python cannot know": {spec: runtimes.Spec{Caches: wheels}, want: true},
		"a cache on Python's path":        {spec: runtimes.Spec{Caches: wheels}, env: "PYTHONPATH=/caches/wheels"},
	} {
		made := makings{image: imageInfo{isDefault: !test.custom}}
		made.guest.Spec = test.spec
		ahead := &runtimes.Ahead{Interpreter: "python", Argv: []string{"python3", "main.py"}, Env: []string{test.env}}
		if got := mayForkFromOutside(ahead, made); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
