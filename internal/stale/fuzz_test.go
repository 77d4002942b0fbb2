package stale

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"math/big"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// The grammar of RFC 9110, 5.6, and RFC 9111, 5.2.
const (
	token     = "[!#$%&'*+.^_`|~0-9A-Za-z-]+"
	directive = `(` + token + `)(?:=(?:(` + token + `)|"((?s:[^"\\]|\\.)*)"))?`
)

var (
	aToken         = regexp.MustCompile(token)
	aDirective     = regexp.MustCompile(directive)
	directivesOnly = regexp.MustCompile(`^[ \t,]*(?:` + directive + `(?:[ \t]*,[ \t,]*` + directive + `)*)?[ \t,]*$`)
	digitsOnly     = regexp.MustCompile(`^[0-9]+$`)
)

// byTheGrammar reads a well-formed line.
func byTheGrammar(line string) cacheControl {
	c := cacheControl{maxAge: unset, sMaxAge: unset, staleIfError: unset}
	for _, match := range aDirective.FindAllStringSubmatch(line, -1) {
		name, value := strings.ToLower(match[1]), match[2]+match[3]
		c.public, c.noStore = c.public || name == "public", c.noStore || name == "no-store"
		c.noReuse = c.noReuse || slices.Contains([]string{"private", "no-cache", "must-revalidate", "proxy-revalidate"}, name)
		var length time.Duration
		if digitsOnly.MatchString(value) {
			length = longest
			if n, _ := new(big.Int).SetString(value, 10); n.BitLen() < 32 {
				length = time.Duration(n.Int64()) * time.Second
			}
		}
		field := map[string]*time.Duration{"max-age": &c.maxAge, "s-maxage": &c.sMaxAge, "stale-if-error": &c.staleIfError}[name]
		if field != nil && (*field == unset || length < *field) {
			*field = length
		}
	}
	return c
}

// A well-formed line reads as the grammar has it, and no line hides a prohibition that follows it.
func FuzzCacheControl(f *testing.F) {
	for _, seed := range []string{
		`Public,max-age="5" , ,s-maxage=99999999999, max-age=7`, `stale-if-error=99999999999x`, `note="a\", public", no-cache="b"`,
		`max-age=0`, `a="`, `a=b"`, `a="b, public`, `"\",\",\",`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, line string) {
		if got, want := parseCacheControl([]string{line}), byTheGrammar(line); directivesOnly.MatchString(line) && got != want {
			t.Fatalf("%q reads as %+v, want %+v", line, got, want)
		}
		for _, end := range []string{", no-store", "; no-store", " no-store", `, no-store, b="c"`} {
			if !parseCacheControl([]string{line + end}).noStore && !strings.HasSuffix(line, `=`) {
				t.Fatalf("%q allows a copy", line+end)
			}
		}
		if parseCacheControl([]string{`a="` + strings.ReplaceAll(line, `"`, "") + ", public"}).public {
			t.Fatalf("an open quote and %q make a copy public", line)
		}
	})
}

func requestWith(header http.Header) *http.Request {
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.Header = header
	return r
}

// A copy never serves a request that differs in a header which Vary may mean.
func FuzzVary(f *testing.F) {
	for _, seed := range []string{"accept-language", "Accept, COOKIE,", "Accept Cookie", `"Cookie"`, "Accept;Cookie", "a, *"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, vary string) {
		i, names, first := newInstance(), aToken.FindAllString(vary, 8), http.Header{}
		i.header = http.Header{"Vary": {vary}}
		for _, name := range names {
			first.Set(name, "a")
		}
		i.do(requestWith(first), "for a")
		for _, name := range names {
			other := first.Clone()
			if other.Set(name, "b"); i.do(requestWith(other), "").Body.Len() > 0 {
				t.Fatalf("with Vary: %s, another %s got the copy", vary, name)
			}
		}
	})
}

// A copy is sent whole, or is left out or cut only as the request asks and the answer says.
func FuzzConditions(f *testing.F) {
	const body, tag = "0123456789", `"v1"`
	modified := time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	date := modified.Format(http.TimeFormat)
	f.Add(`"v0", W/"v1"`, "", "", "")
	f.Add(`"v0"`, date, "bytes=2-4", tag)
	f.Add("", date, "", "")
	f.Add("", "", "bytes=-3", date)
	f.Add("", "", "bytes=10-", "")
	f.Add("", "", "bytes=0-1,3-4", `"v0"`)
	f.Fuzz(func(t *testing.T, noneMatch, modifiedSince, ranges, ifRange string) {
		i := newInstance()
		i.header = http.Header{"Etag": {tag}, "Last-Modified": {date}, "Content-Encoding": {"br"}}
		i.call("GET", "/", body)
		w := i.do(requestWith(http.Header{"If-None-Match": {noneMatch}, "If-Modified-Since": {modifiedSince}, "Range": {ranges}, "If-Range": {ifRange}}), "")

		since, _ := http.ParseTime(modifiedSince)
		rangeDate, _ := http.ParseTime(ifRange)
		wantsPart := strings.HasPrefix(ranges, "bytes=") && (ifRange == "" || strings.Contains(ifRange, tag) || rangeDate.Unix() == modified.Unix())
		encoded, right := w.Header().Get("Content-Encoding") == "br", false
		switch w.Code {
		case http.StatusOK:
			right = encoded && w.Body.String() == body && noneMatch != tag
		case http.StatusNotModified:
			right = w.Body.Len() == 0 && (strings.Contains(noneMatch, tag) || strings.Contains(noneMatch, "*") || noneMatch == "" && !since.Before(modified))
		case http.StatusPartialContent:
			var from, to int
			_, err := fmt.Sscanf(w.Header().Get("Content-Range"), "bytes %d-%d/10", &from, &to)
			right = encoded && wantsPart && err == nil && w.Body.String() == body[from:to+1]
		case http.StatusRequestedRangeNotSatisfiable:
			right = !encoded && wantsPart
		}
		if length := w.Header().Get("Content-Length"); !right || length != "" && length != strconv.Itoa(w.Body.Len()) {
			t.Fatalf("got %d %q with %v", w.Code, w.Body, w.Header())
		}
	})
}

// Whatever another instance sends, a copy made of it is a well-formed answer, and one of this instance's own takes its place.
func FuzzParcel(f *testing.F) {
	sender := newInstance()
	sender.call("GET", "/", "theirs")
	for _, damage := range []func(*parcel){
		func(*parcel) {},
		func(p *parcel) { p.URL, p.Key = p.Key, p.URL },
		func(p *parcel) { p.SinceBegan = -time.Hour },
		func(p *parcel) { p.Terms.InitialAge = -time.Hour },
		func(p *parcel) { p.Header["Content-Length"] = []string{"1"} },
	} {
		var p parcel
		data := bytes.NewBuffer([]byte{version})
		if err := gob.NewDecoder(bytes.NewReader(sender.puts[0][1:])).Decode(&p); err != nil {
			f.Fatal(err)
		}
		if damage(&p); gob.NewEncoder(data).Encode(p) != nil {
			f.Fatal("no seed")
		}
		f.Add(data.Bytes())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		i := newInstance()
		i.Adopt(&i.settings, data, 0)
		if w := i.do(requestWith(http.Header{}), ""); len(w.Header()) > 0 {
			if !digitsOnly.MatchString(w.Header().Get("Age")) || !slices.Equal(w.Header()["Content-Length"], []string{strconv.Itoa(w.Body.Len())}) {
				t.Fatalf("the copy is %q with %v", w.Body, w.Header())
			}
		}
		i.call("GET", "/", "ours")
		i.wantCopy(t, "/", "ours")
	})
}
