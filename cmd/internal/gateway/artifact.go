package gateway

import (
	"fmt"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
)

func (g *Gateway) artifact(c *call) error {
	result, err := g.find(c)
	switch {
	case err != nil:
		return err
	case !result.Status.Finished():
		return refuse(http.StatusNotFound, "", "the job is %s, and has no artifacts yet", result.Status)
	case result.OutputExpired:
		return refuse(http.StatusGone, "", "the job's output and artifacts have passed their retention")
	}
	name := c.request.PathValue("path")
	content, size, err := g.config.Broker.OpenArtifact(c.request.Context(), result, name)
	if err != nil {
		return err
	}
	defer content.Close()
	c.answer.release() // The download needs nothing more of the result.
	return Download(c, c.request, name, size, content)
}

// Download serves a sandbox's file. Nothing in the answer lets a browser render it.
func Download(writer http.ResponseWriter, request *http.Request, name string, size int64, content io.Reader) error {
	writer.Header().Set("Content-Type", "application/octet-stream")
	writer.Header().Set("Content-Disposition", attachment(path.Base(name)))
	writer.Header().Set("Content-Security-Policy", "default-src 'none'; sandbox")
	writer.Header().Set("Content-Length", strconv.FormatInt(size, 10))
	writer.WriteHeader(http.StatusOK)
	if request.Method == http.MethodHead {
		return nil
	}
	// A damaged file arrives short of its stated length, which clients report.
	_, err := io.Copy(writer, content)
	return err
}

// attachment names a download twice, as RFC 6266 advises: in harmless letters, and exactly.
func attachment(name string) string {
	var plain, exact strings.Builder
	for _, c := range []byte(strings.ToValidUTF8(name, "_")) {
		if c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '.' || c == '-' || c == '_' {
			plain.WriteByte(c)
			exact.WriteByte(c)
		} else {
			plain.WriteByte('_')
			fmt.Fprintf(&exact, "%%%02X", c)
		}
	}
	return `attachment; filename="` + plain.String() + `"; filename*=UTF-8''` + exact.String()
}
