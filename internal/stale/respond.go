package stale

import (
	"bytes"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/internal/attempt"
)

// respond answers with a, in place of the failure o.
func (r *read) respond(a *answer, o *attempt.Outcome) error {
	w, request := attempt.WholeWriter{ResponseWriter: r.x.W}, r.x.R
	header := w.Header()
	r.preset.restore(header)
	delete(header, "Server") // as the proxy does

	// The header directive edits values in place, so each answer needs its own.
	room := make([]string, 0, len(a.Header)+4)
	add := func(name string, values ...string) {
		start := len(room)
		room = append(append(room, header[name]...), values...)
		header[name] = room[start:len(room):len(room)]
	}
	for name, values := range a.Header {
		add(name, values...)
	}
	now := attempt.Now()
	if len(header["Date"]) == 0 { // as with FastCGI; the server would put today's
		add("Date", time.Now().Add(a.received-now).UTC().Format(http.TimeFormat))
	}
	age := a.age(now).Truncate(time.Second)
	delete(header, "Age")
	add("Age", wholeSeconds(age))
	add("Cache-Status", cacheStatus(o, a.Freshness-age))

	if conditions := conditionsOf(request); conditions != nil {
		if len(header["Content-Type"]) == 0 {
			header["Content-Type"] = nil // or ServeContent would guess one
		}
		modified, _ := http.ParseTime(a.Header.Get("Last-Modified"))
		http.ServeContent(w, &http.Request{Method: request.Method, Header: conditions}, "", modified, bytes.NewReader(a.Body))
		return nil
	}
	add("Content-Length", strconv.Itoa(len(a.Body)))
	w.WriteHeader(http.StatusOK)
	if request.Method == http.MethodHead {
		return nil
	}
	_, err := w.Write(a.Body)
	return err
}

// conditionsOf returns the headers that may get r less than the whole copy, or
// nil. Several ranges get all of it, since their parts could not be labelled
// with the copy's Content-Encoding.
func conditionsOf(r *http.Request) (conditions http.Header) {
	for _, name := range [...]string{"If-None-Match", "If-Modified-Since", "Range", "If-Range"} {
		value := strings.Join(r.Header[name], ",")
		if value == "" || name == "Range" && (r.Method != http.MethodGet || !strings.HasPrefix(value, "bytes=") || strings.Contains(value, ",")) {
			continue
		}
		if conditions == nil {
			conditions = make(http.Header)
		}
		conditions[name] = []string{value}
	}
	return conditions
}

// cacheStatus is our member of RFC 9211's list. It is a hit only if the request
// was not sent on.
func cacheStatus(o *attempt.Outcome, freshFor time.Duration) string {
	way := "fwd=stale"
	if freshFor > 0 {
		way = "fwd=bypass"
	}
	switch o.Kind {
	case attempt.Refused:
		way = "hit"
	case attempt.Answered:
		way += "; fwd-status=" + strconv.Itoa(o.Status)
	default:
	}
	return "caddy; " + way + "; ttl=" + wholeSeconds(freshFor) + "; detail=stale-if-error"
}

func wholeSeconds(d time.Duration) string { return strconv.FormatInt(int64(d/time.Second), 10) }
