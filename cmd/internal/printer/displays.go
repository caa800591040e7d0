package printer

import (
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

// pictureTypes are in order of preference, each with its files' extension.
var pictureTypes = [][2]string{{"image/png", "png"}, {"image/jpeg", "jpg"}, {"image/gif", "gif"}, {"image/webp", "webp"}, {"image/svg+xml", "svg"}}

// picture returns a display as a file, if it is a picture. Displays count from 1.
func picture(number int, display jobs.Display) (file jobs.Artifact, found bool) {
	for _, kind := range pictureTypes {
		content, err := []byte(display[kind[0]]), error(nil)
		if kind[1] != "svg" {
			content, err = base64.StdEncoding.DecodeString(display[kind[0]])
		}
		if err == nil && len(content) > 0 {
			return jobs.Artifact{Path: fmt.Sprintf("display-%d.%s", number, kind[1]), Size: int64(len(content)), Base64: content}, true
		}
	}
	return file, false
}

// Pictures returns the pictures that a context showed, under the names that Finish gives them.
func Pictures(result jobs.Result) (files []jobs.Artifact) {
	for i, display := range result.Displays {
		if file, found := picture(i+1, display); found {
			files = append(files, file)
		}
	}
	return files
}

// printDisplays prints what a context showed as text, and names the rest.
func (p *Printer) printDisplays(result jobs.Result) {
	for i, display := range result.Displays {
		text, hasText := display["text/plain"]
		if file, found := picture(i+1, display); found {
			p.Note("it shows a picture: %s, %d bytes", file.Path, file.Size)
		} else if hasText {
			p.write(source{stream: jobs.FrameStdout}, []byte(strings.TrimSuffix(text, "\n")+"\n"))
		} else {
			p.Note("it shows %.200s, which --json prints", strings.Join(slices.Sorted(maps.Keys(display)), " or "))
		}
	}
	if cell := result.Cell; cell != nil && cell.DisplaysDropped > 0 {
		p.Note("%d more displays are left out, as they passed their limit", cell.DisplaysDropped)
	}
	if cell := result.Cell; cell != nil && cell.Lost {
		p.Note("the context's interpreter has ended, and its variables with it")
	}
}
