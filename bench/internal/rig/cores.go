package rig

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// cores returns the cores that the calling thread may use, as a set and a list.
func cores() (set unix.CPUSet, list []int, err error) {
	err = unix.SchedGetaffinity(0, &set)
	for cpu := 0; len(list) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			list = append(list, cpu)
		}
	}
	return set, list, err
}

func only(cpu int) *unix.CPUSet {
	var set unix.CPUSet
	set.Set(cpu)
	return &set
}

// Pin gives the processes started from now on one core to share, and moves this
// program, which is the load and the upstream, to another.
func (r *Rig) Pin() error {
	// Build first, while every core is ours.
	if _, err := r.caddyBinary(); err != nil {
		return err
	}
	allowed, cpus, err := cores()
	if err != nil {
		return err
	}
	if len(cpus) < 2 {
		return errors.New("this benchmark needs two cores")
	}
	// The first and the last are the least likely to be two threads of one core.
	r.launcher = append(r.launcher, "taskset", "-c", strconv.Itoa(cpus[len(cpus)-1]))
	procs := runtime.GOMAXPROCS(1)
	r.Cleanup(func() {
		_ = moveThreads(&allowed)
		runtime.GOMAXPROCS(procs)
	})
	return moveThreads(only(cpus[0]))
}

func moveThreads(to *unix.CPUSet) error {
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return err
	}
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		if err := unix.SchedSetaffinity(id, to); err != nil && !errors.Is(err, unix.ESRCH) {
			return err
		}
	}
	return nil
}

// OnCores runs work on n cores at once, and returns the time from their common
// start until the last is done. Left to itself, the kernel may keep short-lived
// workers on one core.
func OnCores(n int, work func(worker int, start time.Time)) (time.Duration, error) {
	allowed, cpus, err := cores()
	if err != nil {
		return 0, err
	}
	var start time.Time
	var placed, done sync.WaitGroup
	begin, errs := make(chan struct{}), make([]error, n)
	placed.Add(n)
	for i := range n {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			errs[i] = unix.SchedSetaffinity(0, only(cpus[i%len(cpus)]))
			placed.Done()
			<-begin
			work(i, start)
			errs[i] = errors.Join(errs[i], unix.SchedSetaffinity(0, &allowed))
		})
	}
	placed.Wait()
	start = time.Now()
	close(begin)
	done.Wait()
	return time.Since(start), errors.Join(errs...)
}
