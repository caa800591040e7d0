package e2b

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
)

// maxUploadedFiles bounds the files of one request.
const maxUploadedFiles = 10_000

func download(v *visit) error {
	name, err := v.absolute(v.Query.Get("path"))
	if err != nil {
		return err
	}
	content, err := v.root().Read(v.Context(), name)
	if err != nil {
		return err
	}
	defer content.Close()
	// The JavaScript SDK knows an empty file by its length.
	var first [1]byte
	n, err := io.ReadFull(content, first[:])
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare error is a clean end.
		return err
	}
	if web.BeginDownload(v, name, -int64(n)); n == 0 {
		return nil
	}
	if _, err := v.Write(first[:]); err != nil {
		return err
	}
	_, err = io.Copy(v, content)
	return err
}

type written struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func upload(v *visit) (err error) {
	body := v.Body()
	switch encoding := strings.ToLower(v.Request.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return invalid("the body is not in gzip's format")
		}
	default:
		return invalid("Content-Encoding can only be gzip, not %.32q", encoding)
	}
	metadata := map[string]string{}
	for header, values := range v.Request.Header {
		if key, ok := strings.CutPrefix(header, "X-Metadata-"); ok && key != "" {
			metadata[strings.ToLower(key)] = values[0]
		}
	}
	if sizeOf(metadata) > maxMetadataBytes {
		return invalid("a file's metadata may have up to %d bytes", maxMetadataBytes)
	}
	files, name := []written{}, v.Query.Get("path")
	kind, parameters, _ := mime.ParseMediaType(v.Request.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		file, err := v.writeFile(name, body, metadata)
		if err != nil {
			return err
		}
		return v.Reply(http.StatusOK, append(files, file))
	}
	for parts, count := multipart.NewReader(body, parameters["boundary"]), 1; ; count++ {
		part, err := parts.NextRawPart()
		switch {
		case err == io.EOF: //nolint:errorlint // Only the bare error is a clean end.
			// The server notices a caller who leaves only once the body has been read.
			_, _ = io.CopyN(io.Discard, body, 1<<10)
			return v.Reply(http.StatusOK, files)
		case err != nil:
			return invalid("the form cannot be read: %.200v", err)
		case count > maxUploadedFiles:
			return invalid("a request may have up to %d files", maxUploadedFiles)
		case part.FormName() != "file":
			continue
		case name != "" && len(files) > 0:
			return invalid("with path, the form can have only one file")
		}
		// Part.FileName would drop the folders.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		file, err := v.writeFile(cmp.Or(name, disposition["filename"]), part, metadata)
		if err != nil {
			return err
		}
		files = append(files, file)
	}
}

func (v *visit) writeFile(given string, content io.Reader, metadata map[string]string) (written, error) {
	if given == "" {
		return written{}, invalid("path is required")
	}
	name, err := v.absolute(given)
	if err != nil {
		return written{}, err
	}
	m, err := v.makerOf(name)
	if err != nil {
		return written{}, err
	}
	if m.exists != nil && m.exists.Type == jobs.TypeFolder {
		return written{}, invalid("%.200q is a folder", name)
	}
	info, err := m.Write(v.Context(), name, 0, callersBody{content})
	if err == nil {
		err = v.handOver(m)
	}
	if err == nil && (len(metadata) > 0 || m.exists != nil) {
		err = v.setMetadata(name, metadata)
	}
	return written{info.Name, name, "file", metadata}, err
}

// callersBody blames the caller for a body that is cut short or badly encoded.
type callersBody struct{ io.Reader }

func (b callersBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = invalid("the body cannot be read: %.200v", err)
	}
	return n, err
}
