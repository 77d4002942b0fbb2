package testkit

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"
)

// LogEntry is one line of Caddy's log.
type LogEntry struct {
	Level   string `json:"level"`
	Logger  string `json:"logger"`
	Msg     string `json:"msg"`
	Breaker string `json:"breaker"`
	Route   string `json:"route"`
	Key     string `json:"key"`
	Cause   string `json:"cause"`
	// Line is the whole line, for the other fields.
	Line string `json:"-"`
}

// Output is all that Caddy has printed since it last started.
func (c *Caddy) Output() string {
	out, _ := os.ReadFile(c.logPath) // empty if Caddy never started
	return string(out)
}

// Logs returns the JSON lines of Output.
func (c *Caddy) Logs() []LogEntry {
	var entries []LogEntry
	for line := range strings.Lines(c.Output()) {
		entry := LogEntry{Line: line}
		if json.Unmarshal([]byte(line), &entry) == nil {
			entries = append(entries, entry)
		}
	}
	return entries
}

// Logged returns the entries whose message contains text.
func (c *Caddy) Logged(text string) []LogEntry {
	return slices.DeleteFunc(c.Logs(), func(e LogEntry) bool { return !strings.Contains(e.Msg, text) })
}

var crash = regexp.MustCompile(`(?m)WARNING: DATA RACE|^panic: |^fatal error: |panic serving`)

// plumbing matches the frames by which Caddy gets from one handler to the next. They
// would push a race's second stack out of the report.
var plumbing = regexp.MustCompile(`(?m)^.*caddyhttp\.(HandlerFunc\.ServeHTTP|.*\.wrap(Route|Middleware)\.).*\n.*\n`)

func (c *Caddy) reportCrash() {
	c.t.Helper()
	out := c.Output()
	if at := crash.FindStringIndex(out); at != nil {
		c.t.Errorf("Caddy raced or panicked:\n%.16000s", plumbing.ReplaceAllString(out[at[0]:], ""))
	}
}

// logTail leaves out the admin endpoint's access log, which polling fills.
func (c *Caddy) logTail() string {
	lines := slices.DeleteFunc(strings.Split(c.Output(), "\n"), func(line string) bool {
		return strings.Contains(line, `"msg":"received request"`)
	})
	return strings.Join(lines[max(0, len(lines)-12):], "\n")
}
