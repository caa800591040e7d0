package docker

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/cli/cli/config"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"
	dockerclient "github.com/docker/docker/client"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/client"
	"github.com/sandpit-run/sandpit/runtimes/images"
)

// parallelPulls is how many images an engine pulls at once.
const parallelPulls = 4

var errLargeDownload = errors.New("the download is too large")

// parseName gives the full name, with either a tag or a digest.
func parseName(ref string) (reference.Named, error) {
	name, err := reference.ParseDockerRef(ref)
	if err != nil {
		return nil, fmt.Errorf("%w: %.300q is not the name of an image", runtimes.ErrBadImage, ref)
	}
	return name, nil
}

// fullName is the same for all spellings of a name.
func fullName(ref string) string {
	if name, err := parseName(ref); err == nil {
		return name.String()
	}
	return ref
}

// pull goes on if ctx ends, as a large image may take longer than any one caller waits.
func (e *Engine) pull(ctx context.Context, ref string) error {
	name, err := parseName(ref)
	if err != nil {
		return err
	}
	done := e.pulls.DoChan(name.String(), func() (any, error) {
		ctx, cancel := context.WithTimeout(e.life, e.config.PullTimeout)
		defer cancel()
		err := e.pullInTurn(ctx, name)
		if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			err = fmt.Errorf("pull %s: it took over %v (SANDPIT_IMAGE_PULL_TIMEOUT)", name, e.config.PullTimeout)
		}
		return nil, err
	})
	select {
	case result := <-done:
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *Engine) pullInTurn(ctx context.Context, name reference.Named) error {
	ref := name.String()
	unlock, err := images.LockPull(ctx, ref)
	if err != nil {
		return fmt.Errorf("pull %s: %w", ref, err)
	}
	defer unlock()
	if err := e.pullTurns.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.pullTurns.Release(1)
	if present, err := e.HasImage(ctx, ref); present || err != nil {
		return err
	}
	before, err := e.client.ImageList(ctx, image.ListOptions{})
	if err != nil {
		return e.failed("list images", err)
	}

	e.config.Log.Info("pulling an image", "image", ref)
	// Like the docker command, it goes on without a login that cannot be read, as the image may need none.
	login, loginErr := e.login(ctx, reference.Domain(name))
	encoded, err := registry.EncodeAuthConfig(login)
	if err != nil {
		return err
	}
	progress, err := e.client.ImagePull(ctx, ref, image.PullOptions{RegistryAuth: encoded})
	if err == nil {
		err = awaitProgress(progress, e.config.PullBytes)
	}
	if err != nil {
		return e.explainPull(ref, err, login, loginErr)
	}
	return e.markPulled(ctx, ref, before)
}

// login reads the file anew for each pull, as tokens expire. Its errors quote neither the file nor a helper, whose words may be secret.
func (e *Engine) login(ctx context.Context, domain string) (registry.AuthConfig, error) {
	text, err := os.ReadFile(e.config.Credentials)
	if errors.Is(err, fs.ErrNotExist) {
		return registry.AuthConfig{}, nil
	} else if err != nil {
		return registry.AuthConfig{}, err
	}
	file, err := config.LoadFromReader(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff"))))
	if err != nil {
		return registry.AuthConfig{}, fmt.Errorf("%s is malformed", e.config.Credentials)
	}
	if domain == "docker.io" {
		domain = "https://index.docker.io/v1/" // That is where `docker login` keeps it.
	}
	// The library cannot stop a helper that hangs.
	answer := make(chan registry.AuthConfig, 1)
	go func() {
		defer close(answer)
		if found, err := file.GetAuthConfig(domain); err == nil {
			answer <- registry.AuthConfig{
				Username: found.Username, Password: found.Password, IdentityToken: found.IdentityToken, RegistryToken: found.RegistryToken, ServerAddress: domain,
			}
		}
	}()
	select {
	case login, answered := <-answer:
		if answered {
			return login, nil
		}
	case <-ctx.Done():
	}
	return registry.AuthConfig{}, fmt.Errorf("the credential helper that %s names is missing or has failed", e.config.Credentials)
}

// Docker passes most of a registry's refusals on as text alone. No image's name within that text can match.
var (
	wrongPlatform = regexp.MustCompile(`no matching manifest|no match for platform|cannot be used on this platform`)
	denied        = regexp.MustCompile(`access denied|(^|: )(unauthorized|denied)(: |$)|no basic auth credentials|401 Unauthorized|403 Forbidden`)
	unknown       = regexp.MustCompile(`manifest unknown|name unknown|: not found$`)
	notAnImage    = regexp.MustCompile(`unsupported media type|Encountered remote .* when fetching`)
	// urlQuery can hold an account's name, or a signature.
	urlQuery = regexp.MustCompile(`\?[^\s"]+`)
)

// explainPull tells the image's faults from ours. It never wraps Docker's error, which may quote credentials.
func (e *Engine) explainPull(ref string, err error, login registry.AuthConfig, loginErr error) error {
	text := err.Error()
	isDenied := denied.MatchString(text) || errdefs.IsUnauthorized(err) || errdefs.IsPermissionDenied(err)
	isUnknown := unknown.MatchString(text) || errdefs.IsNotFound(err)
	switch {
	case dockerclient.IsErrConnectionFailed(err):
		return e.failed("pull "+ref, err)
	case errors.Is(err, errLargeDownload):
		return fmt.Errorf("%w: the download of %s is larger than the limit of %d MB", runtimes.ErrBadImage, ref, e.config.PullBytes>>20)
	case wrongPlatform.MatchString(text):
		return fmt.Errorf("%w: %s is not made for this host's system or processor", runtimes.ErrBadImage, ref)
	case notAnImage.MatchString(text):
		return fmt.Errorf("%w: %s is not a container image", runtimes.ErrBadImage, ref)
	case (isDenied || isUnknown) && loginErr != nil:
		return fmt.Errorf("pull %s: it may need the worker's login, but %w", ref, loginErr)
	case isDenied:
		return fmt.Errorf("%w: the registry denies access to %s; check the name, or have the operator run `docker login` for the worker", runtimes.ErrBadImage, ref)
	case isUnknown:
		return fmt.Errorf("%w: %s does not exist in its registry", runtimes.ErrBadImage, ref)
	}
	basic := base64.StdEncoding.EncodeToString([]byte(login.Username + ":" + login.Password))
	for _, secret := range slices.DeleteFunc([]string{basic, login.Password, login.IdentityToken, login.RegistryToken}, func(s string) bool { return s == "" }) {
		text = strings.ReplaceAll(text, secret, "[hidden]")
	}
	return fmt.Errorf("pull %s: %s", ref, client.Printable(urlQuery.ReplaceAllString(text, "")))
}
