package stale

import (
	"slices"
	"time"
)

func (r *read) keep(url, key Key, a *answer) {
	r.share(url, key, a)
	r.store.put(key, a, r.TTL)
}

// confirm restarts the TTL of the copy that a 304 names.
func (r *read) confirm(now time.Duration) {
	a, upstream := r.newest(), r.outcome.Header
	if a == nil || now-a.received < renewal || upstream.Get("Etag") == "" || upstream.Get("Etag") != a.Header.Get("Etag") {
		return
	}
	renewed := *a
	renewed.began, renewed.received, renewed.Header = r.began, now, a.Header.Clone()
	sent := view{r.tee.Header(), r.preset.fields}
	for _, name := range [...]string{"Cache-Control", "Date", "Expires", "Age"} {
		if values := sent.values(name); len(values) > 0 {
			renewed.Header[name] = slices.Clone(values)
		}
	}
	var ok bool
	renewed.terms, ok = termsOf(view{header: renewed.Header}, upstream, r.x.ProxyConfig())
	delete(renewed.Header, "Age")
	if !ok || renewed.Shape != a.Shape {
		r.supersede()
	} else if url := r.question.urlKey(); r.store.pageFor(url, r.began, r.TTL) == a.page {
		r.keep(url, r.question.keyFor(a.Shape), &renewed)
	}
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
