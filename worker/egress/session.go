package egress

import (
	"slices"
	"sync"

	"github.com/sandpit-run/sandpit/jobs"
)

// maxRecords applies to allowed and to denied records, each, so a flood of one kind cannot hide the other.
const maxRecords = 100

// Session holds one job to its caps, and records what it tried.
type Session struct {
	proxy         *Proxy
	operatorAllow []string

	mu          sync.Mutex
	connections int
	open        int
	bytes       int64
	records     []jobs.Egress
	dropped     int
}

// Records sums up the attempts that have ended, and counts those that found no room. Call it after the steps' end.
func (s *Session) Records() (records []jobs.Egress, dropped int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.records), s.dropped
}

func (s *Session) record(attempt jobs.Egress) {
	if s.proxy.observe != nil {
		s.proxy.observe(attempt)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	ofItsKind := 0
	for i := range s.records {
		known := &s.records[i]
		if known.Allowed != attempt.Allowed {
			continue
		}
		if known.Host == attempt.Host && known.Port == attempt.Port && known.Reason == attempt.Reason {
			known.Count++
			known.BytesSent += attempt.BytesSent
			known.BytesReceived += attempt.BytesReceived
			return
		}
		ofItsKind++
	}
	if ofItsKind >= maxRecords {
		s.dropped++
		return
	}
	s.records = append(s.records, attempt)
}

// admit takes a place for one connection. Unless it refuses, call release afterwards.
func (s *Session) admit() *verdict {
	limits := s.proxy.limits
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.bytes >= limits.Bytes:
		return denied(ReasonByteLimit, "the job has used its limit of %d bytes of network traffic", limits.Bytes)
	case s.connections >= limits.Connections:
		return denied(ReasonConnectionLimit, "the job has used its limit of %d connections", limits.Connections)
	case s.open >= limits.Open:
		return denied(ReasonConnectionLimit, "the job is at its limit of %d open connections", limits.Open)
	}
	s.connections++
	s.open++
	return nil
}

func (s *Session) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open--
}

// spend returns how many of the wanted bytes the job may still move.
func (s *Session) spend(wanted int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	granted := min(int64(wanted), s.proxy.limits.Bytes-s.bytes)
	s.bytes += granted
	return int(granted)
}
