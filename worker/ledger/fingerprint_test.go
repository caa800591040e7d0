package ledger_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/worker/ledger"
)

func TestAFingerprintIsTheHashOfWhatEncodingJSONWrites(t *testing.T) {
	for _, repeats := range []int{1, 100_000} {
		job := jobs.Job{Queue: "q", ID: "a", Language: "bash", Command: jobs.Command{Shell: "cat <&0"}, Stdin: strings.Repeat("<\x00\u2028é", repeats)}
		text, err := json.Marshal(job)
		must.Succeed(t, err)
		made, err := broker.NewMessage(job)
		must.Succeed(t, err)
		invalid := append([]byte(`{"labels":{"k":"`+strings.Repeat("v", 1000)+`"},"unknown":1,`), text[1:]...)
		for _, c := range []struct {
			message broker.Message
			hashed  []byte
			label   int
		}{
			{made, append(text, '\n'), 0},
			{broker.Message{Queue: "q", ID: "a", Body: text}, append(text, '\n'), 0},
			{broker.Message{Queue: "q", ID: "a", Body: invalid}, invalid, 1000},
		} {
			got, err := (&ledger.Ledger{Broker: &broker.Broker{}}).Read(t.Context(), c.message)
			must.Succeed(t, err)
			if want := sha256.Sum256(c.hashed); !bytes.Equal(got.Fingerprint, want[:]) || len(got.Job.Labels["k"]) != c.label {
				t.Errorf("%.60s, %d times: got %x with labels %.20q, want %x", c.hashed, repeats, got.Fingerprint, got.Job.Labels, want)
			}
		}
	}
}
