// Command bench measures caddy-breaker beside its peers and prints Markdown
// tables. Start it with the run script in this directory.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/rig"
)

const (
	docsDir  = "../docs/"
	docsPage = docsDir + "performance.md"
)

// A suite is one table. Each has a file of its own, whose init calls register.
type suite struct {
	name       string
	order      int // place in the output
	benchmarks []benchmark
}

// A benchmark adds rows to its suite's table. Whatever it starts through the
// rig is stopped when it returns.
type benchmark struct {
	name string
	run  func(*rig.Rig, *report.Table) error
}

var suites []suite

func register(s suite) { suites = append(suites, s) }

func main() {
	log.SetFlags(0)
	var options rig.Options
	list := flag.Bool("list", false, "list the benchmarks and stop")
	write := flag.Bool("write", false, "put the table of each suite that ran whole into docs/performance.md, and its charts beside it")
	flag.IntVar(&options.Rounds, "rounds", 15, "rounds of each side-by-side comparison")
	flag.BoolVar(&options.Profile, "profile", false, "save CPU profiles in bin/")
	flag.StringVar(&options.Caddy, "caddy", "", "absolute `path` of a Caddy to measure, in place of building one")
	flag.Usage = func() {
		log.Print("usage: bench/run [flags] [suite | suite/start-of-a-name]...")
		flag.PrintDefaults()
	}
	flag.Parse()
	if options.Rounds < 1 {
		log.Fatal("-rounds takes a number of at least 1")
	}

	slices.SortFunc(suites, func(a, b suite) int { return cmp.Compare(a.order, b.order) })
	for _, prefix := range flag.Args() {
		if !slices.ContainsFunc(suites, func(s suite) bool { return len(s.selected([]string{prefix})) > 0 }) {
			log.Fatalf("no benchmark starts with %q; see bench/run -list", prefix)
		}
	}
	var failures error
	for _, s := range suites {
		selected := s.selected(flag.Args())
		if *list {
			for _, b := range selected {
				fmt.Printf("%s/%s\n", s.name, b.name)
			}
		} else if len(selected) > 0 {
			failures = errors.Join(failures, s.run(selected, options, *write))
		}
	}
	if failures != nil {
		log.Fatal(failures)
	}
}

// selected returns the benchmarks whose full name has one of the prefixes, or all if there is none.
func (s suite) selected(prefixes []string) []benchmark {
	return slices.DeleteFunc(slices.Clone(s.benchmarks), func(b benchmark) bool {
		return len(prefixes) > 0 && !slices.ContainsFunc(prefixes, func(prefix string) bool {
			return strings.HasPrefix(s.name+"/"+b.name, prefix)
		})
	})
}

// run prints the suite's table. A missed target is a result, not an error.
func (s suite) run(selected []benchmark, options rig.Options, write bool) error {
	var table report.Table
	var failures error
	start := time.Now()
	for _, b := range selected {
		name := s.name + "/" + b.name
		log.Print(name)
		if err := rig.With(name, options, func(r *rig.Rig) error { return b.run(r, &table) }); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	table.Note(fmt.Sprintf("`bench/run %s` took %.0f s on %s.", s.name, time.Since(start).Seconds(), rig.Machine()))
	fmt.Printf("## %s\n\n%s\n", s.name, &table)
	if failures != nil || !write || len(selected) < len(s.benchmarks) {
		return failures
	}
	for name, image := range table.Images {
		if err := os.WriteFile(docsDir+name, image, 0o644); err != nil {
			return err
		}
	}
	page, err := os.ReadFile(docsPage)
	if err != nil {
		return err
	}
	return os.WriteFile(docsPage, []byte(report.Splice(string(page), s.name, table.String())), 0o644)
}
