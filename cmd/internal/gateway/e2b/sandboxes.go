package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
	"github.com/sandpit-run/sandpit/jobs/queue/broker/sender"
)

const (
	// envdVersion is the oldest at which the SDKs use every feature that is served here.
	envdVersion = "0.6.4"

	// The first routes and those under /v2 have different default timeouts.
	shortLifeS, longLifeS = 15, 300

	stateRunning, statePaused = "running", "paused"
)

type newSandbox struct {
	TemplateID string            `json:"templateID"`
	Timeout    *float64          `json:"timeout"`
	Metadata   map[string]string `json:"metadata"`
	EnvVars    map[string]string `json:"envVars"`
	// Secure makes no difference, as every sandbox has an access token.
	Secure          bool          `json:"secure"`
	Internet        *bool         `json:"allow_internet_access"`
	Network         networkConfig `json:"network"`
	AutoPause       bool          `json:"autoPause"`
	AutoPauseMemory *bool         `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	VolumeMounts []json.RawMessage          `json:"volumeMounts"`
	MCP          map[string]json.RawMessage `json:"mcp"`
	IAM          map[string]json.RawMessage `json:"iam"`
}

// identity is in every description of a sandbox.
type identity struct {
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	SandboxID   string `json:"sandboxID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Domain      string `json:"domain"`
}

