package broker

import (
	"slices"
	"sync"
	"sync/atomic"
)

const linkPageBytes = 32 << 10

type linkPage [linkPageBytes]byte

var linkPages = sync.Pool{New: func() any { return new(linkPage) }}

// linkBuffer is a window on a stream. Its first page is always to be had, so that a link moves on however much others hold.
type linkBuffer struct {
	// budget lends the other pages.
	budget *allowance
	pages  []*linkPage
	// start is the offset in the stream of the first byte, which lies at head in the first page.
	start      int64
	head, size int
}

func (b *linkBuffer) end() int64 { return b.start + int64(b.size) }

// room is how much add would take just now.
func (b *linkBuffer) room() int {
	pages := max(len(b.pages), 1) + b.budget.left(linkWindowBytes/linkPageBytes)
	return min(pages*linkPageBytes, linkWindowBytes) - b.head - b.size
}

// add takes as much as fits.
func (b *linkBuffer) add(p []byte) (added int) {
	for added < len(p) {
		at := b.head + b.size
		if at == len(b.pages)*linkPageBytes {
			if at == linkWindowBytes || (at > 0 && !b.budget.take()) {
				break
			}
			b.pages = append(b.pages, linkPages.Get().(*linkPage))
		}
		n := copy(b.pages[at/linkPageBytes][at%linkPageBytes:], p[added:])
		added, b.size = added+n, b.size+n
	}
	return added
}

// peek copies the first bytes, and keeps them.
func (b *linkBuffer) peek(p []byte) (n int) {
	p = p[:min(len(p), b.size)]
	for n < len(p) {
		at := b.head + n
		n += copy(p[n:], b.pages[at/linkPageBytes][at%linkPageBytes:])
	}
	return n
}

func (b *linkBuffer) drop(n int) {
	b.start, b.head, b.size = b.start+int64(n), b.head+n, b.size-n
	spent := b.head / linkPageBytes
	b.head %= linkPageBytes
	if b.size == 0 {
		spent, b.head = len(b.pages), 0
	}
	for i, page := range b.pages[:spent] {
		linkPages.Put(page)
		if i < len(b.pages)-1 {
			b.budget.give()
		}
	}
	b.pages = slices.Delete(b.pages, 0, spent)
}

func (b *linkBuffer) clear() { b.drop(b.size) }

// allowance counts what is taken, also against a larger one unless that is nil.
type allowance struct {
	most  int64
	used  atomic.Int64
	whole *allowance
}

func (a *allowance) take() bool {
	if a == nil {
		return true
	}
	if a.used.Add(1) <= a.most && a.whole.take() {
		return true
	}
	a.used.Add(-1)
	return false
}

func (a *allowance) give() {
	for ; a != nil; a = a.whole {
		a.used.Add(-1)
	}
}

// left is how many of those wanted could be taken.
func (a *allowance) left(wanted int) int {
	for ; a != nil; a = a.whole {
		wanted = min(wanted, int(max(a.most-a.used.Load(), 0)))
	}
	return wanted
}
