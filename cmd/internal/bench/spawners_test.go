package bench

import (
	"io"
	"os"
	"os/exec"
	"slices"
	"testing"
)

func TestAForkServerIsToldFromACellsPython(t *testing.T) {
	const python = `python3 -c 'import os; os.write(1, b"\n"); os.close(1); os.read(3, 1)'`
	spawner := exec.Command("sh", "-c", `exec 3<&0; `+python+` & unshare --user `+python+` & exec >&-; wait`)
	spawner.Env = []string{"PATH=" + systemPath}
	input, _ := spawner.StdinPipe()
	output, _ := spawner.StdoutPipe()
	spawner.Stderr = os.Stderr
	if err := spawner.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = input.Close(), spawner.Wait() }()
	if said, err := io.ReadAll(output); string(said) != "\n\n" {
		t.Fatalf("a Python did not start: %q, %v", said, err)
	}
	var found spawnerProcesses
	found.add(spawner.Process.Pid, childrenByParent())
	if !slices.Equal(found.spawners, []int{spawner.Process.Pid}) || len(found.forkServers) != 1 || len(found.all) != 3 {
		t.Fatalf("%+v", found)
	}
}
