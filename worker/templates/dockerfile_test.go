package templates

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/jobs"
)

var testImage = baseImage{env: map[string]string{"PATH": "/bin"}, dir: "/workspace"}

func stepsOf(t *testing.T, text string, args map[string]string, files *entry) ([]step, settings, error) {
	t.Helper()
	dockerfile, err := Parse(text, args)
	if err != nil {
		return nil, settings{}, err
	}
	return dockerfile.steps(t.Context(), testImage, settings{}, files)
}

func wantRefusal(t *testing.T, err error, want string) {
	t.Helper()
	if _, invalid := errors.AsType[*jobs.InvalidError](err); !invalid || !strings.Contains(err.Error(), want) {
		t.Errorf("got %.300v, want a refusal with %q", err, want)
	}
}

func TestARefusalNamesItsLine(t *testing.T) {
	const from = "# A comment.\nFROM sandpit/bash\n"
	doubling := "ENV A=12345678\n" + strings.Repeat("ENV A=$A$A\n", 60)
	for text, want := range map[string]string{
		"":                                      "line 1: file with no instructions",
		"ARG A\n":                               "line 1: there is no FROM",
		"RUN true\n" + from:                     "line 1: RUN comes before FROM",
		"ARG A\nFROM $A\n":                      "line 2: FROM $A is empty",
		"FROM --platform=linux/arm64 a\n":       "line 1: FROM --platform is not supported",
		"FROM a b\n":                            "line 1: FROM takes one name",
		from + "FROM b\n":                       "line 3: a second FROM",
		from + "RUN a \\\n  b\n\nCMD [\"x\"]\n": "line 6: CMD is not supported",
		from + "add a b\n":                      "line 3: ADD is not supported; use COPY",
		from + "RNU true\n":                     `line 3: "RNU" is not supported`,
		from + "ONBUILD RUN true\n":             `line 3: "ONBUILD" is not supported`,
		from + "RUN --mount=type=cache,dst=/a ls\n": "line 3: RUN --mount is not supported",
		from + "COPY --from=a b c\n":                "line 3: COPY --from is not supported",
		from + "COPY --chown a b\n":                 "line 3: COPY --chown needs a value",
		from + "COPY --chmod=u+x a b\n":             "line 3: --chmod must be an octal mode",
		from + "COPY --chown=-x a b\n":              "line 3: --chown must be a name",
		from + "COPY a\n":                           "line 3: COPY needs a source and a destination",
		from + "RUN true\nCOPY absent .\n":          `line 4: "absent" is not in the context`,
		from + "COPY [ .\n":                         `line 3: "[" is not a valid glob`,
		from + "RUN\n":                              "line 3: RUN needs an argument",
		from + "RUN []\n":                           "line 3: RUN needs an argument",
		from + "RUN [\"a\", 1]\n":                   "line 3: when using JSON array syntax",
		from + "RUN [\"a\", \"\\u0000\"]\n":         "line 3: RUN has a NUL",
		from + "RUN <<END\ntrue\n":                  "line 3: unterminated heredoc",
		from + "ENV A\n":                            "line 3: ENV must have two arguments",
		from + "ENV A=\"b\n":                        "line 3: failed to process",
		from + "ENV =b\n":                           `line 3: "" is not the name of a variable`,
		from + "ENV A=${B:?needed}\n":               "line 3: failed to process",
		from + "ENV A=${PATH//?/$PATH}\n":           "line 3: ${name/old/new}",
		from + doubling:                             "line 16: the variables come to more than",
		from + "USER $NOBODY\n":                     "line 3: USER must be a name",
		from + "WORKDIR /dev/shm\n":                 "line 3: /dev is no part of a template",
		from + "RUN echo caf\xe9\n":                 "line 3: is not text in UTF-8",
		from + "\nRUN " + strings.Repeat("a", 7e4):  "line 4: is longer than 60 KiB",
		from + strings.Repeat("RUN true\n", 101):    "line 103: the limit is 100",
		from + strings.Repeat("# padding\n", 11000): "larger than the limit of 100 KiB",
	} {
		_, _, err := stepsOf(t, text, nil, newFolder())
		wantRefusal(t, err, want)
	}
}

