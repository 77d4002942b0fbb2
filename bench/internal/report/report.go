// Package report lays results out as Markdown and judges them against targets.
package report

import (
	"fmt"
	"strings"

	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
)

// A Row is one measure. Only Measure and Ours are required.
type Row struct {
	Measure    string
	Ours, Peer string // with units; Peer starts with the peer's name
	Ratio      stats.Spread
	Target     Target
}

// Millis writes the median of times, in milliseconds, with their quartiles.
func Millis(times []float64) string {
	s := stats.Quartiles(times)
	return fmt.Sprintf("%.1f ms (%.1f–%.1f)", s.Mid, s.Low, s.High)
}

// A Target judges a row's ratio. The zero Target marks a row given for information.
type Target struct {
	text string
	met  func(ratio float64) bool
}

// AtLeast wants a ratio of bound or more.
func AtLeast(bound float64) Target {
	return Target{fmt.Sprintf("≥ %g×", bound), func(ratio float64) bool { return ratio >= bound }}
}

// AtMost wants a ratio of bound or less.
func AtMost(bound float64) Target {
	return Target{fmt.Sprintf("≤ %g×", bound), func(ratio float64) bool { return ratio <= bound }}
}

// Check is a target that is no ratio, which the caller has judged.
func Check(text string, met bool) Target {
	return Target{text, func(float64) bool { return met }}
}

// And wants both targets met.
func (t Target) And(other Target) Target {
	return Target{t.text + ", " + other.text, func(ratio float64) bool { return t.met(ratio) && other.met(ratio) }}
}

func (r Row) cells() []string {
	var ratio, result string
	if r.Ratio != (stats.Spread{}) {
		ratio = fmt.Sprintf("%#.3g×", r.Ratio.Mid)
	}
	if r.Ratio.Low != r.Ratio.High {
		ratio += fmt.Sprintf(" (%#.3g–%#.3g)", r.Ratio.Low, r.Ratio.High)
	}
	if r.Target.met != nil {
		result = "**missed**"
		if r.Target.met(r.Ratio.Mid) {
			result = "met"
		}
	}
	return []string{r.Measure, r.Ours, r.Peer, ratio, r.Target.text, result}
}

// A Table holds a suite's rows and the notes that follow them.
type Table struct {
	rows  [][]string
	notes []string
	// Images are files that go beside the page, by name.
	Images map[string][]byte
}

// Add appends a row.
func (t *Table) Add(r Row) { t.rows = append(t.rows, r.cells()) }

// Note appends a Markdown paragraph, or a Grid, below the rows.
func (t *Table) Note(markdown string) { t.notes = append(t.notes, markdown) }

func (t *Table) String() string {
	rows := Grid([]string{"Measure", "Ours", "Peer", "Ratio (spread)", "Target", "Result"}, t.rows)
	return strings.Join(append([]string{rows}, t.notes...), "\n\n") + "\n"
}

// Grid lays out any Markdown table.
func Grid(header []string, rows [][]string) string {
	line := func(cells []string) string { return "| " + strings.Join(cells, " | ") + " |" }
	lines := []string{line(header), strings.Repeat("|---", len(header)) + "|"}
	for _, row := range rows {
		lines = append(lines, line(row))
	}
	return strings.Join(lines, "\n")
}

// Splice puts text between the page's markers for a suite. A suite that has
// none yet gets a section at the end.
func Splice(page, suite, text string) string {
	begin, end := "<!-- begin "+suite+" -->\n", "<!-- end "+suite+" -->\n"
	before, rest, found := strings.Cut(page, begin)
	if !found {
		before += "\n## " + suite + "\n\n"
	}
	_, after, closed := strings.Cut(rest, end)
	if !closed {
		after = rest
	}
	return before + begin + text + end + after
}
