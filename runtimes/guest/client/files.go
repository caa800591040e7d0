package client

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

func checkPaths(paths ...string) error {
	for _, path := range paths {
		if path == "" || len(path) > wire.MaxPathBytes || strings.Contains(path, "\x00") {
			return refuse("a path must have 1 to %d bytes and no NUL, unlike %.100q", wire.MaxPathBytes, path)
		}
	}
	return nil
}

// files acts as one user.
type files struct {
	client *Client
	user   string
}

// frame checks a request, and completes it.
func (f files) frame(kind wire.Kind, request wire.FileRequest) (wire.Frame, error) {
	if len(request.Prefix) > wire.MaxNameBytes {
		return wire.Frame{}, refuse("an attribute's name may have at most %d bytes", wire.MaxNameBytes)
	}
	request.User = f.user
	return wire.Message(kind, request), cmp.Or(checkPaths(string(request.Path)), checkUser(f.user))
}

// budget is the usual one, unless the sandbox is live.
func (f files) budget(usual time.Duration) time.Duration {
	if f.client.live {
		return filesPatience * f.client.patience
	}
	return usual
}

// ask makes a request that has nothing but a reply.
func (f files) ask(ctx context.Context, kind wire.Kind, request wire.FileRequest) (reply wire.Reply, err error) {
	c := f.client
	frame, err := f.frame(kind, request)
	if err != nil {
		return reply, err
	}
	err = c.request(ctx, c.fileRequests, f.budget(longPatience*c.patience), func(call *call) (err error) {
		reply, err = call.exchange(frame)
		return err
	})
	return reply, cmp.Or(err, refusal(reply))
}

// ReadFile is part of runtimes.Files.
func (f files) ReadFile(ctx context.Context, path string, to io.Writer, maxBytes int64) error {
	return f.download(ctx, wire.KindReadFile, path, to, maxBytes)
}

func (f files) download(ctx context.Context, kind wire.Kind, path string, to io.Writer, maxBytes int64) error {
	c := f.client
	request, err := f.frame(kind, wire.FileRequest{Path: []byte(path), MaxBytes: maxBytes})
	if err != nil {
		return err
	}
	return c.request(ctx, c.transfers, f.budget(c.patience), func(call *call) error {
		if err := call.send(request); err != nil {
			return err
		}
		for left := max(0, maxBytes); ; {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if left -= int64(len(frame.Payload)); frame.Kind != wire.KindBody || left < 0 {
				return c.fail(frame.Unexpected())
			}
			if len(frame.Payload) == 0 {
				break
			}
			if _, err := to.Write(frame.Payload); err != nil {
				return err
			}
		}
		frame, err := call.next()
		if err != nil {
			return err
		}
		return call.conclude(frame)
	})
}

// WriteFile is part of runtimes.Files.
func (f files) WriteFile(ctx context.Context, path string, mode fs.FileMode, content io.Reader) error {
	return f.upload(ctx, wire.KindWriteFile, wire.FileRequest{Path: []byte(path), Mode: mode}, content)
}

func (f files) upload(ctx context.Context, kind wire.Kind, request wire.FileRequest, body io.Reader) error {
	frame, err := f.frame(kind, request)
	if err != nil {
		return err
	}
	return f.client.request(ctx, f.client.transfers, f.budget(f.client.patience), func(call *call) error { return call.upload(frame, body) })
}

// Stat is part of runtimes.Files.
func (f files) Stat(ctx context.Context, path string) (runtimes.FileInfo, error) {
	reply, err := f.ask(ctx, wire.KindStat, wire.FileRequest{Path: []byte(path)})
	if err != nil {
		return runtimes.FileInfo{}, err
	}
	entry := reply.Entry
	if entry == nil || (!isName(entry.Name) && string(entry.Name) != "/") || !isPlausible(*entry) ||
		!bytes.HasPrefix(entry.Path, []byte("/")) || max(len(entry.Target), len(entry.Path)) > wire.MaxPathBytes {
		return runtimes.FileInfo{}, f.client.fail(impossible("file"))
	}
	return fileInfo(*entry), nil
}

// List is part of runtimes.Files.
func (f files) List(ctx context.Context, path string) ([]runtimes.FileInfo, error) {
	c := f.client
	request, err := f.frame(wire.KindList, wire.FileRequest{Path: []byte(path)})
	if err != nil {
		return nil, err
	}
	var listed []runtimes.FileInfo
	err = c.request(ctx, c.transfers, f.budget(longPatience*c.patience), func(call *call) error {
		if err := call.send(request); err != nil {
			return err
		}
		for previous := ""; ; {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if frame.Kind != wire.KindEntries {
				return call.conclude(frame)
			}
			var entries []wire.Entry
			if frame.Decode(&entries) != nil || len(entries) == 0 || len(listed)+len(entries) > wire.MaxEntries {
				return c.fail(frame.Unexpected())
			}
			for _, entry := range entries {
				if !isName(entry.Name) || string(entry.Name) <= previous || !isPlausible(entry) || len(entry.Target)+len(entry.Path) > 0 {
					return c.fail(fmt.Errorf("%w: an impossible entry, %.200q", wire.ErrProtocol, entry.Name))
				}
				listed, previous = append(listed, fileInfo(entry)), string(entry.Name)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return listed, nil
}

// isName is true of one element of a path, which a caller can safely join to a folder of its own.
func isName(raw []byte) bool {
	name := string(raw)
	return name != "" && name != "." && name != ".." && len(name) <= wire.MaxNameBytes && !strings.ContainsAny(name, "/\x00")
}

func isPlausible(entry wire.Entry) bool {
	return entry.Size >= 0 && max(len(entry.Owner), len(entry.Group)) <= wire.MaxOwnerBytes
}

func fileInfo(entry wire.Entry) runtimes.FileInfo {
	return runtimes.FileInfo{
		Name: string(entry.Name), Size: entry.Size, Mode: entry.Mode, Modified: time.UnixMilli(entry.Modified), Target: string(entry.Target),
		Owner: Printable(entry.Owner), Group: Printable(entry.Group), Path: string(entry.Path),
	}
}

// MakeFolder is part of runtimes.Files.
func (f files) MakeFolder(ctx context.Context, path string) error {
	_, err := f.ask(ctx, wire.KindMakeFolder, wire.FileRequest{Path: []byte(path)})
	return err
}

// Move is part of runtimes.Files.
func (f files) Move(ctx context.Context, from, to string) error {
	if err := checkPaths(to); err != nil {
		return err
	}
	_, err := f.ask(ctx, wire.KindMove, wire.FileRequest{Path: []byte(from), To: []byte(to)})
	return err
}

// Remove is part of runtimes.Files.
func (f files) Remove(ctx context.Context, path string) error {
	_, err := f.ask(ctx, wire.KindRemove, wire.FileRequest{Path: []byte(path)})
	return err
}
