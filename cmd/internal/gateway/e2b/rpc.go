package e2b

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"strconv"
	"time"
)

// The SDKs speak the Connect protocol, with messages in JSON.
const (
	unaryType  = "application/json"
	streamType = "application/connect+json"

	// In a stream each message follows a byte of flags and its length.
	envelopeBytes = 5
	flagEnd       = 2

	maxMessageBytes = 16 << 20
)

var rpcCodes = map[int]string{
	http.StatusBadRequest:            "invalid_argument",
	http.StatusUnauthorized:          "unauthenticated",
	http.StatusForbidden:             "permission_denied",
	http.StatusNotFound:              "not_found",
	http.StatusConflict:              "already_exists",
	http.StatusRequestEntityTooLarge: "invalid_argument",
	http.StatusTooManyRequests:       "resource_exhausted",
	http.StatusNotImplemented:        "unimplemented",
	http.StatusBadGateway:            "unavailable",
	http.StatusServiceUnavailable:    "unavailable",
	http.StatusGatewayTimeout:        "deadline_exceeded",
	http.StatusInsufficientStorage:   "resource_exhausted",
}

var errDeadline = refuse(http.StatusGatewayTimeout, "the timeout has passed")

type rpcError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func asRPCError(refusal *apiError) rpcError {
	return rpcError{cmp.Or(rpcCodes[refusal.Code], "internal"), refusal.Message}
}

// none is a message without fields.
type none struct{}

func (v *visit) checkType(wanted string) error {
	if given, _, _ := mime.ParseMediaType(v.Request.Header.Get("Content-Type")); given != wanted {
		return refuse(http.StatusUnsupportedMediaType, "Content-Type must be %s; binary messages are not supported", wanted)
	}
	return nil
}

// unary serves a procedure that has one reply.
func unary[Request any](act func(*visit, Request) (any, error)) func(*visit) error {
	return func(v *visit) error {
		var request Request
		if err := v.checkType(unaryType); err != nil {
			return err
		}
		if err := v.decodeLoosely(&request); err != nil {
			return err
		}
		reply, err := act(v, request)
		if err != nil {
			return err
		}
		return v.Reply(http.StatusOK, reply)
	}
}

// stream is the reply of a procedure that has many.
type stream struct {
	*visit
	// timeout is the caller's bound on the whole call, or 0.
	timeout time.Duration
}

// streamed serves a procedure with one request and many replies.
func streamed[Request any](act func(*stream, Request) error) func(*visit) error {
	return func(v *visit) error {
		if err := v.checkType(streamType); err != nil {
			return err
		}
		var request Request
		s := &stream{visit: v}
		err := s.read(&request)
		if err == nil {
			err = act(s, request)
		}
		if err == nil {
			return s.write(flagEnd, none{})
		}
		refusal := v.explain(err)
		if refusal == errGone && hasBegun(v.Call) {
			// The SDKs take a broken stream, and nothing else, as the cue to ask whether the sandbox still runs.
			return refusal
		}
		return s.write(flagEnd, map[string]rpcError{"error": asRPCError(refusal)})
	}
}

func (s *stream) read(request any) error {
	if text := s.Request.Header.Get("Connect-Timeout-Ms"); text != "" {
		ms, err := strconv.ParseUint(text, 10, 40)
		if err != nil {
			return invalid("Connect-Timeout-Ms must be a whole number")
		}
		s.timeout = time.Duration(ms) * time.Millisecond
	}
	return readEnvelope(s.Body(), request)
}

func readEnvelope(body io.Reader, request any) error {
	// A request of this kind holds a command at most, and the kernel takes 128 KiB for each of its words.
	const maxBytes = 2 << 20
	data, err := io.ReadAll(io.LimitReader(body, maxBytes+1))
	switch {
	case err != nil:
		return err
	case len(data) > maxBytes:
		return invalid("the request is larger than the limit of %d MiB", maxBytes>>20)
	case len(data) < envelopeBytes || data[0] != 0 || int(binary.BigEndian.Uint32(data[1:])) != len(data)-envelopeBytes:
		return invalid("the request must be one message, in an envelope and not compressed")
	}
	if err := json.Unmarshal(data[envelopeBytes:], request); err != nil {
		return invalid("the request cannot be read: %.200v", err)
	}
	return nil
}

// bounded ends with errDeadline once the caller's timeout has passed.
func (s *stream) bounded() (context.Context, context.CancelFunc) {
	if s.timeout == 0 {
		return context.WithCancel(s.Context())
	}
	return context.WithTimeoutCause(s.Context(), s.timeout, errDeadline)
}

func (s *stream) send(message any) error { return s.write(0, message) }

func (s *stream) write(flags byte, message any) error {
	if !hasBegun(s.Call) {
		s.Header().Set("Content-Type", streamType)
		s.Header().Set("X-Accel-Buffering", "no")
	}
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if _, err := s.Write(append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(data))), data...)); err != nil {
		return err
	}
	return s.FlushError()
}

// relay sends what next gives, until io.EOF, and keepalive whenever there has been nothing for a while.
// The caller must then make a next that still waits return.
func (s *stream) relay(ctx context.Context, keepalive any, next func() (any, error)) error {
	interval := 50 * time.Second
	if seconds, err := strconv.ParseUint(s.Request.Header.Get("Keepalive-Ping-Interval"), 10, 16); err == nil && seconds > 0 {
		interval = time.Duration(seconds) * time.Second
	}
	type item struct {
		message any
		err     error
	}
	items, stopped := make(chan item), make(chan struct{})
	defer close(stopped)
	go func() {
		for {
			message, err := next()
			select {
			case items <- item{message, err}:
			case <-stopped:
				return
			}
			if err != nil {
				return
			}
		}
	}()
	for {
		got := item{message: keepalive}
		select {
		case got = <-items:
		case <-time.After(interval):
		}
		switch {
		case got.err == io.EOF: //nolint:errorlint // Only the bare error is a clean end.
			return nil
		case got.err != nil && errors.Is(context.Cause(ctx), errDeadline):
			return errDeadline
		case got.err != nil:
			return got.err
		}
		if err := s.send(got.message); err != nil {
			return err
		}
	}
}