const sample = `ARG BASE=bash
ARG SHARED=global
from sandpit/$BASE AS only
ARG SHARED
ARG VERSION=1 UNSET TOOLS=$PATH/tools
ENV PATH=/opt/$VERSION:$PATH GREETING="héllo \"you\"" OLD=$GREETING
ENV LEGACY two words
WORKDIR app
WORKDIR ${UNSET:-src}
RUN make \
    # Between the lines.
    all
USER sandpit:staff
RUN ["echo", "$VERSION"]
RUN <<END
echo one
END
RUN cat << END >two
$VERSION
END
COPY <<-END /etc/note
	'$VERSION' $SHARED
	END
`

func TestADockerfileMeansWhatItDoesToDocker(t *testing.T) {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	must.Succeed(t, err)
	const variables = `GREETING=héllo "you" LEGACY=two words OLD= PATH=/opt/2:/bin SHARED=global TOOLS=/bin/tools VERSION=2`
	want := []string{
		`8 mkdir /workspace/app`, `9 mkdir /workspace/app/src`,
		`10 root ["/bin/sh" "-c" "make     all"]`,
		`14 sandpit:staff ["echo" "$VERSION"]`,
		`15 sandpit:staff ["/bin/sh" "-c" "echo one\n"]`,
		`18 sandpit:staff ["/bin/sh" "-c" "cat << END >two\n$VERSION\nEND"]`,
		`21 /etc/note END 644 "'2' global\n"`,
	}
	for form, text := range map[string]string{"plain": sample, "Windows": "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"), "UTF-16": wide} {
		steps, final, err := stepsOf(t, text, map[string]string{"VERSION": "2", "UNDECLARED": "x"}, newFolder())
		must.Succeed(t, err)
		var got []string
		for _, step := range steps {
			switch {
			case step.copy == nil:
				got = append(got, fmt.Sprintf("%d %s %q", step.line, step.user, step.argv))
			case len(step.copy.sources) == 0:
				got = append(got, fmt.Sprintf("%d mkdir %s", step.line, step.copy.to))
			default:
				got = append(got, fmt.Sprintf("%d %s %s", step.line, step.copy.to, strings.Join(copied(t, step), ", ")))
			}
		}
		if !slices.Equal(got, want) || strings.Join(steps[2].env, " ") != variables || steps[2].dir != "/workspace/app/src" {
			t.Errorf("%s: got\n%s\nwith %q in %s", form, strings.Join(got, "\n"), steps[2].env, steps[2].dir)
		}
		if kept := strings.Join(listed(final.env), " "); kept != `GREETING=héllo "you" LEGACY=two words OLD= PATH=/opt/2:/bin` || final.user != "sandpit:staff" {
			t.Errorf("%s: the template keeps %s, and the user %s", form, kept, final.user)
		}
	}
}

func TestOnlyUndeclaredArgumentsAreUnused(t *testing.T) {
	dockerfile, err := Parse(sample, map[string]string{"BASE": "a", "VERSION": "2", "UNSET": "", "VERSOIN": "2"})
	must.Succeed(t, err)
	if got := dockerfile.UnusedArgs(); !slices.Equal(got, []string{"VERSOIN"}) {
		t.Errorf("got %q", got)
	}
}

// copied lists the archive that a COPY sends to its sandbox.
func copied(t *testing.T, step step) (listing []string) {
	t.Helper()
	var archive strings.Builder
	must.Succeed(t, step.copy.writeArchive(&archive))
	for entries := tar.NewReader(strings.NewReader(archive.String())); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return listing
		}
		must.Succeed(t, err)
		content, err := io.ReadAll(entries)
		must.Succeed(t, err)
		switch header.Typeflag {
		case tar.TypeDir:
			listing = append(listing, header.Name+"/")
		case tar.TypeSymlink:
			listing = append(listing, header.Name+" -> "+header.Linkname)
		default:
			listing = append(listing, fmt.Sprintf("%s %o %q", header.Name, header.Mode, content))
		}
	}
}
