// Package secrets keeps the values that the proxy adds to requests, encrypted with a key that is not in the database.
package secrets

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
	"github.com/sandpit-run/sandpit/worker/egress"
)

const (
	// MaxValueBytes is the size of the largest value.
	MaxValueBytes = 16 << 10
	maxHosts      = 64
	minKeyLength  = 32
)

// ErrWrongKey reports that no key opens what is stored.
var ErrWrongKey = errors.New("SANDPIT_SECRETS_KEY is not the key with which this deployment's secrets were encrypted")

// Store is what a Vault needs of Postgres.
type Store interface {
	SaveSecret(ctx context.Context, secret store.Secret) error
	Secrets(ctx context.Context, queue string) ([]store.Secret, error)
	NamedSecrets(ctx context.Context, queue string, names []string) ([]store.Secret, error)
	RemoveSecret(ctx context.Context, queue, name string) error
	ReencryptSecret(ctx context.Context, read store.Secret, encrypted []byte) error
	Authority(ctx context.Context) (store.Authority, error)
	SaveAuthority(ctx context.Context, read, next store.Authority) error
}

// Vault holds only the keys. It is safe for concurrent use.
type Vault struct {
	store Store
	keys  []cipher.AEAD
}

// New makes a vault whose first key encrypts, and all of whose keys decrypt.
func New(records Store, keys []string) (*Vault, error) {
	const advice = "`openssl rand -hex 32` makes one"
	if len(keys) == 0 {
		return nil, errors.New("SANDPIT_SECRETS_KEY is not set: give it the key that the workers have; " + advice)
	}
	v := &Vault{store: records}
	for _, key := range keys {
		if len(key) < minKeyLength {
			return nil, fmt.Errorf("SANDPIT_SECRETS_KEY: a key must be at least %d random characters, with no space or comma; %s", minKeyLength, advice)
		}
		derived, err := hkdf.Key(sha256.New, []byte(key), nil, "sandpit secrets", 32)
		if err != nil {
			return nil, err
		}
		block, err := aes.NewCipher(derived)
		if err != nil {
			return nil, err
		}
		gcm, err := cipher.NewGCMWithRandomNonce(block)
		if err != nil {
			return nil, err
		}
		v.keys = append(v.keys, gcm)
	}
	return v, nil
}

func (v *Vault) encrypt(plain, boundTo []byte) []byte {
	return v.keys[0].Seal(nil, nil, plain, boundTo)
}

func (v *Vault) decrypt(encrypted, boundTo []byte) ([]byte, error) {
	for _, key := range v.keys {
		if plain, err := key.Open(nil, nil, encrypted, boundTo); err == nil {
			return plain, nil
		}
	}
	return nil, ErrWrongKey
}

// binding is all that decides where a value goes. With it as associated data, an edited row does not open.
func binding(secret store.Secret) []byte {
	text, _ := json.Marshal([]any{secret.Queue, secret.Name, secret.Hosts, secret.Header, secret.PlainHTTP}) // It is plain data.
	return text
}

// CheckBinding reports what is wrong with all of a secret but its value.
func CheckBinding(secret store.Secret) error {
	if len(secret.Hosts) == 0 || len(secret.Hosts) > maxHosts {
		return fmt.Errorf("a secret needs 1 to %d hosts", maxHosts)
	}
	for _, host := range secret.Hosts {
		if err := egress.CheckEntry(host); err != nil {
			return err
		}
	}
	return errors.Join(jobs.CheckQueue(secret.Queue), jobs.CheckSecret(secret.Name), egress.CheckHeader(secret.Header))
}

// CheckValue refuses what a header cannot carry, or what is invisible in one. No error repeats any of the value.
func CheckValue(value string) error {
	switch i := strings.IndexFunc(value, func(c rune) bool { return c < ' ' || c > '~' }); {
	case value == "":
		return errors.New("the value is empty")
	case len(value) > MaxValueBytes:
		return fmt.Errorf("the value is above the limit of %d KiB", MaxValueBytes>>10)
	case strings.ContainsAny(value, "\r\n"):
		return errors.New("the value has several lines, and a header can carry only one")
	case i >= 0:
		return fmt.Errorf("character %d of the value is not printable ASCII, as that of a header must be", utf8.RuneCountInString(value[:i])+1)
	}
	return nil
}

// Set adds a secret or replaces it.
func (v *Vault) Set(ctx context.Context, secret store.Secret, value string) error {
	if err := errors.Join(CheckBinding(secret), CheckValue(value)); err != nil {
		return err
	}
	if err := v.Check(ctx); err != nil {
		return err
	}
	secret.Encrypted = v.encrypt([]byte(value), binding(secret))
	return v.store.SaveSecret(ctx, secret)
}

// Check gives ErrWrongKey if the deployment has another key. The first call makes its authority, which every later key must open.
func (v *Vault) Check(ctx context.Context) error {
	_, err := v.authority(ctx)
	if errors.Is(err, store.ErrNotFound) {
		// Another caller may be first, with another key.
		if err = v.replaceAuthority(ctx, store.Authority{}); err == nil {
			_, err = v.authority(ctx)
		}
	}
	return err
}

func (v *Vault) authority(ctx context.Context) (*egress.Authority, error) {
	stored, err := v.store.Authority(ctx)
	if err != nil {
		return nil, err
	}
	key, err := v.decrypt(stored.Encrypted, stored.Certificate)
	if err != nil {
		return nil, err
	}
	return egress.ParseAuthority(stored.Certificate, key)
}

func (v *Vault) replaceAuthority(ctx context.Context, old store.Authority) error {
	certificate, key, err := egress.GenerateAuthority()
	if err != nil {
		return err
	}
	return v.store.SaveAuthority(ctx, old, store.Authority{Certificate: certificate, Encrypted: v.encrypt(key, certificate)})
}

// Rekey encrypts everything again with the first key, and can be repeated. What no key opens is an error, unless discard is
// set: such secrets are then removed, and such an authority is replaced.
func (v *Vault) Rekey(ctx context.Context, discard bool) (kept int, removed []store.Secret, err error) {
	all, err := v.store.Secrets(ctx, "")
	if err != nil {
		return 0, nil, err
	}
	for _, secret := range all {
		value, err := v.decrypt(secret.Encrypted, binding(secret))
		if err == nil {
			kept, err = kept+1, v.store.ReencryptSecret(ctx, secret, v.encrypt(value, binding(secret)))
		} else if discard {
			removed, err = append(removed, secret), v.store.RemoveSecret(ctx, secret.Queue, secret.Name)
		}
		if err != nil {
			return 0, nil, fmt.Errorf("the secret %s of the queue %s: %w", secret.Name, secret.Queue, err)
		}
	}
	// The authority comes last, so that no worker starts without the old key while a secret still needs it.
	stored, err := v.store.Authority(ctx)
	if errors.Is(err, store.ErrNotFound) {
		return kept, removed, nil
	} else if err != nil {
		return 0, nil, err
	}
	key, err := v.decrypt(stored.Encrypted, stored.Certificate)
	if err == nil {
		err = v.store.SaveAuthority(ctx, stored, store.Authority{Certificate: stored.Certificate, Encrypted: v.encrypt(key, stored.Certificate)})
	} else if discard {
		err = v.replaceAuthority(ctx, stored)
	}
	return kept, removed, err
}