// connection is all that a client needs to reach a sandbox.
type connection struct {
	identity
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

type detail struct {
	identity
	AccessToken string            `json:"envdAccessToken,omitempty"`
	StartedAt   time.Time         `json:"startedAt"`
	EndAt       time.Time         `json:"endAt"`
	CPUCount    int               `json:"cpuCount"`
	MemoryMB    int               `json:"memoryMB"`
	DiskSizeMB  int               `json:"diskSizeMB"`
	State       string            `json:"state"`
	Metadata    map[string]string `json:"metadata"`
	Internet    bool              `json:"allowInternetAccess"`
	Network     networkConfig     `json:"network"`
	Lifecycle   struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
}

// stateOf is empty for a sandbox that has ended. One that Sandpit has paused for its own reasons counts as running,
// since the next request resumes it.
func stateOf(state, reason string) string {
	switch {
	case state == jobs.SandboxEnded:
		return ""
	case state == jobs.SandboxPaused && reason != jobs.ReasonDrained && reason != jobs.ReasonIdle:
		return statePaused
	}
	return stateRunning
}

func (a *API) identify(state jobs.SandboxState) identity {
	// Without a domain the SDKs would make addresses in E2B's cloud, and send tokens there.
	template := state.Labels[labelTemplate]
	return identity{template, template, state.ID, "sandpit", envdVersion, cmp.Or(a.Domain, "invalid")}
}

func (a *API) connectionTo(ctx context.Context, state jobs.SandboxState) (connection, error) {
	secret, err := a.Sandboxes.Secret(ctx, state.Queue, state.ID)
	return connection{a.identify(state), accessToken(secret), trafficToken(secret)}, err
}

func (a *API) describe(state jobs.SandboxState) detail {
	d := detail{
		identity: a.identify(state), StartedAt: state.CreatedAt.UTC(), EndAt: state.ExpiresAt.UTC(), State: stateOf(state.State, state.Reason),
		CPUCount: cpuCount(state), MemoryMB: state.Limits.MemoryMB, DiskSizeMB: state.Limits.DiskMB,
		Metadata: maps.Clone(state.Labels), Network: describeNetwork(state),
	}
	maps.DeleteFunc(d.Metadata, func(name, _ string) bool { return strings.HasPrefix(name, labelPrefix) })
	d.Internet = len(d.Network.AllowOut) > 0
	d.Lifecycle.OnTimeout, d.Lifecycle.AutoResume = "kill", state.Labels[labelAutoResume] == yes
	if state.OnTTL == jobs.OnTTLPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	return d
}

func cpuCount(state jobs.SandboxState) int { return max(int(state.Limits.CPUs+0.5), 1) }

// life turns a timeout into a ttl_s, where 0 would mean the default and not at once.
func life(timeout *float64, defaultS float64) (float64, error) {
	switch {
	case timeout == nil:
		return defaultS, nil
	case *timeout < 0 || *timeout > jobs.MaxTTLS:
		return 0, invalid("timeout must be from 0 to %d seconds", jobs.MaxTTLS)
	}
	return max(*timeout, 0.001), nil
}

// find gives the sandbox in the URL, if it is the queue's and has not ended.
func (a *API) find(c call) (jobs.SandboxState, error) {
	id := c.Request.PathValue("id")
	if belongsTo(c.queue, id) {
		state, err := a.Sandboxes.Get(c.Context(), c.queue, id)
		if !errors.Is(err, broker.ErrNotFound) && state.State != jobs.SandboxEnded {
			return state, err
		}
	}
	return jobs.SandboxState{}, refuse(http.StatusNotFound, "the sandbox %.64q does not exist, or has ended", id)
}

// findRunning is find for what cannot be done to a paused sandbox.
func (a *API) findRunning(c call) (jobs.SandboxState, error) {
	state, err := a.find(c)
	if err == nil && stateOf(state.State, state.Reason) == statePaused {
		err = refuse(http.StatusConflict, "the sandbox %s is paused; connect to it first", state.ID)
	}
	return state, err
}

func (a *API) create(defaultS float64) func(call) error {
	return func(c call) error {
		var request newSandbox
		if err := c.decode(&request); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(c.Context(), a.patience())
		defer cancel()
		sandbox, err := a.translate(request, defaultS)
		if err != nil {
			return err
		}
		sandbox.Queue = c.queue
		if sandbox.Network, err = a.network(ctx, c.queue, request.Network.outbound, request.Internet); err != nil {
			return err
		}
		settings, err := a.chooseOrigin(ctx, &sandbox, request.TemplateID)
		if err != nil {
			return err
		}
		started, err := a.start(ctx, sandbox, settings)
		if err != nil {
			return err
		}
		return c.Reply(http.StatusCreated, started)
	}
}

// translate gives all of a sandbox that needs no lookup.
func (a *API) translate(request newSandbox, defaultS float64) (sandbox jobs.Sandbox, err error) {
	public, filesOnly := request.Network.AllowPublicTraffic, request.AutoPause && request.AutoPauseMemory != nil && !*request.AutoPauseMemory
	switch {
	case request.TemplateID == "":
		return sandbox, invalid("templateID is required")
	case len(request.VolumeMounts) > 0:
		return sandbox, errVolumes
	case request.MCP != nil:
		return sandbox, invalid("mcp is not supported: Sandpit has no copy of E2B's MCP gateway")
	case len(request.IAM) > 0:
		return sandbox, invalid("iam is not supported: Sandpit issues no identity tokens")
	case public != nil && *public && !a.PublicPorts:
		return sandbox, invalid("network.allowPublicTraffic: the operator allows no public ports; send the sandbox's traffic access token instead")
	case filesOnly && request.AutoResume.Enabled:
		return sandbox, invalid("autoResume needs a pause that keeps memory")
	}
	sandbox = jobs.Sandbox{Env: request.EnvVars, OnTTL: jobs.OnTTLEnd, Labels: map[string]string{labelDoor: yes, labelTemplate: request.TemplateID}}
	if request.AutoPause {
		sandbox.OnTTL = jobs.OnTTLPause
	}
	for name, value := range request.Metadata {
		if sandbox.Labels[name] = value; strings.HasPrefix(name, labelPrefix) {
			return sandbox, invalid("metadata: names that start with %s are reserved", labelPrefix)
		}
	}
	for label, set := range map[string]bool{
		labelAutoResume: request.AutoResume.Enabled, labelFilesOnly: filesOnly, labelPublic: a.PublicPorts && (public == nil || *public),
	} {
		if set {
			sandbox.Labels[label] = yes
		}
	}
	if mask := request.Network.MaskRequestHost; mask != "" {
		if sandbox.Labels[labelMaskHost] = mask; !maskForm.MatchString(mask) {
			return sandbox, invalid("network.maskRequestHost must be a host, perhaps with a port or ${PORT}")
		}
	}
	sandbox.TTLS, err = life(request.Timeout, defaultS)
	return sandbox, err
}

// start returns once the sandbox is ready. E2B has no queue of sandboxes, so one that does not get that far is ended.
func (a *API) start(ctx context.Context, sandbox jobs.Sandbox, settings templateSettings) (_ connection, err error) {
	sandbox.ID = newID(sandbox.Queue)
	sandbox.Labels[labelKey] = sender.Sign(ctx, sender.Creation(sandbox.Queue, sandbox.ID))
	lifeS := sandbox.TTLS
	if settings.Start != "" || settings.Ready != "" {
		sandbox.TTLS = max(lifeS, a.patience().Seconds())
	}
	if err := sandbox.Validate(); err != nil {
		return connection{}, err
	}
	if sandbox.From == "" {
		if err := a.Submitter.Offers.CheckSandbox(ctx, sandbox); err != nil {
			return connection{}, err
		}
	}
	defer func() {
		if err != nil {
			ctx, cancel := afterwards(ctx)
			defer cancel()
			_, _ = a.Sandboxes.End(ctx, sandbox.Queue, sandbox.ID) // Otherwise it expires.
		}
	}()
	if _, err := a.Sandboxes.Create(ctx, sandbox); err != nil {
		return connection{}, err
	}
	state, err := a.await(ctx, sandbox.Queue, sandbox.ID)
	if err == nil {
		err = a.startSudo(ctx, state)
	}
	if err == nil {
		err = a.runStartCommand(ctx, state, settings)
	}
	if err == nil && sandbox.TTLS != lifeS {
		_, err = a.Sandboxes.Extend(ctx, state.Queue, state.ID, lifeS)
	}
	if err != nil {
		return connection{}, err
	}
	return a.connectionTo(ctx, state)
}

// afterwards is for tidying up after a caller who may have left.
func afterwards(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
}

func (a *API) await(ctx context.Context, queue, id string) (jobs.SandboxState, error) {
	state, err := a.Sandboxes.Resume(ctx, queue, id)
	switch {
	case errors.Is(err, broker.ErrSandboxEnded) && state.Reason == jobs.ReasonInvalidSandbox:
		err = invalid("%s", state.Message)
	case errors.Is(err, broker.ErrSandboxEnded) && state.Reason == jobs.ReasonQuotaExceeded:
		err = refuse(http.StatusTooManyRequests, "%s", state.Message)
	case errors.Is(err, broker.ErrSandboxEnded):
		err = refuse(http.StatusInternalServerError, "the sandbox ended as it started (%s): %s", state.Reason, state.Message)
	case err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded):
		err = refuse(http.StatusTooManyRequests, "the sandbox did not start within %v: %s", a.patience(),
			"its queue runs all the sandboxes that it may, or the workers have no room, or are still fetching its image")
	}
	return state, err
}

