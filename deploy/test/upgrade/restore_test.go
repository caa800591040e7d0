package upgrade_test

import (
	"bytes"
	"database/sql"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/pressly/goose/v3"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/migrations"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func frozen(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name))
	must.Succeed(t, err)
	return data
}

// restoreDatabase uses the release's own migrations, which migrations/released.sha256 keeps as they were.
func restoreDatabase(t *testing.T, release string, schema int64) (url string) {
	t.Helper()
	url = testenv.Postgres(t)
	db, err := sql.Open("pgx", url)
	must.Succeed(t, err)
	defer db.Close()
	provider, err := goose.NewProvider(goose.DialectPostgres, db, migrations.Files, goose.WithTableName("sandpit_migrations"))
	must.Succeed(t, err)
	_, err = provider.UpTo(t.Context(), schema)
	must.Succeed(t, err)
	_, err = db.ExecContext(t.Context(), string(frozen(t, release+"/rows.sql")))
	must.Succeed(t, err)
	return url
}

type frozenStream struct {
	Config    jetstream.StreamConfig     `json:"config"`
	Consumers []jetstream.ConsumerConfig `json:"consumers,omitempty"`
	Messages  []frozenMessage            `json:"messages"`
}

type frozenMessage struct {
	Seq     uint64      `json:"seq"`
	Subject string      `json:"subject"`
	Header  nats.Header `json:"header,omitempty"`
	Text    string      `json:"text,omitempty"`
	Base64  []byte      `json:"base64,omitempty"`
}

// restoreStreams uses a plain client, and gives each message the sequence that it had.
// Each further queue gets the same streams, empty.
func restoreStreams(t *testing.T, release string, further ...string) (url string) {
	t.Helper()
	var streams []frozenStream
	text := frozen(t, release+"/streams.json")
	must.Succeed(t, json.Unmarshal(text, &streams))
	for _, queue := range further {
		var copies []frozenStream
		must.Succeed(t, json.Unmarshal(bytes.ReplaceAll(text, []byte("default"), []byte(queue)), &copies))
		for _, stream := range copies {
			streams = append(streams, frozenStream{Config: stream.Config, Consumers: stream.Consumers})
		}
	}
	url = testenv.NATS(t)
	conn, err := nats.Connect(url, nats.Timeout(testenv.Patience))
	must.Succeed(t, err)
	defer conn.Close()
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(testenv.Patience))
	must.Succeed(t, err)
	for _, stream := range streams {
		if len(stream.Messages) > 0 {
			stream.Config.FirstSeq = stream.Messages[0].Seq
		}
		created, err := js.CreateStream(t.Context(), stream.Config)
		must.Succeed(t, err)
		for _, consumer := range stream.Consumers {
			_, err := created.CreateConsumer(t.Context(), consumer)
			must.Succeed(t, err)
		}
		for _, message := range stream.Messages {
			ack, err := js.PublishMsg(t.Context(), &nats.Msg{Subject: message.Subject, Header: message.Header, Data: append(message.Base64, message.Text...)})
			must.Succeed(t, err)
			if ack.Sequence != message.Seq {
				t.Fatalf("%s got sequence %d, and had %d", message.Subject, ack.Sequence, message.Seq)
			}
		}
	}
	return url
}
