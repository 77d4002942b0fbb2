package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// A propertyPage is one URL of the property test. Its body says who and what it is for.
type propertyPage struct {
	public, varies, gzips, declaresGzip, chunked bool
	padding                                      int

	mu      sync.Mutex
	state   string // "up", "down" or "cut"
	version int
	packer  *gzip.Writer
}

func (p *propertyPage) body(caller, language string) string {
	if p.public {
		caller = "anyone"
	}
	if !p.varies {
		language = "any"
	}
	return fmt.Sprintf("%-30s %-3s %04d %s end", caller, language, p.version, strings.Repeat("-", p.padding))
}

// callerOf finds the credential, whatever its header's name.
func callerOf(header http.Header) string {
	for name, values := range header {
		if strings.HasPrefix(values[0], "token-") {
			return name + ": " + values[0]
		}
	}
	return ""
}

func (p *propertyPage) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.state == "down" {
		replyBusy(w, r)
		return
	}
	if r.Method == http.MethodPut {
		p.version++
		return
	}
	body, header := []byte(p.body(callerOf(r.Header), r.Header.Get("Accept-Language"))), w.Header()
	header.Set("Content-Type", "text/plain")
	header.Set("Etag", fmt.Sprintf(`"%d"`, p.version))
	if p.public {
		header.Set("Cache-Control", "public")
	}
	if p.varies {
		header.Add("Vary", "Accept-Language")
	}
	if p.declaresGzip {
		header.Add("Vary", "Accept-Encoding")
	}
	if p.gzips && r.Header.Get("Accept-Encoding") == "gzip" {
		var packed bytes.Buffer
		p.packer.Reset(&packed)
		p.packer.Write(body)
		p.packer.Close()
		body = packed.Bytes()
		header.Set("Content-Encoding", "gzip")
	}
	if !p.chunked {
		header.Set("Content-Length", strconv.Itoa(len(body)))
	}
	flushText(w, string(body[:len(body)/2]))
	if p.state == "cut" {
		panic(http.ErrAbortHandler)
	}
	w.Write(body[len(body)/2:])
}

// check returns what is wrong with a stale answer, or "".
func (p *propertyPage) check(req *http.Request, resp testkit.Response) string {
	want, got := p.body(callerOf(req.Header), req.Header.Get("Accept-Language")), resp.Body
	encoding := resp.Header.Get("Content-Encoding")
	switch {
	case encoding != "" && encoding != req.Header.Get("Accept-Encoding"):
		return "an encoding that was not asked for"
	case resp.Status == http.StatusNotModified:
		if req.Header.Get("If-None-Match") == fmt.Sprintf(`"%d"`, p.version) {
			return ""
		}
		return "a 304 for another version"
	case req.Method == http.MethodHead:
		want = ""
	case resp.Status == http.StatusPartialContent && encoding != "":
		want, got = "\x1f\x8b", got[:2] // a range is of the encoded bytes
	case resp.Status == http.StatusPartialContent:
		want = want[:36]
	case encoding != "":
		unpacker, err := gzip.NewReader(strings.NewReader(got))
		if err != nil {
			return err.Error()
		}
		plain, err := io.ReadAll(unpacker)
		if err != nil {
			return err.Error()
		}
		got = string(plain)
	}
	if got != want {
		return fmt.Sprintf("%d bytes %.50q in place of %d bytes %.50q", len(got), got, len(want), want)
	}
	return ""
}

func TestStaleNeverLeaksOrMangles(t *testing.T) {
	t.Parallel()
	for name, directives := range map[string]string{"plain": "", "encode": "encode {\ngzip 1\n}\n"} {
		for seed := range uint64(3) {
			t.Run(fmt.Sprint(name, seed), func(t *testing.T) {
				t.Parallel()
				c, api := startAPI(t, siteOf(directives+staleBreaker()+"reverse_proxy $api"))
				random := rand.New(rand.NewPCG(seed, uint64(len(name))))
				served := make(map[int]int)
				for page := range 16 {
					walkPage(t, c, api, random, "/"+strconv.Itoa(page), served)
				}
				if served[200] < 50 || served[206] == 0 || served[304] == 0 {
					t.Errorf("too few stale answers to show anything: %v", served)
				}
			})
		}
	}
}

// walkPage sends random requests to a random page, and counts the stale answers by status.
func walkPage(t *testing.T, c *testkit.Caddy, api *testkit.Upstream, random *rand.Rand, target string, served map[int]int) {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	toss := func() bool { return random.IntN(2) == 0 }
	p := &propertyPage{public: toss(), varies: toss(), gzips: toss(), declaresGzip: toss(), chunked: toss(), padding: 1 << random.IntN(17)}
	p.packer, _ = gzip.NewWriterLevel(nil, gzip.BestSpeed) // a valid level
	api.Handle(p.ServeHTTP)
	credential := pick("Authorization", "Cookie", fmt.Sprintf("X-%x", random.Uint32()), fmt.Sprintf("K%x", random.Uint32()))

	for step := range 80 {
		method := "GET"
		headers := []string{
			pick("Dnt: 1", credential+": token-ada", credential+": token-bob", "Other: token-ada"),
			"Accept-Language: " + pick("de", "fr"),
			pick("Accept-Encoding: gzip", "Accept-Encoding: gzip", "Accept-Encoding: identity", "Dnt: 1"),
			"X-Request-Id: " + strconv.Itoa(step),
		}
		switch n := random.IntN(50); {
		case n == 0:
			method = "PUT"
		case n < 6:
			method = "HEAD"
		case n < 14:
			headers = append(headers, "Range: bytes=0-35")
		case n < 22:
			headers = append(headers, "If-None-Match: "+pick(`"0"`, `"1"`))
		}
		state := pick("up", "up", "up", "down", "down", "down", "cut")
		p.mu.Lock()
		p.state = state
		p.mu.Unlock()

		req := c.Request(method, target, "", headers...)
		resp, err := c.Try(req)
		if err != nil && state != "cut" {
			t.Fatalf("%s step %d: %v", target, step, err)
		}
		if !isStale(resp) {
			continue
		}
		served[resp.Status]++
		p.mu.Lock()
		fault := p.check(req, resp)
		p.mu.Unlock()
		if state == "up" {
			fault = "a copy while the upstream answers"
		}
		if fault != "" {
			t.Fatalf("%s step %d, %s %q of %+v: got %s", target, step, method, headers, p, fault)
		}
	}
}
