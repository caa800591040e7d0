package api

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

// These are the bodies of requests and replies about queues.
type (
	NewQueue struct {
		Queue string `json:"queue" doc:"Its name: 1 to 64 of A-Z a-z 0-9 _ -."`
		admin.Change
	}
	Queues struct {
		Queues []admin.Queue `json:"queues"`
	}
	RemovedQueue struct {
		Queue string         `json:"queue"`
		Held  admin.Holdings `json:"held"`
	}
)

// A removal may have a long history to delete. One that runs out of time can be repeated.
const changeTimeout, removalTimeout = 2 * time.Minute, time.Hour

type queueAdmin struct{ *admin.Admin }

// QueueRoutes lists the operations on queues. Only an operator changes one.
func QueueRoutes(queues *admin.Admin) []web.Route {
	q := queueAdmin{queues}
	confirm := web.Parameter{Name: "confirm", Type: false, Doc: "Unless it is true, nothing is removed, and the reply is a 409 that says what the queue holds."}
	return []web.Route{{
		Pattern: "POST /v1/queues", Name: "createQueue", Summary: "Create a queue", Handle: q.create, Audience: web.Operators,
		Body: NewQueue{}, Replies: map[int]any{201: admin.Queue{}},
	}, {
		Pattern: "GET /v1/queues", Name: "listQueues", Summary: "List the queues that the token reaches, with their quotas and use", Handle: q.list,
		Replies: map[int]any{200: Queues{}},
	}, {
		Pattern: "GET /v1/queues/{queue}", Name: "getQueue", Summary: "Get a queue's quotas and use", Handle: q.get,
		Replies: map[int]any{200: admin.Queue{}},
	}, {
		Pattern: "PATCH /v1/queues/{queue}", Name: "setQueue", Summary: "Change the settings that are given; null clears one", Handle: q.set, Audience: web.Operators,
		Body: admin.Change{}, Replies: map[int]any{200: admin.Queue{}},
	}, {
		Pattern: "DELETE /v1/queues/{queue}", Name: "removeQueue", Summary: "Remove a queue, with all that it holds", Handle: q.remove, Audience: web.Operators,
		Query: []web.Parameter{confirm}, Replies: map[int]any{200: RemovedQueue{}, 409: web.Problem{}},
	}}
}

func (q queueAdmin) create(c *web.Call) error {
	request, err := readSmall[NewQueue](c)
	if err != nil {
		return err
	}
	return replyChanged(c, http.StatusCreated, q.Create, request.Queue, request.Change)
}

func (q queueAdmin) set(c *web.Call) error {
	change, err := readSmall[admin.Change](c)
	if err != nil {
		return err
	}
	return replyChanged(c, http.StatusOK, q.Set, c.Request.PathValue("queue"), change)
}

func replyChanged(c *web.Call, status int, apply func(context.Context, string, admin.Change) (admin.Queue, error), name string, change admin.Change) error {
	ctx, cancel := lasting(c, changeTimeout)
	defer cancel()
	queue, err := apply(ctx, name, change)
	if err != nil {
		return err
	}
	return c.Reply(status, queue)
}

func (q queueAdmin) list(c *web.Call) error {
	ctx, cancel := brief(c)
	defer cancel()
	listed, err := q.List(ctx, func(queue string) bool {
		_, refusal := c.Caller.Queue(queue)
		return refusal == nil
	})
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, Queues{listed})
}

func (q queueAdmin) get(c *web.Call) error {
	name, err := c.Caller.Queue(c.Request.PathValue("queue"))
	if err != nil {
		return err
	}
	ctx, cancel := brief(c)
	defer cancel()
	queue, err := q.Get(ctx, name)
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, queue)
}

func (q queueAdmin) remove(c *web.Call) (err error) {
	confirmed := parameter(c, "confirm", "true or false", strconv.ParseBool, &err)
	if err != nil {
		return err
	}
	ctx, cancel := lasting(c, removalTimeout)
	defer cancel()
	name := c.Request.PathValue("queue")
	held, err := q.Remove(ctx, name, func(held admin.Holdings) error {
		if confirmed {
			return nil
		}
		problem := web.Refuse(http.StatusConflict, "confirm", "must be true to remove the queue %s for good, with what it holds (%s)", name, held)
		problem.Holds = &held
		return problem
	})
	if err != nil {
		return err
	}
	return c.Reply(http.StatusOK, RemovedQueue{name, held})
}
