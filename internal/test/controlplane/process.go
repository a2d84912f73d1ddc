package controlplane

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A Process is a program that runs until it is stopped or the test ends.
type Process struct {
	*exec.Cmd
	logFile string
	exited  chan struct{}
}

// StartProcess runs cmd with its output in a file, whose end is shown if the test fails.
func StartProcess(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	log := testpki.Must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	dieWithParent(cmd)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p := &Process{Cmd: cmd, logFile: log.Name(), exited: make(chan struct{})}
	go func() { _ = cmd.Wait(); close(p.exited) }()
	t.Cleanup(func() {
		p.Kill()
		if lines := strings.Split(p.Log(), "\n"); t.Failed() {
			t.Logf("%s ended with:\n%s", filepath.Base(cmd.Path), strings.Join(lines[max(0, len(lines)-12):], "\n"))
		}
	})
	return p
}

// Log returns the output so far.
func (p *Process) Log() string { return string(testpki.Must(os.ReadFile(p.logFile))) }

// Kill ends the process at once.
func (p *Process) Kill() {
	_ = p.Process.Kill()
	<-p.exited
}

// Terminate sends SIGTERM and returns the exit code, or -1 if the process had to be killed.
func (p *Process) Terminate() int {
	_ = p.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.Kill()
	}
	return p.ProcessState.ExitCode()
}

// MemoryMiB returns a field of the process's Linux status, such as VmRSS or VmHWM.
func (p *Process) MemoryMiB(field string) float64 {
	_, rest, _ := strings.Cut(string(testpki.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid)))), field+":")
	var kiB float64
	testpki.Must(fmt.Sscan(rest, &kiB))
	return kiB / 1024
}

// CPU returns the processor time that the process has used, on Linux.
func (p *Process) CPU() time.Duration {
	_, rest, _ := strings.Cut(string(testpki.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.Process.Pid)))), ") ")
	var user, system time.Duration
	testpki.Must(fmt.Sscan(strings.Join(strings.Fields(rest)[11:13], " "), &user, &system))
	return (user + system) * 10 * time.Millisecond
}

// Patience bounds the wait for something that should take a moment.
const Patience = 60 * time.Second

// Await fails the test unless done comes true within Patience.
func Await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(min(2*time.Millisecond+time.Since(start)/100, 100*time.Millisecond)) {
		if time.Since(start) > Patience {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// givenAddrs has those whose servers may not listen yet.
var givenAddrs sync.Map

// FreeAddr returns an unused loopback address. Its port is below the kernel's
// range for outgoing connections, so none of those takes it in the meantime.
func FreeAddr() string {
	for {
		addr := fmt.Sprint("127.0.0.1:", 10000+rand.N(10000))
		if _, given := givenAddrs.LoadOrStore(addr, true); given {
			continue
		}
		if listener, err := net.Listen("tcp", addr); err == nil && listener.Close() == nil {
			return addr
		}
	}
}
