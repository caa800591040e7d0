package e2b

import (
	"archive/tar"
	"bufio"
	"cmp"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"path"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/jobs/queue/broker"
)

// The SDKs send the files of each COPY to a URL, with no key. So that URL names a ticket, which waits in the queue's bucket and is good once.
const (
	uploadPath = "/e2b/uploads/"

	// These are the limits of a template's context.
	maxUploadBytes   = 2 << 30
	maxUploadEntries = 200_000
)

func ticketObject(ticket string) string { return broker.ObjectJob.Name("e2b-"+ticket, "ticket") }
func filesObject(hash string) string    { return broker.ObjectJob.Name("e2b-"+hash, "files") }

func isUpload(request *http.Request) bool { return strings.HasPrefix(request.URL.Path, uploadPath) }

// offerUpload never says that files are present, as the janitor could remove them before the build.
func (a *API) offerUpload(c call) error {
	hash, ticket := c.Request.PathValue("hash"), rand.Text()
	if !hashForm.MatchString(hash) {
		return invalid("the hash must be 16 to 64 hexadecimal digits")
	}
	if err := a.Broker.PutObject(c.Context(), c.queue, ticketObject(ticket), strings.NewReader(hash+" "+c.Caller.ID)); err != nil {
		return err
	}
	scheme := "http://"
	if c.Request.TLS != nil || c.Request.Header.Get("X-Forwarded-Proto") == "https" {
		scheme = "https://"
	}
	return c.Reply(http.StatusCreated, map[string]any{"present": false, "url": scheme + c.Request.Host + uploadPath + c.queue + "/" + ticket})
}

func (a *API) receiveUpload(c *web.Call) error {
	queue, ticket, _ := strings.Cut(strings.TrimPrefix(c.Request.URL.Path, uploadPath), "/")
	unknown := refuse(http.StatusForbidden, "this is not a URL for an upload, or it has been used")
	if c.Request.Method != http.MethodPut || jobs.CheckQueue(queue) != nil || jobs.CheckID(ticket) != nil {
		return unknown
	}
	text, err := a.readSmall(c.Context(), queue, ticketObject(ticket))
	hash, key, _ := strings.Cut(string(text), " ")
	if errors.Is(err, broker.ErrNotFound) || errors.Is(err, broker.ErrUnknownQueue) || err == nil && !hashForm.MatchString(hash) {
		return unknown
	}
	if err == nil {
		err = c.ActFor(key)
	}
	if err == nil {
		err = a.Broker.DeleteObject(c.Context(), queue, ticketObject(ticket))
	}
	if err == nil {
		err = a.Broker.PutObject(c.Context(), queue, filesObject(hash), http.MaxBytesReader(nil, io.NopCloser(c.Body()), maxUploadBytes))
	}
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return refuse(http.StatusRequestEntityTooLarge, "the files are larger than the limit of %d GiB", maxUploadBytes>>30)
	}
	return err
}

// joinUploads writes one archive, with the files of each upload in a folder that is named for its hash.
func (a *API) joinUploads(c call, hashes []string, to io.Writer) error {
	compressor, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // The level is valid.
	joined := joiner{out: tar.NewWriter(compressor)}
	for _, hash := range hashes {
		content, _, err := a.Broker.OpenObject(c.Context(), c.queue, filesObject(hash))
		if errors.Is(err, broker.ErrNotFound) {
			return invalid("the files with the hash %s have not been uploaded", hash)
		} else if err != nil {
			return err
		}
		if err := cmp.Or(joined.add(hash, content), content.Close()); err != nil {
			return err
		}
	}
	return cmp.Or(joined.out.Close(), compressor.Close())
}

type joiner struct {
	out     *tar.Writer
	bytes   int64
	entries int
}

func (j *joiner) add(folder string, archive io.Reader) (err error) {
	unreadable := func(err error) error {
		return invalid("the files with the hash %s are not a tar archive: %.200v", folder, err)
	}
	buffered := bufio.NewReader(archive)
	archive = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		if archive, err = gzip.NewReader(buffered); err != nil {
			return unreadable(err)
		}
	}
	for in := tar.NewReader(archive); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return unreadable(err)
		}
		j.bytes, j.entries = j.bytes+min(header.Size, maxUploadBytes+1)+int64(len(header.Name)+len(header.Linkname)), j.entries+1
		if j.bytes > maxUploadBytes || j.entries > maxUploadEntries {
			return invalid("the files are more than the limit of %d GiB in %d files and folders", maxUploadBytes>>30, maxUploadEntries)
		}
		moved := &tar.Header{
			Typeflag: header.Typeflag, Name: folder + path.Join("/", header.Name), Linkname: header.Linkname,
			Size: header.Size, Mode: header.Mode, ModTime: header.ModTime,
		}
		if header.Typeflag == tar.TypeLink {
			moved.Linkname = folder + path.Join("/", header.Linkname)
		}
		if moved.Name = strings.TrimSuffix(moved.Name, "/"); header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if err := j.out.WriteHeader(moved); err != nil {
			return err
		}
		if _, err := io.Copy(j.out, callersBody{in}); err != nil {
			return err
		}
	}
}
