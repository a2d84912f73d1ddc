package tpm

import (
	"cmp"
	"encoding/binary"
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

// A chip is what this process knows of one TPM.
type chip struct {
	// turn is held during an operation, because a TPM does one thing at a time. It guards the rest.
	turn chan struct{}
	// acceptsEmpty tells, by a persistent parent's name, how it answered the empty password.
	acceptsEmpty map[string]bool
}

// chips has a *chip for each path.
var chips sync.Map

func (d Device) use(operation func(*session) error) error {
	path := cmp.Or(d.Path, DefaultPath)
	stored, _ := chips.LoadOrStore(path, &chip{turn: make(chan struct{}, 1), acceptsEmpty: map[string]bool{}})
	chip := stored.(*chip)
	select {
	case chip.turn <- struct{}{}:
		defer func() { <-chip.turn }()
	case <-time.After(patience):
		return explain(path, os.ErrDeadlineExceeded)
	}
	tpm, err := open(path)
	if err != nil {
		return explain(path, err)
	}
	defer func() { _ = tpm.Close() }()
	s := &session{tpm: tpm, chip: chip}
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
	return resender{transport.FromReadWriteCloser(file)}, nil
}

func dial(path string) (transport.TPMCloser, error) {
	conn, err := net.DialTimeout("unix", path, patience)
	if err != nil {
		return nil, err
	}
	tpm := resender{transport.FromReadWriteCloser(conn)}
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

// A resender sends a command again for as long as the TPM asks for that, within half of the patience.
type resender struct{ transport.TPMCloser }

func (r resender) Send(command []byte) ([]byte, error) {
	const codeOffset, headerSize = 6, 10
	deadline := time.Now().Add(patience / 2)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		response, err := r.TPMCloser.Send(command)
		if err != nil {
			return nil, err
		}
		// When go-tpm tires of TPM_RC_RETRY, it returns neither a response nor an error.
		code := tpm2.TPMRCRetry
		if len(response) >= headerSize {
			code = tpm2.TPMRC(binary.BigEndian.Uint32(response[codeOffset:]))
		}
		if code != tpm2.TPMRCRetry && code != tpm2.TPMRCYielded && code != tpm2.TPMRCTesting {
			return response, nil
		}
		if time.Now().After(deadline) {
			return nil, code
		}
		time.Sleep(pause)
	}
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
