package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/plan"
	"github.com/sandpit-run/sandpit/worker/secrets"
)

// grantSecrets looks up the secrets that a planned job names.
func (a *admitter) grantSecrets(ctx context.Context, admitted *admitted) error {
	job := admitted.Job
	if len(job.Secrets) == 0 {
		return nil
	}
	grant, err := a.vault.Grant(ctx, job.Queue, job.Secrets)
	if errors.Is(err, secrets.ErrWrongKey) && !admitted.resumes {
		return &jobs.InvalidError{Field: "secrets", Problem: "the worker's " + err.Error()}
	} else if err != nil {
		return err
	}
	// A sandbox must not be lost because a secret was removed or moved while it was paused. The proxy checks each request anyway.
	if admitted.request.Secrets = grant; admitted.resumes {
		return nil
	}
	if err := grant.Check(); err != nil {
		return err
	}
	beyond := func(allow []string) []string {
		return slices.DeleteFunc(grant.Hosts(), func(host string) bool { return egress.Covers(allow, host) })
	}
	hosts := beyond(admitted.request.OperatorAllow)
	if len(hosts) == 0 {
		return nil
	}
	refusal := &jobs.InvalidError{Field: "secrets", Problem: fmt.Sprintf(
		"their host %q is not among those that the operator allows for the queue %s (SANDPIT_EGRESS_ALLOW, or sandpit queue set)", hosts[0], job.Queue)}
	return cmp.Or(a.fleet.checkElsewhere(ctx, job.Queue, func(offer plan.Offer) bool {
		return offer.Secrets && len(beyond(offer.Egress[job.Queue])) == 0
	}), error(refusal))
}
