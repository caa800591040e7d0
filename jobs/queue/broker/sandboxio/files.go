package sandboxio

import (
	"context"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"

	"github.com/sandpit-run/sandpit/jobs"
)

// Files acts with one user's rights. A relative path starts at the workspace, and ~ is that user's home.
type Files struct {
	client Client
	user   string
}

// Files acts as a user of the sandbox. An empty name is the sandbox's own user.
func (c Client) Files(user string) Files { return Files{c, user} }

// query takes further names and values in turn.
func (f Files) query(path string, more ...string) url.Values {
	query := url.Values{"path": {path}}
	if f.user != "" {
		query.Set("user", f.user)
	}
	for i := 0; i < len(more); i += 2 {
		query.Set(more[i], more[i+1])
	}
	return query
}

// Read opens a regular file, or the one that a link leads to.
func (f Files) Read(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.client.open(ctx, http.MethodGet, "/files", f.query(path, "type", jobs.TypeFile), nil)
}

// Write makes the folders above the file, and replaces it only once all of the content is there.
// With a mode of 0, a file that exists keeps its mode, and a new one gets 0644.
func (f Files) Write(ctx context.Context, path string, mode fs.FileMode, content io.Reader) (jobs.FileInfo, error) {
	return ask[jobs.FileInfo](ctx, f.client, http.MethodPut, "/files", f.query(path, "mode", strconv.FormatUint(uint64(mode.Perm()), 8)), content)
}

// Pack gives a folder's content, or one file under its name, as a tar stream. Its names and links are hostile.
func (f Files) Pack(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.client.open(ctx, http.MethodGet, "/files", f.query(path, "archive", "tar"), nil)
}

// Unpack lays a tar stream over a folder, which it makes if need be. A failure may leave a part behind.
func (f Files) Unpack(ctx context.Context, path string, archive io.Reader) error {
	return f.client.tell(ctx, http.MethodPut, "/files", f.query(path, "archive", "tar"), archive)
}

// Stat describes a link itself.
func (f Files) Stat(ctx context.Context, path string) (jobs.FileInfo, error) {
	return ask[jobs.FileInfo](ctx, f.client, http.MethodGet, "/files/stat", f.query(path), nil)
}

// Resolve is Stat of what a link finally leads to.
func (f Files) Resolve(ctx context.Context, path string) (jobs.FileInfo, error) {
	return ask[jobs.FileInfo](ctx, f.client, http.MethodGet, "/files/stat", f.query(path, "follow", "true"), nil)
}

// List describes what is in a folder, depth levels deep and at least one. It follows no link below that folder.
func (f Files) List(ctx context.Context, path string, depth int) ([]jobs.FileInfo, error) {
	listing, err := ask[Listing](ctx, f.client, http.MethodGet, "/files/list", f.query(path, "depth", strconv.Itoa(max(depth, 1))), nil)
	return listing.Entries, err
}

// MakeFolder also makes the folders above it. It is no error if it exists.
func (f Files) MakeFolder(ctx context.Context, path string) (jobs.FileInfo, error) {
	return ask[jobs.FileInfo](ctx, f.client, http.MethodPost, "/files/mkdir", f.query(path), nil)
}

// Move renames into a folder that exists, and replaces a file that is in the way.
func (f Files) Move(ctx context.Context, from, to string) (jobs.FileInfo, error) {
	return ask[jobs.FileInfo](ctx, f.client, http.MethodPost, "/files/move", f.query(from, "to", to), nil)
}

// Remove deletes a path and all below it.
func (f Files) Remove(ctx context.Context, path string) error {
	return f.client.tell(ctx, http.MethodDelete, "/files", f.query(path), nil)
}

// Attributes reads the extended attributes that start with a prefix, such as "user.app.", and gives their names without it.
func (f Files) Attributes(ctx context.Context, path, prefix string) (map[string]string, error) {
	return ask[map[string]string](ctx, f.client, http.MethodGet, "/files/attributes", f.query(path, "prefix", prefix), nil)
}

// SetAttributes replaces those with the prefix.
func (f Files) SetAttributes(ctx context.Context, path, prefix string, values map[string]string) error {
	return f.client.tell(ctx, http.MethodPut, "/files/attributes", f.query(path, "prefix", prefix), values)
}

// Watch returns once a folder is being watched.
func (f Files) Watch(ctx context.Context, path string, recursive bool) (*Watcher, error) {
	query := f.query(path, "recursive", strconv.FormatBool(recursive))
	stream, first, err := f.client.openFrames(ctx, http.MethodGet, "/files/watch", query, nil, func(frame Frame) bool { return frame.Watching != nil })
	if err != nil {
		return nil, err
	}
	return &Watcher{Folder: *first.Watching, frames: stream}, nil
}

// OpenWatcher is Watch for a caller that can keep nothing open. The watcher lasts until a pause, or ten minutes without a poll.
func (c Client) OpenWatcher(ctx context.Context, user, path string, recursive bool) (Polled, error) {
	return ask[Polled](ctx, c, http.MethodPost, "/files/watchers", c.Files(user).query(path, "recursive", strconv.FormatBool(recursive)), nil)
}

// PollWatcher takes the events that have come, and does not wait for any.
func (c Client) PollWatcher(ctx context.Context, id string) (Polled, error) {
	return ask[Polled](ctx, c, http.MethodGet, "/files/watchers/"+url.PathEscape(id), nil, nil)
}

// CloseWatcher ends one from OpenWatcher.
func (c Client) CloseWatcher(ctx context.Context, id string) error {
	return c.tell(ctx, http.MethodDelete, "/files/watchers/"+url.PathEscape(id), nil, nil)
}

// Watcher gives the changes below a folder.
type Watcher struct {
	Folder jobs.FileInfo
	frames frames
}

// Next waits for a change.
func (w *Watcher) Next() (jobs.FileEvent, error) {
	frame, err := w.frames.next(func(frame Frame) bool { return frame.Event != nil })
	if err != nil {
		return jobs.FileEvent{}, err
	}
	return *frame.Event, nil
}

// Close may be called while Next waits.
func (w *Watcher) Close() error { return w.frames.body.Close() }
