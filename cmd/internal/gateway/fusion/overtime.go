package fusion

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/intake"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

var errOvertimeOver = web.Refuse(http.StatusGatewayTimeout, "", "the job did not end, though time was allowed for a busy host and for a second try")

// overtime is how much longer a job that has started is waited for: the starved time of one try, and all of a second.
func overtime(compile, run time.Duration) time.Duration {
	return 2*(runtimes.MostStarved(compile)+runtimes.MostStarved(run)) + compile + run
}

// awaitInOvertime waits for a job that has started, and has outlasted its caller's patience. That patience is for each read,
// so the reply begins now, with a space each second, which JSON allows. From here on a failure cannot have a status of its own.
func awaitInOvertime(c *web.Call, job *intake.Submitted, state jobs.Result, limit time.Duration) (jobs.Result, error) {
	c.Header().Set("Content-Type", "application/json")
	c.Header().Set("X-Accel-Buffering", "no")
	c.WriteHeader(http.StatusOK)
	var group sync.WaitGroup
	defer group.Wait()
	ctx, cancel := context.WithTimeoutCause(c.Context(), limit, errOvertimeOver)
	defer cancel()
	group.Go(func() {
		defer cancel()
		for ticks := time.Tick(time.Second); ctx.Err() == nil; {
			if _, err := io.WriteString(c, " "); err != nil || c.FlushError() != nil {
				return
			}
			select {
			case <-ctx.Done():
			case <-ticks:
			}
		}
	})
	if state.Status.Finished() {
		return c.Results.Load(ctx, job.Queue, job.ID)
	}
	return job.Result(ctx, c.Results.Load)
}

// failInOvertime ends a reply that has begun, and gives no verdict.
func (a API) failInOvertime(c *web.Call, err error) error {
	// The cause of a fault of ours can name servers, so it goes only to the log.
	response := RunCodeResponse{Status: "SandboxError", Message: "the gateway cannot give the job's result, and its log says why", Files: map[string][]byte{}}
	if problem := web.Explain(err); problem != nil {
		response.Message = problem.Detail
	} else if c.Context().Err() == nil {
		a.Log.Warn("cannot serve a request", "route", runCodePath, "error", err)
	}
	return response.writeWithFiles(c, nil)
}
