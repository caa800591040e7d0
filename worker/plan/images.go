package plan

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/distribution/reference"
)

// defaultImages starts the name of each image that Sandpit makes itself.
const defaultImages = "sandpit/"

// IsDefaultImage reports whether Sandpit builds the image itself.
func IsDefaultImage(image string) bool { return strings.HasPrefix(image, defaultImages) }

// imageID matches what Docker would take for an image's id, or for the start of one.
var imageID = regexp.MustCompile(`^(sha256:.*|[0-9a-f]{12,64})$`)

// parseImage reads a name as Docker does.
func parseImage(name string) (reference.Named, error) {
	if imageID.MatchString(name) {
		return nil, errors.New("it looks like an image's id, which means nothing on another host")
	}
	named, err := reference.ParseNormalizedNamed(name)
	if err != nil {
		return nil, errors.New("it must be like python:3.12 or registry.example.com/team/name:tag, and in lower case up to the tag")
	}
	// Otherwise one registry would have many names.
	if host := reference.Domain(named); host != strings.ToLower(host) {
		return nil, errors.New("it must be in lower case up to the tag")
	}
	return named, nil
}

// withOneVersion adds the tag latest to a name that has none, and drops a tag beside a digest, which alone decides what is pulled.
func withOneVersion(named reference.Named) reference.Named {
	full, err := reference.ParseDockerRef(named.String())
	if err != nil {
		return named
	}
	return full
}

// FullImageName gives a name with its registry, and its tag or digest. What is no name comes back as it is.
func FullImageName(name string) string {
	named, err := parseImage(name)
	if err != nil {
		return name
	}
	return withOneVersion(named).String()
}

// AllowImage gives an image's full name if the operator allows it.
// An error is a *jobs.InvalidError or a *NotOfferedError for that field.
func (o Offer) AllowImage(field, name string) (string, error) {
	named, err := parseImage(name)
	if err != nil {
		return "", invalid(field, "%.200q is not an image's name: %v", name, err)
	}
	if IsDefaultImage(reference.FamiliarName(named)) {
		return "", invalid(field, "%q is a name of Sandpit's own; language chooses among the default images", name)
	}
	named = withOneVersion(named)
	if !slices.ContainsFunc(o.ImageAllow, func(pattern string) bool { return matchesImage(pattern, named) }) {
		return "", notOffered(field, "the image %s is not among those that the operator allows (SANDPIT_IMAGE_ALLOW)", named)
	}
	return named.String(), nil
}

// CheckImagePattern checks an entry of Offer.ImageAllow.
func CheckImagePattern(pattern string) error {
	if _, err := compileImagePattern(pattern); err != nil {
		return fmt.Errorf("%q is not a pattern of images: %w", pattern, err)
	}
	return nil
}

func matchesImage(pattern string, image reference.Named) bool {
	expression, err := compileImagePattern(pattern)
	return err == nil && expression.MatchString(image.String())
}

// star stands in for * while a pattern is read as a name. Digits are valid in a host, a port, a path and a tag.
const star = "90817263"

// starredHost leaves no room for a star that could stretch a host's name into somebody else's.
var starredHost = regexp.MustCompile(`^(\*\.)?[^*]+(:\*)?$`)

// compileImagePattern gives an expression for full names. A star stays within the host, the port, the path or the tag.
func compileImagePattern(pattern string) (*regexp.Regexp, error) {
	pattern = strings.ReplaceAll(pattern, "**", "*")
	if pattern == "*" {
		return regexp.Compile("")
	}
	named, err := parseImage(strings.ReplaceAll(pattern, "*", star))
	if err != nil {
		return nil, err
	}
	host := strings.ReplaceAll(reference.Domain(named), star, "*")
	if !starredHost.MatchString(host) {
		return nil, errors.New("a host can have a star only as in *.example.com or example.com:*")
	}
	glob := func(part, anything string) string {
		return strings.ReplaceAll(regexp.QuoteMeta(part), star, anything)
	}
	version := "[:@].*"
	if digested, ok := named.(reference.Digested); ok {
		version = "@" + regexp.QuoteMeta(digested.Digest().String())
	} else if tagged, ok := named.(reference.Tagged); ok && tagged.Tag() != star {
		version = ":" + glob(tagged.Tag(), ".*")
	}
	return regexp.Compile("^" + glob(reference.Domain(named), "[^:/]+") + "/" + glob(reference.Path(named), "[^:@]*") + version + "$")
}
