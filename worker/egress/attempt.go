package egress

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

var errByteLimit = errors.New("the job's byte limit is reached")

// attempt is one tunnel or one plain request. It ends as exactly one record.
type attempt struct {
	session        *Session
	client         *clientConn
	to             target
	sent, received atomic.Int64
	verdict        atomic.Pointer[verdict]
}

// settle keeps the first verdict: later ones are its consequences.
func (a *attempt) settle(v *verdict) { a.verdict.CompareAndSwap(nil, v) }

func (a *attempt) record() {
	record := jobs.Egress{
		Host: a.to.host, Port: a.to.port, Allowed: true, Reason: ReasonAllowed, Count: 1,
		BytesSent: a.sent.Load(), BytesReceived: a.received.Load(),
	}
	if v := a.verdict.Load(); v != nil {
		record.Allowed, record.Reason = v.allowed, v.reason
	}
	a.session.record(record)
}

// originConn is the outward connection of an attempt, held to the job's byte and idle limits.
type originConn struct {
	net.Conn
	attempt *attempt

	mu      sync.Mutex
	stopped bool
	idle    *time.Timer
}

func (a *attempt) meter(conn net.Conn) *originConn {
	origin := &originConn{Conn: conn, attempt: a}
	origin.mu.Lock()
	defer origin.mu.Unlock()
	origin.idle = time.AfterFunc(a.session.proxy.limits.Idle, func() { origin.cut(ReasonIdleTimeout) })
	return origin
}

func (o *originConn) Read(data []byte) (int, error) {
	n, err := o.Conn.Read(data)
	granted := o.spend(n, &o.attempt.received)
	if granted < n {
		o.cut(ReasonByteLimit)
		return granted, errByteLimit
	}
	return n, err
}

func (o *originConn) Write(data []byte) (int, error) {
	granted := o.spend(len(data), &o.attempt.sent)
	n, err := o.Conn.Write(data[:granted])
	if granted < len(data) {
		o.cut(ReasonByteLimit)
		return n, errByteLimit
	}
	return n, err
}

func (o *originConn) spend(wanted int, counter *atomic.Int64) int {
	granted := o.attempt.session.spend(wanted)
	counter.Add(int64(granted))
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.stopped {
		o.idle.Reset(o.attempt.session.proxy.limits.Idle)
	}
	return granted
}

// cut ends an attempt that ran into a limit. The client is closed too, as it may be the side that is stuck.
func (o *originConn) cut(reason string) {
	o.attempt.settle(&verdict{reason: reason, allowed: true})
	o.attempt.client.abort()
	o.stop()
}

func (o *originConn) stop() {
	o.mu.Lock()
	o.stopped = true
	o.idle.Stop()
	o.mu.Unlock()
	_ = o.Close()
}
