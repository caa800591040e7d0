package client

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// Load fills the workspace, and returns once the guest has said so. A *runtimes.LoadError blames the input.
func (c *Client) Load(ctx context.Context, load runtimes.Load) error {
	request := wire.Load{Remove: load.Remove}
	rest := []wire.Frame{wire.EndOfBody}
	for _, file := range load.Files {
		request.Files = append(request.Files, wire.File{Path: file.Path, Size: int64(len(file.Content)), Executable: file.Executable})
		rest = append(rest, wire.BodyFrames(file.Content)...)
	}
	rest = append(rest, wire.EndOfBody)
	first := wire.Message(wire.KindLoad, request)
	if len(first.Payload) > wire.MaxFromHost {
		return &runtimes.LoadError{Problem: fmt.Sprintf("the files' paths take more than %d MB", wire.MaxFromHost>>20)}
	}
	var reply wire.Reply
	err := c.stepRequest(ctx, c.patience, func(call *call) (err error) {
		if load.Archive == nil {
			reply, err = call.exchange(append([]wire.Frame{first}, rest...)...)
			return err
		}
		if err := call.send(first); err != nil {
			return err
		}
		if _, err := io.Copy(wire.BodyWriter(call.send), load.Archive); err != nil {
			return fmt.Errorf("send the workspace: %w", err)
		}
		reply, err = call.exchange(rest...)
		return err
	})
	if err == nil && reply.Refusal != "" {
		return &runtimes.LoadError{Problem: reply.Refusal}
	}
	return err
}

// Copy implements runtimes.Copying.
func (c *Client) Copy(ctx context.Context, files runtimes.Copy) error {
	if err := checkPaths(files.To); err != nil {
		return &runtimes.LoadError{Problem: err.Error()}
	}
	c.mutex.Lock()
	c.hadCopy = true
	c.mutex.Unlock()
	var reply wire.Reply
	err := c.stepRequest(ctx, c.patience, func(call *call) (err error) {
		err = call.send(wire.Message(wire.KindCopy, wire.Copy{To: []byte(files.To), File: files.File, Owner: files.Owner}))
		if err == nil && files.Archive != nil {
			_, err = io.Copy(wire.BodyWriter(call.send), files.Archive)
		}
		if err != nil {
			return fmt.Errorf("send the files: %w", err)
		}
		reply, err = call.exchange(wire.EndOfBody)
		return err
	})
	if err == nil && reply.Refusal != "" {
		return &runtimes.LoadError{Problem: reply.Refusal}
	}
	return err
}

// Export writes the workspace as a tar stream of at most maxBytes.
func (c *Client) Export(ctx context.Context, to io.Writer, maxBytes int64) error {
	reply, err := c.fetch(ctx, wire.Message(wire.KindExport, wire.Export{MaxBytes: maxBytes}), func(body io.Reader) error {
		_, err := io.Copy(to, io.LimitReader(body, maxBytes))
		return err
	})
	if err != nil || reply.Refusal == "" {
		return err
	}
	// The guest only picks among our own words.
	for _, known := range []error{tree.ErrTooDeep, tree.ErrUnreadable} {
		if reply.Refusal == known.Error() {
			return &runtimes.ExportError{Problem: known.Error()}
		}
	}
	if c.live && reply.Refusal != runtimes.ErrTooLarge.Error() {
		return &runtimes.ExportError{Problem: reply.Refusal}
	}
	return runtimes.ErrTooLarge
}

// fetch makes a request that is answered by a body, which read must take to its end.
func (c *Client) fetch(ctx context.Context, request wire.Frame, read func(body io.Reader) error) (reply wire.Reply, err error) {
	converse := func(call *call) error {
		if err := call.send(request); err != nil {
			return err
		}
		body := &wire.BodyReader{Next: call.next}
		if err := read(body); err != nil {
			return err
		}
		if n, err := body.Read(make([]byte, 1)); n > 0 {
			return fmt.Errorf("%w: more data than was asked for", wire.ErrProtocol)
		} else if !errors.Is(err, io.EOF) {
			return err
		}
		reply, err = call.exchange()
		return err
	}
	// A large folder is listed whole before the first byte comes.
	budget := c.budget(longPatience * c.patience)
	if !c.live {
		err = c.stepRequest(ctx, budget, converse)
	} else if err = c.request(ctx, c.fileRequests, budget, converse); errors.Is(err, wire.ErrProtocol) {
		err = c.fail(err)
	}
	return reply, err
}

// Collect hands over the regular files that match, in path order.
func (c *Client) Collect(ctx context.Context, collect runtimes.Collect, each func(path string, size int64, content io.Reader) error) (omitted string, err error) {
	reply, err := c.fetch(ctx, wire.Message(wire.KindCollect, collect), func(body io.Reader) error {
		return readArtifacts(body, collect, each)
	})
	if err == nil && c.live {
		err = refusal(reply)
	}
	if err != nil || reply.Omitted <= 0 {
		return "", err
	}
	return fmt.Sprintf("Artifacts are limited to %d files and %d bytes, which left out %d of the matching files.",
		collect.MaxFiles, collect.MaxBytes, reply.Omitted), nil
}

func readArtifacts(body io.Reader, collect runtimes.Collect, each func(path string, size int64, content io.Reader) error) error {
	const maxHeaderBytes = 8 << 10
	// The tar reader would skip extended headers without end.
	limited := &io.LimitedReader{R: body}
	for entries, previous := tar.NewReader(limited), ""; ; {
		limited.N = maxHeaderBytes
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read the artifacts: %w", err)
		}
		name := header.Name
		wellFormed := header.Typeflag == tar.TypeReg && filepath.IsLocal(name) && name == path.Clean(name) && name != "." && !strings.Contains(name, "\x00")
		if !wellFormed || name <= previous || !tree.Matches(collect.Globs, name) || collect.MaxFiles <= 0 || header.Size > collect.MaxBytes {
			return fmt.Errorf("%w: an artifact that was not asked for, %.200q", wire.ErrProtocol, name)
		}
		previous, limited.N = name, header.Size
		collect.MaxFiles--
		collect.MaxBytes -= header.Size
		if err := each(name, header.Size, entries); err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, entries); err != nil {
			return fmt.Errorf("read the artifacts: %w", err)
		}
	}
}

// Scrub removes every trace of the last job, checks that, and starts the interpreter ahead again.
func (c *Client) Scrub(ctx context.Context) error {
	if !c.reusable {
		return errors.New("a sandbox with layers, a disk or another user is never reused")
	}
	c.mutex.Lock()
	c.lastStep = nil
	c.mutex.Unlock()
	return c.tell(ctx, longPatience*c.patience, wire.Frame{Kind: wire.KindScrub})
}
