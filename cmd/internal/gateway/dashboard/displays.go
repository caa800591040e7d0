package dashboard

import (
	"encoding/base64"
	"html/template"
	"maps"
	"net/http"
	"slices"

	"github.com/sandpit-run/sandpit/jobs"
)

// pictureTypes hold only pixels. SVG is markup, and so is shown as text.
var pictureTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

// displayView is one thing that a context showed: a picture or a text, and its other forms as source.
type displayView struct {
	Picture template.URL
	Text    string
	Others  []displayForm
}

// displayForm has no Source if the page has no room for it.
type displayForm struct {
	Type, Source string
	Size         int64
}

// viewDisplays cuts them short, as the whole page is held in memory after escaping.
func viewDisplays(displays []jobs.Display) (views []displayView) {
	const mostTextBytes = 16 << 10
	pictureBytes, textBytes := 8<<20, 256<<10
	for _, display := range displays {
		var view displayView
		for _, kind := range slices.Sorted(maps.Keys(display)) {
			content := display[kind]
			form := displayForm{Type: kind, Size: int64(len(content))}
			if !slices.Contains(pictureTypes, kind) {
				if text := clip(mostTextBytes, content); len(text) <= textBytes {
					form.Source, textBytes = text, textBytes-len(text)
				}
			} else if view.Picture == "" && len(content) <= pictureBytes {
				if view.Picture = pictureURL(kind, content); view.Picture != "" {
					pictureBytes -= len(content)
					continue
				}
			}
			if kind == "text/plain" && form.Source != "" {
				view.Text = form.Source
			} else {
				view.Others = append(view.Others, form)
			}
		}
		views = append(views, view)
	}
	return views
}

// pictureURL is empty unless the content is of its stated type.
func pictureURL(kind, encoded string) template.URL {
	content, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil || http.DetectContentType(content) != kind {
		return ""
	}
	return template.URL("data:" + kind + ";base64," + base64.StdEncoding.EncodeToString(content)) //nolint:gosec // The type is from our list, and the rest is base64.
}
