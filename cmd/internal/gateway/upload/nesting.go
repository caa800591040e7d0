package upload

// MaxDepth is far more than any request needs: a job nests five levels.
const MaxDepth = 32

// MaxValues is what a job may have. Decoded, a value takes many times the three bytes that it needs as text.
const MaxValues = 250_000

// nesting follows the depth of JSON, and counts its commas, as it streams by. It judges nothing else.
type nesting struct {
	depth, commas, seen int
	inString, escaped   bool
	// wide marks UTF-16, where any byte can be half of a letter. Only jobs.Decode reads that, and it stops at the first stray bracket.
	wide bool
}

func (n *nesting) tooDeep(chunk []byte) bool {
	for _, c := range chunk {
		if n.seen < 2 {
			n.seen++
			n.wide = n.wide || c == 0 || c >= 0xfe
		}
		switch {
		case n.wide:
			return false
		case n.escaped:
			n.escaped = false
		case n.inString:
			n.escaped, n.inString = c == '\\', c != '"'
		case c == '"':
			n.inString = true
		case c == ',':
			n.commas++
		case c == '[' || c == '{':
			if n.depth++; n.depth > MaxDepth {
				return true
			}
		case c == ']' || c == '}':
			n.depth = max(n.depth-1, 0)
		}
	}
	return false
}
