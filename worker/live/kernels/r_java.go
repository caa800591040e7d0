package kernels

import (
	_ "embed" // For the drivers.
	"fmt"
	"strings"
)

var (
	//go:embed drivers/notebook.R
	rDriver string
	//go:embed drivers/Notebook.java
	javaDriver string
)

// rLanguage takes its requests on another descriptor, as R cannot keep its stdin from a cell or from the programs that one starts.
func rLanguage() language {
	const load = `local({requests <- file("/dev/fd/3", "r", raw = TRUE); eval(parse(text = readLines(requests, %d)))}, new.env(parent = baseenv()))`
	return language{
		command: []string{"sh", "-c", `exec Rscript -e "$0" "$1" 3<&0 </dev/null`, fmt.Sprintf(load, strings.Count(rDriver, "\n"))},
		driver:  rDriver, hello: wordsHello, run: wordsRun, noStdin: true,
	}
}

// javaLanguage goes by way of a file, which is all that java takes source from. The driver removes it.
func javaLanguage() language {
	const load = `read -r -N %d driver; file=/dev/shm/Notebook$$.java; printf %%s "$driver" >"$file" && exec java -XX:TieredStopAtLevel=1 "$file" "$file" "$1"`
	return language{command: []string{"bash", "-c", fmt.Sprintf(load, len(javaDriver)), "java"}, driver: javaDriver, hello: wordsHello, run: wordsRun}
}

func wordsHello(id string) string { return "hello " + id + "\n" }

// wordsRun is for languages that come with no reader of JSON. Each text is an x and then its bytes in hexadecimal.
func wordsRun(r request) string {
	line := fmt.Appendf(nil, "run %d x%x x%x x%x", r.Seed, r.Dir, r.Stdin, r.Code)
	for name, value := range r.Env {
		line = fmt.Appendf(line, " x%x x%x", name, value)
	}
	return string(line) + "\n"
}
