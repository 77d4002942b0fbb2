package main

import (
	"bytes"
	_ "embed"
	"html/template"
	"strings"

	"github.com/caddybreaker/caddy-breaker/bench/internal/report"
)

//go:embed drill_chart.svg.tmpl
var chartTemplate string

// The chart is a grid with a panel for each fault, all on one scale. Sizes are pixels.
const (
	chartColumns, chartLeft, chartTop = 3, 172, 84
	panelWidth, longestBar            = 250, 205
	chartRight                        = 64 // for the last fault's long name
	barPitch, panelGap                = 18, 38
)

type chartPanel struct {
	Fault string
	X, Y  int
	Bars  []chartBar
}

type chartBar struct {
	Proxy           string
	Ours, Labelled  bool
	Y               int
	Dead, Lost, Sum float64
}

// chart draws the figures of the breakdown as docs/drill.svg.
func (d drillLanes) chart(table *report.Table) error {
	panelHeight := len(contenders)*barPitch + panelGap
	var panels []chartPanel
	worst := 1.0
	for f, fault := range faults {
		panel := chartPanel{Fault: fault.name, X: chartLeft + f%chartColumns*panelWidth, Y: chartTop + f/chartColumns*panelHeight}
		for c, contender := range contenders {
			bar := chartBar{Proxy: strings.ReplaceAll(contender.name, "`", ""), Ours: contender.ours, Labelled: f%chartColumns == 0, Y: (c + 1) * barPitch}
			bar.Dead, bar.Lost = d.split(c, f, f+1)
			bar.Sum = bar.Dead + bar.Lost
			panel.Bars, worst = append(panel.Bars, bar), max(worst, bar.Sum)
		}
		panels = append(panels, panel)
	}

	px := func(harm float64) float32 { return float32(int(harm/worst*longestBar*10)) / 10 }
	var svg bytes.Buffer
	err := template.Must(template.New("chart").Funcs(template.FuncMap{"px": px}).Parse(chartTemplate)).Execute(&svg, struct {
		Width, Height int
		Panels        []chartPanel
	}{chartLeft + chartColumns*panelWidth + chartRight, panels[len(panels)-1].Y + panelHeight - barPitch, panels})
	table.Images = map[string][]byte{"drill.svg": svg.Bytes()}
	return err
}
