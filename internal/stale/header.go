package stale

import (
	"net/http"
	"slices"
	"strings"
)

// preset holds the response headers from before the layer, such as a request ID
// or CORS. They belong to one request, so they are no part of a copy.
type preset struct {
	fields []field
	room   [4]field
}

type field struct {
	name   string
	values []string
}

func (p *preset) note(header http.Header) {
	p.fields = p.room[:0]
	for name, values := range header {
		p.fields = append(p.fields, field{name, slices.Clip(values)})
	}
}

// restore undoes what failed attempts have added, such as a sticky cookie.
func (p *preset) restore(header http.Header) {
	clear(header)
	for _, f := range p.fields {
		header[f.name] = f.values
	}
}

// A view shows a response's header without what was preset.
type view struct {
	header http.Header
	preset []field
}

func (v view) values(name string) []string { return v.added(name, v.header[name]) }

func (v view) added(name string, values []string) []string {
	for _, f := range v.preset {
		if n := len(f.values); f.name == name && n <= len(values) && slices.Equal(values[:n], f.values) {
			return values[n:]
		}
	}
	return values
}

func (v view) first(name string) string {
	if values := v.values(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// isPerRequest reports whether a response header is about one exchange or its
// caller, and not about the content.
func isPerRequest(name string) bool {
	switch name {
	case "Set-Cookie", "Authentication-Info", "Proxy-Authenticate", "Proxy-Authentication-Info", "Proxy-Status",
		"Age", "Content-Length", "Server-Timing", "X-Runtime", "X-Response-Time":
		return true
	}
	return isTracing(name) || strings.HasPrefix(strings.TrimPrefix(name, "X-"), "Ratelimit")
}

// lasting returns the values of a response header that go into a copy of that shape.
func (r *read) lasting(s shape, sent view, name string, values []string) []string {
	// An extension header that the request had too is an echo of it. A private
	// copy may repeat it, if it serves only requests with the same value.
	isEcho := strings.HasPrefix(name, "X-") && len(r.x.R.Header[name]) > 0 && (s.Public || r.ignored.has(name))
	if isEcho || isPerRequest(name) {
		return nil
	}
	return sent.added(name, values)
}

// headerToKeep returns the copy's header, and whether that is earlier's very own.
func (r *read) headerToKeep(sent view, earlier *answer) (header http.Header, same bool) {
	if earlier != nil && r.sameHeader(sent, earlier.Header) {
		return earlier.Header, true
	}
	header = make(http.Header, len(sent.header))
	for name, values := range sent.header {
		if values = r.lasting(r.tee.terms.Shape, sent, name, values); len(values) > 0 {
			header[name] = slices.Clone(values)
		}
	}
	return header, false
}

func (r *read) sameHeader(sent view, kept http.Header) bool {
	count := 0
	for name, values := range sent.header {
		if values = r.lasting(r.tee.terms.Shape, sent, name, values); len(values) > 0 {
			if count++; !slices.Equal(values, kept[name]) {
				return false
			}
		}
	}
	return count == len(kept)
}
