package e2b

import (
	"context"
	"encoding/json"
	"net/http"
	"net/netip"
	"slices"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/egress"
	"github.com/sandpit-run/sandpit/worker/plan"
)

const allTraffic = "0.0.0.0/0"

// outbound is what a caller may say of a sandbox's way out.
type outbound struct {
	AllowOut    []string                   `json:"allowOut,omitempty"`
	DenyOut     []string                   `json:"denyOut,omitempty"`
	Rules       map[string]json.RawMessage `json:"rules,omitempty"`
	EgressProxy map[string]json.RawMessage `json:"egressProxy,omitempty"`
}

type networkConfig struct {
	outbound
	AllowPublicTraffic *bool  `json:"allowPublicTraffic,omitempty"`
	MaskRequestHost    string `json:"maskRequestHost,omitempty"`
}

// offers describes the queue's workers, of which there is at least one.
func (a *API) offers(ctx context.Context, queue string) ([]plan.Offer, error) {
	fleet, err := a.Submitter.Offers.Fleet(ctx, queue)
	if err == nil && len(fleet.Offers) == 0 {
		err = refuse(http.StatusServiceUnavailable, "no worker serves the queue %s", queue)
	}
	return fleet.Offers, err
}

// network starts from the hosts that all of the queue's workers permit, which stand for E2B's internet.
func (a *API) network(ctx context.Context, queue string, wanted outbound, internet *bool) (*jobs.Network, error) {
	offers, err := a.offers(ctx, queue)
	if err != nil {
		return nil, err
	}
	permitted := []string{}
	for _, entry := range offers[0].Egress[queue] {
		if !slices.ContainsFunc(offers, func(offer plan.Offer) bool { return !egress.Covers(offer.Egress[queue], entry) }) {
			permitted = append(permitted, entry)
		}
	}
	allow, err := wanted.narrow(permitted, internet == nil || *internet)
	return &jobs.Network{Allow: allow}, err
}

// narrow follows E2B's rule that allowOut beats denyOut.
func (o outbound) narrow(permitted []string, internet bool) ([]string, error) {
	switch {
	case len(o.Rules) > 0:
		return nil, invalid("network.rules is not supported: Sandpit's proxy changes no request for E2B's API")
	case len(o.EgressProxy) > 0:
		return nil, invalid("network.egressProxy is not supported: the operator chooses the way out")
	case slices.Contains(o.AllowOut, allTraffic):
		return permitted, nil
	}
	named := []string{}
	for _, entry := range o.AllowOut {
		if prefix, err := netip.ParsePrefix(entry); err == nil {
			if !prefix.IsSingleIP() {
				return nil, invalid("network.allowOut: the range %s is not supported; list names or single addresses", prefix)
			}
			entry = prefix.Addr().String()
		}
		if err := egress.CheckEntry(entry); err != nil {
			return nil, invalid("network.allowOut: %v", err)
		}
		if !egress.Covers(permitted, entry) {
			return nil, invalid("network.allowOut: %.200q is not among the hosts that the operator allows this queue (SANDPIT_EGRESS_ALLOW)", entry)
		}
		named = append(named, entry)
	}
	switch {
	case !internet || slices.Contains(o.DenyOut, allTraffic):
		return named, nil
	case len(o.DenyOut) > 0 && len(permitted) > 0:
		return nil, invalid("network.denyOut can only be %s, as Sandpit allows hosts by name; list those that are wanted in allowOut", allTraffic)
	}
	return permitted, nil
}

// describeNetwork gives the rules that hold, which may be narrower than those that were asked for.
func describeNetwork(state jobs.SandboxState) networkConfig {
	config := networkConfig{AllowPublicTraffic: new(state.Labels[labelPublic] == yes), MaskRequestHost: state.Labels[labelMaskHost]}
	if config.DenyOut = []string{allTraffic}; state.Network != nil {
		config.AllowOut = state.Network.Allow
	}
	return config
}

// updateNetwork can only confirm the rules that hold already.
func (a *API) updateNetwork(c call) error {
	var request struct {
		outbound
		Internet *bool `json:"allow_internet_access"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	state, err := a.findRunning(c)
	if err != nil {
		return err
	}
	wanted, err := a.network(c.Context(), c.queue, request.outbound, request.Internet)
	if err == nil && !slices.Equal(wanted.Allow, describeNetwork(state).AllowOut) {
		err = invalid("a sandbox's network cannot be changed; take a snapshot, and create one from that with the new rules")
	}
	return c.done(err)
}