func (a *API) get(c call) error {
	state, err := a.find(c)
	if err != nil {
		return err
	}
	reached, err := a.connectionTo(c.Context(), state)
	if err != nil {
		return err
	}
	described := a.describe(state)
	described.AccessToken = reached.AccessToken
	return c.Reply(http.StatusOK, described)
}

func (a *API) kill(c call) error {
	state, err := a.find(c)
	if err == nil {
		_, err = a.Sandboxes.End(c.Context(), state.Queue, state.ID)
	}
	return c.done(err)
}

func (a *API) setTimeout(c call) error {
	var request struct {
		Timeout *float64 `json:"timeout"`
	}
	if err := c.decode(&request); err != nil {
		return err
	}
	if request.Timeout == nil {
		return invalid("timeout is required")
	}
	lifeS, lifeErr := life(request.Timeout, 0)
	state, err := a.findRunning(c)
	if err = cmp.Or(lifeErr, err); err == nil {
		_, err = a.Sandboxes.Extend(c.Context(), state.Queue, state.ID, lifeS)
	}
	return c.done(err)
}

func (a *API) pause(c call) error {
	request := struct {
		Memory bool `json:"memory"`
	}{true}
	if err := c.decode(&request); err != nil {
		return err
	}
	state, err := a.findRunning(c)
	if err == nil {
		_, err = a.Sandboxes.Pause(c.Context(), state.Queue, state.ID, !request.Memory)
	}
	// To the SDKs, 409 says that it is paused already.
	if errors.Is(err, broker.ErrSandboxState) {
		err = invalid("%v", err)
	}
	return c.done(err)
}

// connect resumes a paused sandbox, and never shortens the life of one that runs. Only the oldest route refuses that one.
func (a *API) connect(defaultS float64, onlyPaused bool) func(call) error {
	return func(c call) error {
		request := struct {
			Timeout   *float64 `json:"timeout"`
			Memory    bool     `json:"memory"`
			AutoPause *bool    `json:"autoPause"`
		}{Memory: true}
		if err := c.decode(&request); err != nil {
			return err
		}
		lifeS, lifeErr := life(request.Timeout, defaultS)
		state, err := a.find(c)
		if err = cmp.Or(lifeErr, err); err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(c.Context(), a.patience())
		defer cancel()
		status := http.StatusOK
		switch {
		case request.AutoPause != nil && *request.AutoPause != (state.OnTTL == jobs.OnTTLPause):
			err = invalid("autoPause cannot be changed once a sandbox has been created")
		case stateOf(state.State, state.Reason) == statePaused:
			timedOut := state.Reason == jobs.ReasonExpired
			status, err = http.StatusCreated, a.resume(ctx, state, max(lifeS, 1), !request.Memory || timedOut && state.Labels[labelFilesOnly] == yes)
		case onlyPaused:
			err = refuse(http.StatusConflict, "the sandbox %s is already running", state.ID)
		case time.Until(state.ExpiresAt).Seconds() < lifeS:
			_, err = a.Sandboxes.Extend(ctx, state.Queue, state.ID, lifeS)
		}
		if err != nil {
			return err
		}
		reached, err := a.connectionTo(ctx, state)
		if err != nil {
			return err
		}
		return c.Reply(status, reached)
	}
}

// resume sets the life first, as the one that the sandbox had may be too short to do that afterwards.
func (a *API) resume(ctx context.Context, state jobs.SandboxState, lifeS float64, filesOnly bool) (err error) {
	if filesOnly {
		_, err = a.Sandboxes.Pause(ctx, state.Queue, state.ID, true)
	}
	if err == nil {
		_, err = a.Sandboxes.Extend(ctx, state.Queue, state.ID, lifeS)
	}
	if err == nil {
		state, err = a.await(ctx, state.Queue, state.ID)
	}
	if err == nil {
		err = a.startSudo(ctx, state)
	}
	return err
}
