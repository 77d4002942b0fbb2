package stale

import (
	"net/http"
	"slices"
	"time"
)

func (r *read) keep(url, key Key, a *answer) {
	r.share(url, key, a)
	r.store.put(key, a, r.TTL)
}

// confirm restarts the TTL of the copy that a 304 names, and updates its header (RFC 9111, 4.3.4).
func (r *read) confirm(now time.Duration) {
	a, upstream := r.newest(), r.outcome.Header
	if a == nil || now-a.received < renewal || !sameVersion(upstream, a.Header) {
		return
	}
	renewed := *a
	renewed.began, renewed.received, renewed.Header = r.began, now, r.headerAfter304(a)
	var ok bool
	renewed.terms, ok = termsOf(view{header: renewed.Header}, upstream, r.x.ProxyConfig())
	delete(renewed.Header, "Age")
	if !ok || renewed.Shape != a.Shape {
		r.supersede()
	} else if url := r.question.urlKey(); r.store.pageFor(url, r.began, r.TTL) == a.page {
		r.keep(url, r.question.keyFor(a.Shape), &renewed)
	}
}

func sameVersion(notModified, kept http.Header) bool {
	validator := "Etag"
	if notModified.Get(validator) == "" {
		validator = "Last-Modified"
	}
	return notModified.Get(validator) != "" && notModified.Get(validator) == kept.Get(validator)
}

// headerAfter304 returns a's header with the fields of the 304, its Age included.
func (r *read) headerAfter304(a *answer) http.Header {
	header, sent := a.Header.Clone(), view{r.tee.Header(), r.preset.fields}
	// What may be meant for one caller stays out of a public copy.
	forItsCallers := !a.Shape.Public || parseCacheControl(sent.values("Cache-Control")).public
	for name, values := range sent.header {
		switch name {
		case "Cache-Control", "Date", "Expires", "Age":
			values = sent.added(name, values)
		case "Content-Encoding", "Content-Range": // the kept body's
			continue
		default:
			if !forItsCallers {
				continue
			}
			values = r.lasting(a.Shape, sent, name, values)
		}
		if len(values) > 0 {
			header[name] = slices.Clone(values)
		}
	}
	return header
}

// supersede removes the copies that would have served this request, which has
// got an answer that can't take their place. What only a signed-in caller is
// told leaves the public copy alone.
func (r *read) supersede() {
	url, header := r.question.urlKey(), r.question.request.Header
	p := r.store.page(url)
	signedIn := len(header["Authorization"]) > 0 || len(header["Cookie"]) > 0 || len(r.outcome.Header["Set-Cookie"]) > 0
	for _, s := range p.allShapes() {
		if s.Public && signedIn {
			continue
		}
		if _, was := r.store.cache.Invalidate(r.question.keyFor(s)); was && s.Public {
			r.unshare(url, p)
		}
	}
}
