package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/caches"
)

type cacheCommand struct {
	Fill   cacheFillCommand   `cmd:"" help:"Download a project's packages into a cache."`
	List   cacheListCommand   `cmd:"" aliases:"ls" help:"Show the caches and their versions."`
	Remove cacheRemoveCommand `cmd:"" aliases:"rm" help:"Remove a cache, or one version of it."`
}

func (*cacheCommand) Help() string {
	return `A job that names a cache in "caches" can install its packages with npm, pip, cargo or Go, and needs no network.

Examples:

	sandpit cache fill web package-lock.json
	sandpit cache list
	sandpit cache remove web`
}

type cacheFillCommand struct {
	Name  string   `arg:"" help:"The name by which jobs ask for the cache."`
	Files []string `arg:"" name:"file" help:"A package.json, package-lock.json, requirements.txt, pyproject.toml, Cargo.toml, Cargo.lock, go.mod or go.sum, and then any files that it refers to."`

	Registry string `placeholder:"URL" help:"The registry; by default the tool's own."`
	CAFile   string `name:"ca-file" placeholder:"FILE" help:"PEM certificates to trust in place of the image's."`
	Language string `placeholder:"NAME" help:"The profile whose image runs the tool; by default node, python, rust or go."`
	// The maximum stays within runtimes.MaxIdle, after which a janitor may remove a sandbox that has no job.
	Timeout time.Duration `min:"1s" max:"30m" default:"15m" help:"How long the download may take."`
	JSON    bool          `name:"json" help:"Print the new version as JSON."`

	app.FillSettings
}

func (*cacheFillCommand) Help() string {
	return `The tool runs in a sandbox, and reaches only the hosts in SANDPIT_EGRESS_ALLOW. What it downloads becomes the current version of the name, on every replica. Prints NAME@VERSION.

Examples:

	sandpit cache fill web package-lock.json
	sandpit cache fill api requirements.txt --registry https://packages.example.com/simple --egress-allow packages.example.com`
}

func (c *cacheFillCommand) Run(ctx context.Context, p *app.Process) (err error) {
	fill := caches.Fill{Name: c.Name, Registry: c.Registry, Timeout: c.Timeout}
	if fill.Manifest, err = caches.ReadManifest(c.Files[0], c.Files[1:]...); err != nil {
		return err
	}
	if c.CAFile != "" {
		if fill.CA, err = caches.ReadCA(c.CAFile); err != nil {
			return err
		}
	}
	cache, err := app.FillCache(ctx, p, c.FillSettings, fill, c.Language)
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(cache)
	}
	return p.Println(cache.Name + "@" + cache.Version)
}

type cacheListCommand struct {
	JSON    bool               `name:"json" help:"Print JSON Lines."`
	Servers app.ClientSettings `embed:"" group:"Servers"`
}

func (*cacheListCommand) Help() string {
	return `A job that gives only the name gets the current version.

Examples:

	sandpit cache list
	sandpit cache list --json`
}

func (c *cacheListCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Servers.Connect(ctx, p, app.NeedsBoth)
	if err != nil {
		return err
	}
	listed, err := servers.Caches().List(ctx)
	if err != nil {
		return err
	}
	var rows [][]string
	for i, cache := range listed {
		current := i == 0 || listed[i-1].Name != cache.Name
		if c.JSON {
			err := p.PrintJSON(struct {
				store.Cache
				Current bool `json:"current"`
			}{cache, current})
			if err != nil {
				return err
			}
			continue
		}
		rows = append(rows, []string{
			cache.Name, cache.Version, map[bool]string{true: "current", false: "old"}[current], cache.Tool,
			fmt.Sprintf("%.1f MiB", float64(cache.Bytes)/(1<<20)), cache.FilledAt.Local().Format(time.DateTime),
		})
	}
	if c.JSON {
		return nil
	}
	return p.PrintTable([]string{"NAME", "VERSION", "STATE", "TOOL", "SIZE", "FILLED"}, rows)
}

type cacheRemoveCommand struct {
	Cache   string             `arg:"" help:"NAME for all its versions, or NAME@VERSION."`
	Servers app.ClientSettings `embed:"" group:"Servers"`
}

func (*cacheRemoveCommand) Help() string {
	return `Jobs that name it are rejected from then on. One that has it mounted keeps it.

Examples:

	sandpit cache remove web
	sandpit cache remove web@3f2a9c1be07d4455`
}

func (c *cacheRemoveCommand) Run(ctx context.Context, p *app.Process) error {
	ctx, servers, err := c.Servers.Connect(ctx, p, app.NeedsBoth)
	if err != nil {
		return err
	}
	versions, err := servers.Caches().Remove(ctx, c.Cache)
	if err != nil {
		return err
	}
	name, _, _ := strings.Cut(c.Cache, "@")
	for _, version := range versions {
		p.Note("removed %s@%s", name, version)
	}
	return nil
}
