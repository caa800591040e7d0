package e2e

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func TestAPlainNATSClientGetsAResultThatIsInPostgres(t *testing.T) {
	t.Parallel()
	dev := SharedDev(t)
	conn, err := nats.Connect(dev.Env["SANDPIT_NATS_URL"], nats.Timeout(testenv.Patience))
	must.Succeed(t, err)
	defer conn.Close()
	database, err := pgx.Connect(t.Context(), dev.Env["SANDPIT_DATABASE_URL"])
	must.Succeed(t, err)
	defer database.Close(context.Background())
	for body, want := range map[string]string{bashLine("echo 42"): "succeeded", "not JSON": "rejected"} {
		id := jobs.NewID()
		results, err := conn.SubscribeSync("sandpit.results.default." + id)
		must.Succeed(t, err)
		_, err = conn.Request("sandpit.jobs.default."+id, []byte(body), testenv.Patience)
		must.Succeed(t, err)
		published, err := results.NextMsg(testenv.Patience)
		must.Succeed(t, err)
		var recorded string
		must.Succeed(t, database.QueryRow(t.Context(), "SELECT status FROM job_history WHERE queue = 'default' AND id = $1", id).Scan(&recorded))
		asked, err := conn.Request("sandpit.get.default."+id, nil, testenv.Patience)
		must.Succeed(t, err)
		for _, message := range []*nats.Msg{published, asked} {
			var result map[string]any
			must.Succeed(t, json.Unmarshal(message.Data, &result))
			if result["status"] != want || recorded != want || (want == "succeeded") != (result["stdout"] == "42\n") {
				t.Errorf("%q: the row says %s, and the result is %s", body, recorded, message.Data)
			}
		}
	}
}

func TestHistoryIsFilteredAndAJobCanBeRunAgain(t *testing.T) {
	t.Parallel()
	shell, label := operator(t), "test="+jobs.NewID()
	submit := func(flags ...string) string {
		id := strings.TrimSpace(shell.Run(append([]string{"submit", "-l", "sh", "--label", label}, flags...)...).Want(0).Stdout)
		shell.Run("get", "--wait", id).Want(0)
		return id
	}
	passed := submit("-c", "echo $WORD", "-e", "WORD=hush", "--label", "a=\x1b]0;title\a\n\u202e")
	failed := submit("-c", "exit 1", "--queue", "other")
	for flags, want := range map[string][]string{
		"--language sh":           {failed, passed},
		"--limit 1":               {failed},
		"--status FAILED,timeout": {failed},
		"--queue default":         {passed},
		"--since 1d":              {failed, passed},
		"--until 2020-01-01":      nil,
		"--language python":       nil,
		"--token-name dev":        nil,
	} {
		var got []string
		for _, entry := range JSON[[]store.Entry](shell.Run(append([]string{"jobs", "--json", "--label", label}, strings.Fields(flags)...)...).Want(0)) {
			got = append(got, entry.ID)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s lists %v, want %v", flags, got, want)
		}
	}
	table := shell.Run("jobs", "--label", label).Want(0).Stdout
	if strings.Count(table, "\n") != 3 || !strings.Contains(table, `a=\x1b]0;title\a\n\u202e`) {
		t.Errorf("the table is\n%s", table)
	}

	again := resultOf(shell.Pipe(shell.Run("get", "--job", passed).Want(0).Stdout, "run", "--job", "-", "--json").Want(0))
	if again.ID == passed || again.Stdout != "hush\n" {
		t.Errorf("run again, it is %s with %q", again.ID, again.Stdout)
	}
	shell.Run("replay", passed).Want(0).Prints("hush\n")
	if replayed := resultOf(shell.Run("replay", "--json", failed).Want(1)); replayed.Queue != "other" || replayed.Labels["replay_of"] != failed {
		t.Errorf("the replay is in the queue %s, with the labels %v", replayed.Queue, replayed.Labels)
	}
	shell.Run("replay", "nobody").Want(125, "not found")
	if strings.Contains(SharedDev(t).Log()+table, "hush") {
		t.Error("the value of a variable is in the log or the table")
	}
	shell.Run("cancel", failed, "nobody").Want(1, `job "nobody": not found`).Prints(failed + " had finished already: failed\n")
	shell.Run("get", "--queue", "default", failed).Want(1, "not found")
}
