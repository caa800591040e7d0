package bench

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

// printers print the numbers from 0 to below %d, one on a line. Those that write each line by itself print fewer.
var printers = []struct {
	language, code, build, run string
	lines                      int
}{
	{"python", "for i in range(%d): print(i)", "true", "python3 main.py", 1_000_000},
	{"c", "#include <stdio.h>\nint main(void) { for (int i = 0; i < %d; i++) printf(\"%%d\\n\", i); }", "gcc -O2 main.c", "./a.out", 2_000_000},
	{"cpp", "#include <iostream>\nint main() { for (int i = 0; i < %d; i++) std::cout << i << '\\n'; }", "g++ -O2 main.cpp", "./a.out", 2_000_000},
	{"bash", "for ((i = 0; i < %d; i++)); do echo $i; done", "true", "bash main.sh", 50_000},
	{"node", "for (let i = 0; i < %d; i++) console.log(i)", "true", "node main.js", 50_000},
	{"go", "package main\nimport \"fmt\"\nfunc main() { for i := range %d { fmt.Println(i) } }", "go build main.go", "./main", 100_000},
	{"rust", "fn main() { for i in 0..%d { println!(\"{i}\"); } }", "rustc -O main.rs", "./main", 100_000},
}

// timePrinting runs a program by turns into a file, with the language's own buffering, and into the
// job's stdout. It reports the seconds of each on stderr.
const timePrinting = `TIMEFORMAT=%%3R
for round in $(seq %d); do
	time (unset PYTHONUNBUFFERED LD_PRELOAD; %[2]s >/tmp/lines)
	time (%[2]s)
done`

// printingCost compares printing with writing the same lines to a file in the same sandbox.
func printingCost(ctx context.Context, s *stack) error {
	if _, err := s.service(ctx, "worker"); err != nil {
		return err
	}
	rounds := min(s.count(5), 5)
	for _, printer := range printers {
		var lines []byte
		for i := range s.count(printer.lines) {
			lines = fmt.Appendln(lines, i)
		}
		result, err := s.succeed(ctx, jobs.Job{
			Language: printer.language, Code: fmt.Sprintf(printer.code, s.count(printer.lines)),
			Steps: []jobs.Step{
				{Command: jobs.Command{Shell: printer.build}},
				{Command: jobs.Command{Shell: fmt.Sprintf(timePrinting, rounds, printer.run)}},
			},
			// With half a CPU, throttling would round short times up.
			Limits: jobs.Limits{TimeoutS: 600, CPUs: 1},
		})
		if err != nil {
			return fmt.Errorf("%s: %w", printer.language, err)
		}
		if got, want := len(result.Stdout)+int(result.StdoutDropped), rounds*len(lines); got != want {
			return fmt.Errorf("%s printed %d bytes, not %d", printer.language, got, want)
		}
		var times [2]sample
		for i, word := range strings.Fields(result.Stderr) {
			seconds, err := strconv.ParseFloat(word, 64)
			if err != nil {
				return fmt.Errorf("%s: %w", printer.language, err)
			}
			times[i%2] = append(times[i%2], 1000*seconds)
		}
		s.record(printer.language+": to a file", times[0].median(), "ms")
		s.record(printer.language+": printed / to a file", times[1].median()/times[0].median(), "x", atMost(1.5))
	}
	return nil
}
