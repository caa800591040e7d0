package templates

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

// copying is what a COPY puts where. With no source it only makes a folder.
type copying struct {
	sources []source
	to      string
	// intoFolder is unset if to may be the new name of the one source.
	intoFolder bool
	owner      string
	mode       int64
	setsMode   bool
}

// each visits all that is copied, under its name below the destination. Of a folder that is a source, only the content is.
func (c *copying) each(visit func(header *tar.Header, file *entry) error) error {
	visitEntry := func(name string, e *entry) error {
		header := &tar.Header{Name: name, Typeflag: e.kind, Mode: e.mode, ModTime: e.modified, Size: e.size, Linkname: e.target}
		if c.setsMode && e.kind != tar.TypeSymlink {
			header.Mode = c.mode
		}
		return visit(header, e)
	}
	for _, source := range c.sources {
		var err error
		if source.isFolder() {
			err = source.walk("", visitEntry)
		} else {
			err = visitEntry(source.name, source.entry)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// describe writes all that decides the outcome, but for modification times. Links can name one file many times, so it
// holds what is copied to a context's limits.
func (c *copying) describe(to io.Writer) error {
	var size tally
	_, _ = fmt.Fprintf(to, "%q %t %q\n", c.to, c.intoFolder, c.owner)
	return c.each(func(header *tar.Header, file *entry) error {
		_, _ = fmt.Fprintf(to, "%q %d %o %q %x\n", header.Name, header.Typeflag, header.Mode, header.Linkname, file.sum)
		return size.add(header)
	})
}

func (c *copying) writeArchive(to io.Writer) error {
	out := tar.NewWriter(to)
	err := c.each(func(header *tar.Header, file *entry) error {
		err := out.WriteHeader(header)
		if err == nil && header.Size > 0 {
			_, err = io.Copy(out, file.open())
		}
		return err
	})
	if err != nil {
		return err
	}
	return out.Close()
}

// fill does the copying in a sandbox.
func (c *copying) fill(ctx context.Context, sandbox runtimes.Sandbox) error {
	copier, ok := sandbox.(runtimes.Copying)
	if !ok {
		return errors.New("the sandbox cannot have files copied into its root")
	}
	reader, writer := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		writer.CloseWithError(c.writeArchive(writer))
	}()
	err := copier.Copy(ctx, runtimes.Copy{Archive: reader, To: c.to, File: !c.intoFolder, Owner: c.owner})
	reader.Close()
	<-written
	if refused, ok := errors.AsType[*runtimes.LoadError](err); ok {
		return &jobs.InvalidError{Problem: refused.Problem}
	}
	return err
}
