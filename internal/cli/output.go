package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"golang.org/x/text/width"

	"github.com/caddybreaker/caddy-breaker/internal/api"
)

// Keys come from strangers, and causes may quote an upstream. So everything is
// printed through this file, which escapes whatever could drive a terminal or
// reorder a line.

// escape replaces each rune that isn't printable. Ranging over text also
// replaces bytes that aren't UTF-8.
func escape(text string, escaped func(rune) string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(escaped(r))
		}
	}
	return out.String()
}

func printable(text string) string {
	return escape(text, func(r rune) string { return strings.Trim(strconv.QuoteRune(r), "'") })
}

// say prints a line of the result.
func (in *invocation) say(format string, args ...any) {
	fmt.Fprintln(in.OutOrStdout(), printable(fmt.Sprintf(format, args...)))
}

// note prints a line that a pipe shouldn't get.
func (in *invocation) note(format string, args ...any) {
	fmt.Fprintln(in.ErrOrStderr(), printable(fmt.Sprintf(format, args...)))
}

// printJSON prints one line. Package json leaves DEL, C1 controls and bidi overrides as they are.
func printJSON[T any](in *invocation, value T) error {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := fmt.Fprintln(in.OutOrStdout(), escape(strings.TrimSpace(line.String()), func(r rune) (units string) {
		for _, unit := range utf16.AppendRune(nil, r) {
			units += fmt.Sprintf(`\u%04x`, unit)
		}
		return units
	}))
	return err
}

// anyName stands for what a selector leaves out.
const anyName = "(any)"

// name quotes a breaker, route or key that could be misread without.
func name(text string) string {
	quoted := strconv.Quote(text)
	if text == "" || text == anyName || quoted[1:len(quoted)-1] != text || text != strings.TrimSpace(text) || strings.Contains(text, "  ") {
		return quoted
	}
	return text
}

// names returns a selector's breaker, route and key, as cells of a table.
func names(selected api.Selector) (cells []string) {
	for _, value := range []*string{selected.Breaker, selected.Route, selected.Key} {
		if value == nil {
			cells = append(cells, anyName)
		} else {
			cells = append(cells, name(*value))
		}
	}
	return cells
}

// shellWord quotes text for bash or zsh. Within its quotes there is never a
// quote or a lone backslash, so no other shell runs any of it either.
func shellWord(text string) string {
	if !strings.ContainsAny(text, `'\`) && printable(text) == text {
		return "'" + text + "'"
	}
	var word strings.Builder
	for _, b := range []byte(text) {
		if b < ' ' || b > '~' || b == '\'' || b == '\\' {
			fmt.Fprintf(&word, `\x%02x`, b)
		} else {
			word.WriteByte(b)
		}
	}
	return "$'" + word.String() + "'"
}

// maxPadding keeps one long key from pushing every row's cause off the screen.
const maxPadding = 48

// A table remembers its columns' widths, so that rows printed later line up too.
type table struct {
	out    io.Writer
	widths map[int]int
}

func (in *invocation) table() table { return table{in.OutOrStdout(), make(map[int]int)} }

func (t table) print(rows ...[]string) {
	for _, row := range rows {
		for i, cell := range row {
			row[i] = printable(cell)
			t.widths[i] = max(t.widths[i], min(columnsOf(row[i]), maxPadding))
		}
	}
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			line.WriteString(cell + strings.Repeat(" ", max(t.widths[i]-columnsOf(cell), 0)+2))
		}
		fmt.Fprintln(t.out, strings.TrimRight(line.String(), " "))
	}
}

// columnsOf is how wide text is in a terminal.
func columnsOf(text string) (columns int) {
	for _, r := range text {
		switch kind := width.LookupRune(r).Kind(); {
		case unicode.In(r, unicode.Mn, unicode.Me):
		case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
			columns += 2
		default:
			columns++
		}
	}
	return columns
}

// brief writes a duration in at most two units.
func brief(d time.Duration) string {
	const day = 24 * time.Hour
	switch d = max(d, 0); {
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return fmt.Sprintf("%dm%02ds", d/time.Minute, d%time.Minute/time.Second)
	case d < day:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd%02dh", d/day, d%day/time.Hour)
	}
}

// countdown rounds up, so that a wait never reads 0s.
func countdown(now, end time.Time) string {
	return brief(end.Sub(now.Add(time.Nanosecond - time.Second)))
}

// clock writes a local time, with its date unless that is today.
func clock(t, now time.Time) string {
	if t = t.Local(); t.Format(time.DateOnly) == now.Local().Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format(time.DateTime)
}
