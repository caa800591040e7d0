// Command publisher runs one job with a plain NATS client, and none of Sandpit's code.
package main

import (
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
)

func main() {
	conn, err := nats.Connect(os.Getenv("SANDPIT_NATS_URL"))
	check(err)
	id := rand.Text()
	results, err := conn.SubscribeSync("sandpit.results.default." + id)
	check(err)
	ack, err := conn.Request("sandpit.jobs.default."+id, []byte(`{"language": "python", "code": "print(6 * 7)"}`), time.Minute)
	check(err)
	log.Printf("%s", ack.Data) // {"stream": ...}, or {"error": ...} if the queue is full
	result, err := results.NextMsg(5 * time.Minute)
	check(err)
	fmt.Printf("%s\n", result.Data) // {"status": "succeeded", "stdout": "42\n", ...}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
