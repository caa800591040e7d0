package queue_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue"
)

func ExampleClient_CreateSandbox() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	client, err := queue.Connect(os.Getenv("SANDPIT_NATS_URL"))
	check(err)
	defer client.Close()
	sandbox, err := client.CreateSandbox(ctx, jobs.Sandbox{Language: "python"})
	check(err)
	defer func() { check(sandbox.End(ctx)) }()

	_, err = sandbox.Files().Write(ctx, "index.html", 0, strings.NewReader("hello"))
	check(err)
	_, err = sandbox.Start(ctx, jobs.Process{Command: jobs.Command{Shell: "python3 -m http.server 8000"}})
	check(err)
	result, err := sandbox.Run(ctx, jobs.Job{Code: "print(open('index.html').read())"})
	check(err)
	fmt.Print(result.Stdout)
}
