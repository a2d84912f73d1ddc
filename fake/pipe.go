package fake

import (
	"bytes"
	"cmp"
	"context"
	"net"
	"sync"
	"syscall"
)

const pipeHost = "fake.invalid"

// A pipeListener accepts in-memory connections.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPipeListener() *pipeListener {
	return &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *pipeListener) dial(ctx context.Context) (net.Conn, error) {
	client, server := bufferedPipe()
	select {
	case l.conns <- server:
		return client, nil
	case <-l.closed:
	case <-ctx.Done():
	}
	_, _ = client.Close(), server.Close()
	return nil, &net.OpError{Op: "dial", Net: "pipe", Addr: l.Addr(), Err: cmp.Or[error](ctx.Err(), syscall.ECONNREFUSED)}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Net: "pipe", Name: pipeHost + ":443"} }

// bufferedPipe is a net.Pipe on which both ends can write at once, as TLS and
// HTTP/2 do. On a bare net.Pipe each would wait for the other to read.
func bufferedPipe() (a, b net.Conn) {
	a, nearA := net.Pipe()
	b, nearB := net.Pipe()
	relay(nearA, nearB)
	relay(nearB, nearA)
	return a, b
}

func relay(from, to net.Conn) {
	chunks := make(chan []byte, 1024)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 16<<10)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			chunks <- bytes.Clone(buffer[:n])
		}
	}()
	go func() {
		for chunk := range chunks {
			_, _ = to.Write(chunk)
		}
		_ = to.Close()
	}()
}
