package rig

import (
	"fmt"
	"os"
	"strings"
)

// Cap limits the heap, stacks and other private memory of the processes started
// from now on, by RLIMIT_DATA. A Go program that asks for more dies.
func (r *Rig) Cap(mib int) {
	r.launcher = append(r.launcher, "prlimit", fmt.Sprintf("--data=%d", mib<<20))
}

// PeakMiB is the most memory that the process has had resident, its binary included.
func (p *Process) PeakMiB() (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid))
	if err != nil {
		return 0, err
	}
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, err = fmt.Sscan(peak, &kib)
	return kib / 1024, err
}
