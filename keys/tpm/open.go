package tpm

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
)

// patience limits the wait for a turn, and for a socket's answers. The kernel limits a device's.
const patience = 10 * time.Second

// turns has a channel for each path, because a TPM does one thing at a time.
var turns sync.Map

func (d Device) use(operation func(*session) error) error {
	path := cmp.Or(d.Path, DefaultPath)
	stored, _ := turns.LoadOrStore(path, make(chan struct{}, 1))
	turn := stored.(chan struct{})
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-time.After(patience):
		return explain(path, os.ErrDeadlineExceeded)
	}
	tpm, err := open(path)
	if err != nil {
		return explain(path, err)
	}
	defer func() { _ = tpm.Close() }()
	s := &session{tpm: tpm}
	defer s.flush()
	err = operation(s)
	if errors.Is(err, tpm2.TPMRCObjectMemory) {
		s.flush()
		s.holdLeftovers()
		s.flush()
		err = operation(s)
	}
	return explain(path, err)
}

func open(path string) (transport.TPMCloser, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.Mode()&fs.ModeSocket != 0:
		return dial(path)
	case info.Mode()&fs.ModeCharDevice == 0:
		return nil, errors.New("it is neither a device nor a socket")
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	return transport.FromReadWriteCloser(file), nil
}

func dial(path string) (transport.TPMCloser, error) {
	conn, err := net.DialTimeout("unix", path, patience)
	if err != nil {
		return nil, err
	}
	tpm := transport.FromReadWriteCloser(conn)
	// swtpm serves one connection at a time, and later runs the command of one that
	// gave up waiting. So the command that waits is one that loads nothing.
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := (tpm2.GetRandom{BytesRequested: 1}).Execute(tpm); err != nil {
		_ = conn.Close()
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	return tpm, nil
}

// explain names the TPM, and what an operator can do about the error.
func explain(path string, err error) error {
	is := func(causes ...error) bool {
		return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
	}
	switch {
	case err == nil:
		return nil
	case is(fs.ErrNotExist, syscall.ECONNREFUSED, syscall.ENODEV):
		return fmt.Errorf("the TPM %s is missing; turn it on, or name another: %w", path, err)
	case is(fs.ErrPermission):
		return fmt.Errorf("the TPM %s is closed to this user; add the user to its group, usually tss: %w", path, err)
	case is(os.ErrDeadlineExceeded, syscall.EBUSY, syscall.EAGAIN, tpm2.TPMRCRetry, tpm2.TPMRCYielded, tpm2.TPMRCTesting, tpm2.TPMRCObjectMemory):
		return fmt.Errorf("the TPM %s is busy with another program; share it through %s: %w", path, DefaultPath, err)
	case is(tpm2.TPMRCLockout):
		return fmt.Errorf("the TPM %s is locked out after wrong passwords; wait, or reset the lockout: %w", path, err)
	case is(tpm2.TPMRCInitialize):
		return fmt.Errorf("the TPM %s has not been started; give swtpm --flags not-need-init,startup-clear: %w", path, err)
	}
	return fmt.Errorf("the TPM %s: %w", path, err)
}
