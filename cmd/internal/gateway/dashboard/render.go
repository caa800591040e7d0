package dashboard

import (
	"bytes"
	"fmt"
	"html/template"
	"math"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

var imageTag = regexp.MustCompile(`[:@][^/]*$`)

var formats = template.FuncMap{
	"count": count, "ms": milliseconds, "bytes": byteSize, "number": number, "percent": percent, "clip": clip, "jobPath": jobPath,
	"seconds": func(s float64) string { return milliseconds(s * 1000) },
	"when":    func(at time.Time) string { return at.UTC().Format(time.DateTime) },
	"ago": func(at time.Time) string {
		return milliseconds(max(time.Since(at).Round(time.Second).Seconds(), 0) * 1000)
	},
	"untagged": func(image string) string { return imageTag.ReplaceAllString(image, "") },
	"join":     strings.Join,
}

// templates are parsed on first use, so that commands which serve no page do not pay for them.
var templates = sync.OnceValue(func() map[string]*template.Template {
	pages := map[string]*template.Template{}
	for _, name := range []string{"login", "problem", "overview", "history", "queue", "job", "limits"} {
		pages[name] = template.Must(template.New("layout.html").Funcs(formats).ParseFS(files, "pages/layout.html", "pages/parts.html", "pages/"+name+".html"))
	}
	return pages
})

// layoutData is what the layout is given. A page's own template is given Page.
type layoutData struct {
	Name, Title string
	LoggedIn    bool
	CSRFToken   string
	Page        any
}

// render writes nothing unless the whole page can be made.
func (r *pageRequest) render(status int, name, title string, page any) error {
	var body bytes.Buffer
	if err := templates()[name].Execute(&body, layoutData{name, title, r.loggedIn, r.csrfToken, page}); err != nil {
		return err
	}
	r.writer.Header().Set("Content-Type", "text/html; charset=utf-8")
	r.writer.WriteHeader(status)
	_, _ = body.WriteTo(r.writer) // It fails only when the user has left.
	return nil
}

func jobPath(queue, id string) string {
	return "/jobs/" + url.PathEscape(queue) + "/" + url.PathEscape(id)
}

func count(n int64) string { return message.NewPrinter(language.English).Sprint(n) }

// number keeps three significant digits, or all those before the decimal point.
func number(value float64) string {
	if value >= 100 {
		return count(int64(math.Round(value)))
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

type unit struct {
	size float64
	name string
}

// inUnits uses the first of the units that the value fills, or else the last.
func inUnits(value float64, units ...unit) string {
	for len(units) > 1 && value < units[0].size {
		units = units[1:]
	}
	return number(value/units[0].size) + " " + units[0].name
}

func milliseconds(ms float64) string {
	return inUnits(ms, unit{86400e3, "d"}, unit{3600e3, "h"}, unit{60e3, "min"}, unit{1e3, "s"}, unit{1, "ms"})
}

func byteSize(size int64) string {
	return inUnits(float64(size), unit{1 << 30, "GB"}, unit{1 << 20, "MB"}, unit{1 << 10, "KB"}, unit{1, "B"})
}

// percent never rounds a part up to the whole.
func percent(part, whole int64) string {
	if whole == 0 {
		return "0%"
	}
	share := 100 * float64(part) / float64(whole)
	if part < whole {
		share = min(share, 99.9)
	}
	return number(share) + "%"
}

// clip cuts the middle out of a text that is too long for a page.
func clip(maxBytes int, text string) string {
	if len(text) > maxBytes {
		text = fmt.Sprintf("%s\n[… %s not shown …]\n%s", text[:maxBytes/2], byteSize(int64(len(text)-maxBytes)), text[len(text)-maxBytes/2:])
	}
	return strings.ToValidUTF8(text, "\ufffd")
}
