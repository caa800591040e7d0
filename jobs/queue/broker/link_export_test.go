package broker

import (
	"context"
	"net"
	"time"
)

const (
	LinksPerSandbox = linksPerSandbox
	LinksAssured    = linksAssured
	LinkPageBytes   = linkPageBytes
)

// LinkLimits stands in for a worker's.
type LinkLimits struct{ limits linkLimits }

func NewLinkLimits(links, pages int64, idle time.Duration) *LinkLimits {
	return &LinkLimits{linkLimits{links: allowance{most: links}, pages: allowance{most: pages}, idle: idle}}
}

func (l *LinkLimits) Listen(b *Broker, id string) (net.Listener, error) {
	return b.listenWithin("q", id, func() bool { return true }, &l.limits)
}

func (l *LinkLimits) Used() (links, pages int64) {
	return l.limits.links.used.Load(), l.limits.pages.used.Load()
}

// PatientDialer makes links that outlast that much silence or absence.
type PatientDialer struct {
	Broker   *Broker
	Patience time.Duration
}

func (d PatientDialer) DialSandbox(ctx context.Context, queue, id string) (net.Conn, error) {
	return d.Broker.dialWithin(ctx, queue, id, d.Patience, d.Patience)
}

// OpenRequest is what a dialer sends first.
func OpenRequest(id byte) []byte { return linkMessage{code: opOpen, id: linkID{id}}.encode(nil, 0) }

// WriteRequest and ReadRequest are for a dialer that keeps no rules.
func WriteRequest(id byte, offset int64, data []byte) []byte {
	return append(linkMessage{code: opWrite, id: linkID{id}, offset: offset}.encode(nil, 0), data...)
}

func ReadRequest(id byte, offset int64) []byte {
	return linkMessage{code: opRead, id: linkID{id}, offset: offset, room: 1 << 30}.encode(nil, 0)
}
