package broker

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"io"
	"time"

	"github.com/sandpit-run/sandpit/jobs/jsonstream"
)

// encode writes a small value's JSON without HTML escapes, which would swell source code and output.
func encode(value any) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	return bytes.TrimSuffix(buffer.Bytes(), []byte("\n")), nil
}

// document writes the same bytes each time that it is called, so they need never be held.
type document func(io.Writer) error

func jsonOf(value any) document {
	return func(to io.Writer) error { return jsonstream.Encode(to, value, false) }
}

// putDocument stores content under a name made from its hash, so a repeat replaces nothing that a reader needs.
func (b *Broker) putDocument(ctx context.Context, kind ObjectKind, queue, id string, content document, size int64) (string, error) {
	hash := sha256.New()
	if err := content(hash); err != nil {
		return "", err
	}
	// The hour in the name keeps a repeated job from using an object that is about to expire.
	name := kind.Name(id, time.Now().UTC().Format("2006010215-")+hex.EncodeToString(hash.Sum(nil)[:12]))
	// A refused upload can leave its name without its content.
	present, presentSize, err := b.OpenObject(ctx, queue, name)
	if err == nil && presentSize != size {
		err = ErrObjectDamaged
	} else if err == nil {
		_, err = io.Copy(io.Discard, present)
	}
	if !isLost(err) {
		return name, err
	}
	reader, writer := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		// Each read of the pipe becomes a chunk, and each chunk costs the server a sync.
		chunks := bufio.NewWriterSize(writer, 512<<10)
		err := content(chunks)
		if err == nil {
			err = chunks.Flush()
		}
		writer.CloseWithError(err)
	}()
	err = b.PutObject(ctx, queue, name, reader)
	_ = reader.Close() // This stops the writer, and cannot fail.
	<-written
	return name, err
}
