package gateway_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/api"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

func TestAQueueIsMadeChangedAndRemovedOverHTTP(t *testing.T) {
	t.Parallel()
	operator := startGateway(t, gateway.Config{}).withToken(t, store.Token{Operator: true})
	tenant := operator.withToken(t, store.Token{Queues: []string{"acme"}})
	job := asJSON(t, shell("a", "true"))
	tenant.send(t, "POST /v1/jobs", job).problem(t, http.StatusNotFound, "queue")

	for body, field := range map[string]string{
		``: "queue", `{"queue":"a.b"}`: "queue", `{"queue":"acme","max_running":0}`: "max_running", `{"queue":"acme","weight":1.5}`: "weight",
		`{"queue":"acme","storage_mb":"5"}`: "storage_mb", `{"queue":"acme","cpu_s_per_day":-1}`: "cpu_s_per_day", `{"queue":"acme","max_runing":1}`: "",
		`{"queue":"acme","egress_allow":["a.example","https://b.example/"]}`: "egress_allow[1]", `{"queue":"acme","reserve_mb":null}`: "reserve_mb",
	} {
		operator.send(t, "POST /v1/queues", body).problem(t, http.StatusBadRequest, field)
	}
	operator.send(t, "POST /v1/queues", `{"queue":"acme","reserve_mb":1000000000}`).problem(t, http.StatusInsufficientStorage, "")
	operator.send(t, "PATCH /v1/queues/acme", `{"weight":2}`).problem(t, http.StatusNotFound, "queue")
	operator.send(t, "DELETE /v1/queues/acme", "").problem(t, http.StatusNotFound, "queue")

	const made = "\ufeff" + `{"queue":"acme","max_running":2,"storage_mb":5,"egress_allow":["a.example"]}` + "\r\n"
	contains(t, operator.send(t, "POST /v1/queues", made).want(t, http.StatusCreated).body, `"weight":null,"egress_allow":["a.example"],"max_running":2,`, `"workers":0`)
	operator.send(t, "POST /v1/queues", made).problem(t, http.StatusConflict, "")
	tenant.send(t, "POST /v1/jobs", job).want(t, http.StatusAccepted)
	changed := operator.send(t, "PATCH /v1/queues/acme", `{"weight":3,"storage_mb":null,"egress_allow":[],"reserve_mb":168}`).want(t, http.StatusOK).body
	contains(t, changed, `"weight":3,"egress_allow":[],"max_running":2,`, `"storage_mb":null,"reserve_mb":168,`)
	operator.send(t, "PATCH /v1/queues/acme", `{"weight":4,"reserve_mb":20}`).problem(t, http.StatusConflict, "")

	equal(t, "what the tenant reads", tenant.send(t, "GET /v1/queues/acme", "").body, changed)
	for _, line := range []string{"POST /v1/queues", "PATCH /v1/queues/acme", "DELETE /v1/queues/acme?confirm=true", "GET /v1/queues/default"} {
		tenant.send(t, line, `{}`).problem(t, http.StatusForbidden, "")
	}
	listed := func(client apiClient) string {
		var names []string
		for _, queue := range read[api.Queues](t, client.send(t, "GET /v1/queues", ""), http.StatusOK).Queues {
			names = append(names, queue.Queue)
		}
		return strings.Join(names, " ")
	}
	equal(t, "the tenant's list", listed(tenant), "acme")
	equal(t, "the operator's list", listed(operator), "acme default other")

	for _, query := range []string{"", "?confirm=false"} {
		holds := operator.send(t, "DELETE /v1/queues/acme"+query, "").problem(t, http.StatusConflict, "confirm").Holds
		equal(t, "holdings", *holds, admin.Holdings{WaitingJobs: 1, QueueRecords: store.QueueRecords{Tokens: 1}, StoredBytes: max(holds.StoredBytes, 1)})
	}
	equal(t, "removed", read[api.RemovedQueue](t, operator.send(t, "DELETE /v1/queues/acme?confirm=true", ""), http.StatusOK).Held.WaitingJobs, 1)
	equal(t, "what is left", listed(operator), "default other")

	schemas := read[description](t, operator.send(t, "GET /openapi.json", ""), http.StatusOK).Components.Schemas
	contains(t, asJSON(t, schemas["NewQueue"].Properties["max_running"]), "integer", "null")
	contains(t, asJSON(t, schemas["Change"].Properties["egress_allow"]), "array", "null")
	equal(t, "required of a new queue", strings.Join(schemas["NewQueue"].Required, ","), "queue")
}
