package client

import (
	"context"
	"io"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// FilesAs is part of runtimes.Live.
func (c *Client) FilesAs(user string) runtimes.LiveFiles { return files{c, user} }

// Pack is part of runtimes.LiveFiles. The stream is hostile, and only ctx and the writer bound its length.
func (f files) Pack(ctx context.Context, path string, to io.Writer) error {
	return f.download(ctx, wire.KindPack, path, to, math.MaxInt64)
}

// Unpack is part of runtimes.LiveFiles.
func (f files) Unpack(ctx context.Context, path string, archive io.Reader) error {
	return f.upload(ctx, wire.KindUnpack, wire.FileRequest{Path: []byte(path)}, archive)
}

var eventOps = []string{wire.OpCreate, wire.OpWrite, wire.OpRemove, wire.OpRename, wire.OpChmod}

// Watch is part of runtimes.LiveFiles.
func (f files) Watch(ctx context.Context, folder string, recursive bool, ready func(), each func(runtimes.FileEvent) error) error {
	request, err := f.frame(wire.KindWatch, wire.FileRequest{Path: []byte(folder), Recursive: recursive})
	if err != nil {
		return err
	}
	return f.client.lastingRequest(ctx, f.client.watches, "watches", func(call *call) error {
		if err := call.send(request); err != nil {
			return err
		}
		for watching := false; ; {
			frame, err := call.next()
			switch {
			case err != nil:
			case frame.Kind == wire.KindStarted && !watching:
				if watching = true; ready != nil {
					ready()
				}
			case frame.Kind == wire.KindEntries && watching:
				err = f.deliver(frame, each)
			default:
				if err = call.conclude(frame); err == nil { // A watch has no good end.
					err = f.client.fail(frame.Unexpected())
				}
			}
			if err != nil {
				return err
			}
		}
	})
}

func (f files) deliver(frame wire.Frame, each func(runtimes.FileEvent) error) error {
	var events []wire.Event
	if frame.Decode(&events) != nil || len(events) == 0 {
		return f.client.fail(frame.Unexpected())
	}
	for _, event := range events {
		name := string(event.Name)
		if !filepath.IsLocal(name) || name != path.Clean(name) || strings.Contains(name, "\x00") || !slices.Contains(eventOps, event.Op) {
			return f.client.fail(impossible("change to a file"))
		}
		if err := each(runtimes.FileEvent{Name: name, Op: event.Op}); err != nil {
			return err
		}
	}
	return nil
}

// Attributes is part of runtimes.LiveFiles.
func (f files) Attributes(ctx context.Context, path, prefix string) (map[string]string, error) {
	reply, err := f.ask(ctx, wire.KindAttributes, wire.FileRequest{Path: []byte(path), Prefix: []byte(prefix)})
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for _, attribute := range reply.Attributes {
		values[string(attribute.Name)] = string(attribute.Value)
	}
	return values, nil
}

// SetAttributes is part of runtimes.LiveFiles.
func (f files) SetAttributes(ctx context.Context, path, prefix string, values map[string]string) error {
	request := wire.FileRequest{Path: []byte(path), Prefix: []byte(prefix)}
	for name, value := range values {
		request.Attributes = append(request.Attributes, wire.Attribute{Name: []byte(name), Value: []byte(value)})
	}
	if !wire.AttributesFit(request.Attributes) {
		return refuseAs(runtimes.ErrTooLarge, "a file takes at most %d attributes, with %d bytes together", wire.MaxAttributes, wire.MaxAttributesBytes)
	}
	_, err := f.ask(ctx, wire.KindSetAttributes, request)
	return err
}
