package main

import (
	"context"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

type imagesCommand struct {
	Languages []string          `arg:"" optional:"" name:"language" help:"The languages; by default all."`
	List      bool              `help:"Only show which images are there."`
	Images    app.ImageSettings `embed:"" group:"Sandboxes"`
}

func (*imagesCommand) Help() string {
	return `Default images are built from Debian packages, with no image registry. An image that the config file names is pulled. One that is there already is left as it is. A worker does the same when a job first needs an image.

Examples:

	sandpit images
	sandpit images python bash
	sandpit images --list`
}

func (c *imagesCommand) Run(ctx context.Context, p *app.Process) error {
	// A person or a build log reads this progress, so it is never JSON.
	p.Log = app.LogSettings{Level: "info", Format: "text"}.Logger(p.Stderr)
	rows, err := app.Images(ctx, p, c.Images, c.Languages, c.List)
	if err != nil {
		return err
	}
	return p.PrintTable([]string{"LANGUAGE", "IMAGE", "STATE"}, rows)
}
