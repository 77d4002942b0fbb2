package main

import (
	"fmt"
	"slices"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
	"github.com/caddybreaker/caddy-breaker/bench/internal/stats"
)

// A harm is a contender's harm in each round.
type harm []float64

func (h harm) mean() (sum float64) {
	for _, round := range h {
		sum += round
	}
	return sum / float64(len(h))
}

// against gives the ratio of the means, with the lowest and highest of the rounds.
// The rounds differ by design, so none is an outlier to drop. No harm counts as one.
func (h harm) against(peer harm) stats.Spread {
	ratio := func(a, b float64) float64 { return max(a, 1) / max(b, 1) }
	var rounds []float64
	for i := range h {
		rounds = append(rounds, ratio(h[i], peer[i]))
	}
	return stats.Spread{Mid: ratio(h.mean(), peer.mean()), Low: slices.Min(rounds), High: slices.Max(rounds)}
}

// harm sums a contender's lanes over faults[from:to].
func (d drillLanes) harm(c, from, to int) harm {
	total := make(harm, len(drillStretches))
	for _, rounds := range d[c][from:to] {
		for round, l := range rounds {
			total[round] += l.harm()
		}
	}
	return total
}

// row compares a contender with the peer that did best over faults[from:to].
func (d drillLanes) row(measure string, c, from, to int, target report.Target) report.Row {
	var best harm
	var bestName string
	for p, peer := range contenders {
		if h := d.harm(p, from, to); !peer.ours && (best == nil || h.mean() < best.mean()) {
			best, bestName = h, peer.name
		}
	}
	ours := d.harm(c, from, to)
	row := report.Row{
		Measure: measure, Ours: fmt.Sprintf("%.0f", ours.mean()), Peer: fmt.Sprintf("%s %.0f", bestName, best.mean()),
		Ratio: ours.against(best), Target: target,
	}
	if best.mean() < ours.mean() {
		row.Peer = "**" + row.Peer + "**"
	}
	return row
}

func (d drillLanes) report(table *report.Table) {
	table.Add(d.row("Harm, all faults", 0, 0, len(faults), report.AtMost(0.5)))
	table.Add(d.row("Harm, the first five faults", 0, 0, basicFaults, report.AtMost(0.5)))
	table.Add(d.row("Harm, all faults, `key route` alone", 1, 0, len(faults), report.Target{}))
	for f, fault := range faults {
		table.Add(d.row(fault.name, 0, f, f+1, report.Target{}))
	}

	header := []string{"Fault"}
	for _, c := range contenders {
		header = append(header, c.name)
	}
	var grid [][]string
	for f, fault := range faults {
		grid = append(grid, d.breakdown(fault.name, f, f+1))
	}
	grid = append(grid, d.breakdown("The first five", 0, basicFaults), d.breakdown("All", 0, len(faults)))
	table.Note("The peer in each row is the best one there, in bold where it beats us. " +
		"Below is everyone's harm (calls to a dead upstream + requests that failed while it was up).")
	table.Note(report.Grid(header, grid))
}

func (d drillLanes) breakdown(name string, from, to int) []string {
	cells := []string{name}
	for c := range contenders {
		dead, lost := d.split(c, from, to)
		cells = append(cells, fmt.Sprintf("%.0f (%.0f + %.0f)", dead+lost, dead, lost))
	}
	return cells
}

// split returns the two parts of a contender's mean harm over faults[from:to].
func (d drillLanes) split(c, from, to int) (dead, lost float64) {
	rounds := float64(len(drillStretches))
	for _, l := range slices.Concat(d[c][from:to]...) {
		dead += float64(l.deadCalls.Load()) / rounds
		lost += float64(l.lostRequests.Load()) / rounds
	}
	return dead, lost
}
