// Package sender tells a worker which token a gateway sent something for. Whoever may publish to NATS can set any header,
// so the gateway signs with a key that the token has in the database, and the statement that makes the row checks the signature there.
package sender

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"
)

// Header carries a signature, on a job's message and on a request to a live sandbox.
const Header = "Sandpit-Token"

// Scope is a digest of the one thing that a signature holds for.
type Scope [sha256.Size]byte

func scope(kind, queue, id string) Scope { return sha256.Sum256([]byte(kind + " " + queue + " " + id)) }

// Job is the scope of one job.
func Job(queue, id string) Scope { return scope("job", queue, id) }

// Processes is the scope of the processes of a live sandbox, whose ids are not known beforehand.
func Processes(queue, sandbox string) Scope { return scope("processes", queue, sandbox) }

// Creation is the scope of making a live sandbox.
func Creation(queue, sandbox string) Scope { return scope("creation", queue, sandbox) }

// Key signs for a token. The zero value signs nothing.
type Key struct {
	TokenID string
	Secret  []byte
}

// Sign gives "<token id>.<sum>", or "". Postgres has no HMAC without an extension, and a plain hash is as good for input of a fixed length.
func (k Key) Sign(scope Scope) string {
	if len(k.Secret) == 0 {
		return ""
	}
	sum := sha256.Sum256(slices.Concat(k.Secret, scope[:]))
	return k.TokenID + "." + hex.EncodeToString(sum[:])
}

type contextKey struct{}

// NewContext has all that is sent under the context signed with the key.
func NewContext(ctx context.Context, key Key) context.Context {
	return context.WithValue(ctx, contextKey{}, key.Sign)
}

// Relay is NewContext for a process that has no key, but was sent the signature for the one thing that it is to do.
func Relay(ctx context.Context, signature string) context.Context {
	return context.WithValue(ctx, contextKey{}, func(Scope) string { return signature })
}

// Sign is Key.Sign with the context's key, if it has one.
func Sign(ctx context.Context, scope Scope) string {
	if sign, ok := ctx.Value(contextKey{}).(func(Scope) string); ok {
		return sign(scope)
	}
	return ""
}

// Proof is a signature that has not been checked. It holds if Sum is the SHA-256 of the token's secret and then Scope.
type Proof struct {
	TokenID    string
	Scope, Sum []byte
}

// Read takes a signature apart. One that is malformed gives a proof that holds for no token.
func Read(signature string, scope Scope) Proof {
	const longest = 256
	id, digits, _ := strings.Cut(signature, ".")
	sum, err := hex.DecodeString(digits)
	if err != nil || len(sum) != sha256.Size || len(signature) > longest {
		return Proof{}
	}
	return Proof{TokenID: id, Scope: scope[:], Sum: sum}
}
