package main

import (
	"context"
	"fmt"
)

type imagesCommand struct {
	Languages []string      `arg:"" optional:"" name:"language" help:"The languages; by default all."`
	List      bool          `help:"Only show which images are there."`
	Images    imageSettings `embed:"" group:"Sandboxes"`
}

func (*imagesCommand) Help() string {
	return `Default images are built from Debian packages, with no image registry. An image that the config file names is pulled. One that is there already is left as it is. A worker does the same when a job first needs an image.

Examples:

	sandpit images
	sandpit images python bash
	sandpit images --list`
}

func (c *imagesCommand) Run(ctx context.Context, console *console) error {
	// A person or a build log reads this progress, so it is never JSON.
	console.log = logSettings{Level: "info", Format: "text"}.logger(console.stderr)
	backends, err := backendSettings{imageSettings: c.Images}.open("", console)
	if err != nil {
		return err
	}
	defer backends.Close()
	profiles := backends.config.Offer().Profiles
	if len(c.Languages) == 0 {
		c.Languages = profiles.Names()
	}
	for i, language := range c.Languages {
		if c.Languages[i], err = findLanguage(profiles, language); err != nil {
			return err
		}
	}
	var rows [][]string
	for _, language := range c.Languages {
		state, err := c.provide(ctx, backends, profiles[language].Image)
		if err != nil {
			return fmt.Errorf("the image of %s: %w", language, err)
		}
		rows = append(rows, []string{language, profiles[language].Image, state})
	}
	return console.printTable([]string{"LANGUAGE", "IMAGE", "STATE"}, rows)
}

func (c *imagesCommand) provide(ctx context.Context, backends *backends, ref string) (state string, err error) {
	present, err := backends.engine.HasImage(ctx, ref)
	switch {
	case present || err != nil:
		return "present", err
	case c.List:
		return "missing", nil
	}
	_, _, err = backends.engine.Image(ctx, ref)
	return "new", err
}
