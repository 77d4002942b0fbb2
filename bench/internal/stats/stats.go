// Package stats compares measurements taken side by side on a noisy machine.
package stats

import (
	"math"
	"slices"
)

// Quantile interpolates the q-quantile (0 to 1) of values. It is NaN if there are none.
func Quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	whole, part := math.Modf(q * float64(len(sorted)-1))
	below := sorted[int(whole)]
	if part == 0 {
		return below
	}
	return below + part*(sorted[int(whole)+1]-below)
}

// Median is the middle of values.
func Median(values []float64) float64 { return Quantile(values, 0.5) }

// A Spread is a figure with the range in which it moved from round to round.
type Spread struct{ Mid, Low, High float64 }

// Quartiles returns the median of values, between their quartiles.
func Quartiles(values []float64) Spread {
	return Spread{Mid: Median(values), Low: Quantile(values, 0.25), High: Quantile(values, 0.75)}
}

// Ratio divides a by b round by round, which cancels the machine's drift, and
// returns the median with the quartiles.
func Ratio(a, b []float64) Spread {
	ratios := make([]float64, len(a))
	for i := range a {
		ratios[i] = a[i] / b[i]
	}
	return Quartiles(ratios)
}

// A Side works for a short while and says how much it did in how many seconds.
type Side func() (work, seconds float64, err error)

// Interleave returns each side's rate in each round, as rates[side][round].
// In a round every side gets the given number of turns, and who goes first
// rotates. Turns are summed, so that periodic costs such as garbage collection
// stay in the figure. One more round comes first, to warm up, and is dropped.
func Interleave(rounds, turns int, sides ...Side) ([][]float64, error) {
	rates := make([][]float64, len(sides))
	for round := range rounds + 1 {
		work, seconds := make([]float64, len(sides)), make([]float64, len(sides))
		for turn := range turns {
			for place := range sides {
				i := (round + turn + place) % len(sides)
				w, s, err := sides[i]()
				if err != nil {
					return nil, err
				}
				work[i] += w
				seconds[i] += s
			}
		}
		if round == 0 {
			continue
		}
		for i := range sides {
			rates[i] = append(rates[i], work[i]/seconds[i])
		}
	}
	return rates, nil
}
