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
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

var imageTag = regexp.MustCompile(`[:@][^/]*$`)

func parsePages() map[string]*template.Template {
	formats := template.FuncMap{
		"count": count, "ms": milliseconds, "bytes": byteSize, "number": number, "percent": percent, "clip": clip, "jobPath": jobPath,
		"seconds": func(s float64) string { return milliseconds(s * 1000) },
		"when":    func(at time.Time) string { return at.UTC().Format(time.DateTime) },
		"ago": func(at time.Time) string {
			return milliseconds(max(time.Since(at).Round(time.Second).Seconds(), 0) * 1000)
		},
		"untagged": func(image string) string { return imageTag.ReplaceAllString(image, "") },
		"join":     strings.Join,
	}
	pages := map[string]*template.Template{}
	for _, name := range []string{"login", "problem", "overview", "history", "queue", "job", "limits"} {
		pages[name] = template.Must(template.New("layout.html").Funcs(formats).ParseFS(files, "pages/layout.html", "pages/parts.html", "pages/"+name+".html"))
	}
	return pages
}

// frame is what the layout is given. A page's own template is given Page.
type frame struct {
	Name, Title string
	Admitted    bool
	FormKey     string
	Page        any
}

// render writes nothing unless the whole page can be made.
func (d *dashboard) render(v *visit, status int, name, title string, page any) error {
	var body bytes.Buffer
	if err := d.pages[name].Execute(&body, frame{name, title, v.admitted, v.formKey, page}); err != nil {
		return err
	}
	v.writer.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.writer.WriteHeader(status)
	_, _ = body.WriteTo(v.writer) // It fails only when the visitor has left.
	return nil
}

func jobPath(queue, id string) string {
	return "/jobs/" + url.PathEscape(queue) + "/" + url.PathEscape(id)
}

func count(n int64) string { return message.NewPrinter(language.English).Sprint(n) }

// number keeps three digits, or all those before the point.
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
func clip(most int, text string) string {
	if len(text) > most {
		text = fmt.Sprintf("%s\n[… %s not shown …]\n%s", text[:most/2], byteSize(int64(len(text)-most)), text[len(text)-most/2:])
	}
	return strings.ToValidUTF8(text, "\ufffd")
}
